"""Which examiner speaks for each check. One that is not listed gets the plain `Examiner`."""

from pkgutil import resolve_name

from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.examiner import Examiner

_PLAIN = "examiner:Examiner"
# Of two checks that see a difference in one stage of one step, the earlier here places it better.
# An examiner is imported only if its check ran.
EXAMINERS = {
    "batches": _PLAIN,
    "ops": "ops.examiner:OpExaminer",
    "probes": "probes.examiner:ProbeExaminer",
    "tensors": "tensors.examiner:TensorExaminer",
    "checkpoints": "tensors.examiner:TensorExaminer",
    "curves": "curves.examiner:CurveExaminer",
    "configs": "examiner:Untimed",
    "performance": "examiner:Unrelated",
}


def examiners_of(evidence: Evidence) -> dict[str, Examiner]:
    """By check, finest first. Checks of one kind share their examiner."""
    ran = [check.result.name for check in evidence.checks]
    paths = {name: EXAMINERS.get(name, _PLAIN) for name in (*EXAMINERS, *ran) if name in ran}
    made = {path: resolve_name(f"{__package__}.{path}")(evidence) for path in paths.values()}
    return {name: made[path] for name, path in paths.items()}
