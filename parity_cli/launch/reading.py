"""What a comparison of two recordings tells about the run that should come next."""

from collections.abc import Iterator
from typing import NamedTuple

from parity_cli.checks.probes.masks import MASKS_DIFFER, unlike_draws
from parity_cli.launch.bench import Run
from parity_cli.model import probes
from parity_cli.model.finding import Finding
from parity_cli.model.place import Stage
from parity_cli.model.probes import ProbeSet
from parity_cli.model.recording import StepIdentity
from parity_cli.model.report import Report
from parity_cli.model.run_curves import LR
from parity_cli.model.tensors import dtype_name
from parity_cli.model.verdict import Verdict
from parity_cli.noise.peers import ONLY_NOISE
from parity_cli.readers.identities import read_identities
from parity_cli.readers.probes import probe_files, read_probes
from parity_cli.readers.stores.locate import locate

NARROW = ("bfloat16", "float16")  # the coarser first
_AT_A_KINK = [("out_of_tolerance", stage) for stage in (Stage.BACKWARD, Stage.REDUCTION)]
_OTHER_RATE = 1e-3  # relative; a schedule has no noise


def probes_of(run: Run) -> ProbeSet:
    place = locate(run.folder, "recording")
    return read_probes(place) if probe_files(place) else ProbeSet(label=str(place), probes={})


def first_finding(report: Report) -> Finding | None:
    if (first := report.first_divergence) is None:
        return None
    findings = report.check(first.check).findings
    return next((f for f in findings if (f.moment, f.name) == (first.moment, first.name)), None)


def starts_differ(report: Report, first_step: int) -> bool:
    return any(
        (found.step, found.probe) == (first_step, probes.WEIGHT_BEFORE)
        and found.code in ("out_of_tolerance", "drift_after_inputs")
        for found in report.findings
    )


def could_be_noise(report: Report) -> bool:
    """Whether the runs first part where no limit was declared, and by little enough."""
    first = first_finding(report)
    if first is None or first.verdict is not Verdict.FAIL or first.code != "out_of_tolerance":
        return False
    declared = any(
        not found.details.get("limit", "").startswith("exact equality")
        for found in report.findings
        if found.code == "out_of_tolerance"
    )
    gross = first.stage is Stage.FORWARD and (first.data.get("rel_l2") or 0) > ONLY_NOISE
    rescheduled = first.name == LR and (first.data.get("max_rel") or 0) > _OTHER_RATE
    return not (declared or gross or rescheduled)


def could_be_kink(report: Report, baseline: Run) -> bool:
    """Whether the runs first part as if a few gradients went another way, with no common factor."""
    first = first_finding(report)
    if first is None or not baseline.seen.kinks or (first.code, first.stage) not in _AT_A_KINK:
        return False
    error, slope = first.data.get("rel_l2"), first.data.get("slope")
    if error is None or slope is None:
        return False
    return bool(2 * abs(slope - 1) < error <= ONLY_NOISE)


def masks_come_first(
    report: Report, runs: tuple[ProbeSet, ProbeSet], both: tuple[Run, Run]
) -> bool:
    """Rounding hides that from an exact comparison, but the first step's draws tell it.

    Masks may also move the generator that samples the step's later micro-batches.
    """
    if any(found.code == MASKS_DIFFER for found in report.findings):
        return True
    first = report.first_divergence
    if first is None or first.stage is Stage.START:
        return False
    if any(run.seen.compiled for run in both):  # no output was seen, so any draw may be a mask
        return all(len({row.rng_sha256 for row in _identities(run)}) > 1 for run in both)
    draw = next(unlike_draws(*runs), None)
    return draw is not None and draw[0] == min(runs[0].steps)


def _identities(run: Run) -> Iterator[StepIdentity]:
    return read_identities(locate(run.folder, "recording"))


class Precision(NamedTuple):
    dtypes: set[str]  # the 16-bit ones that a run trains in
    strays: dict[str, str]  # in a run that is otherwise wider: each 16-bit output, and its dtype


def precision_of(run: Run, recorded: ProbeSet) -> Precision:
    """A run trains in 16 bits if half of its layers with a matrix give them."""
    forms = {
        (stage, name): content.form
        for (_, stage, name), rows in recorded.at(min(recorded.steps, default=1)).items()
        if stage in (probes.ACTIVATION, probes.WEIGHT_BEFORE)
        and not isinstance(content := rows[0].content, dict)
    }
    narrow = {key: d for key, form in forms.items() if (d := dtype_name(form.dtype)) in NARROW}
    layers = {
        name.rpartition(".")[0]
        for (stage, name), form in forms.items()
        if stage == probes.WEIGHT_BEFORE and len(form.shape or ()) > 1
    }
    outputs = [key for key in forms if key[0] == probes.ACTIVATION and key[1] in layers]
    made = recorded.recording
    if not (outputs and made and not (made.compiled or made.names)):
        return Precision({*narrow.values(), *run.seen.narrow}, {})
    if 2 * sum(key in narrow for key in outputs) >= len(outputs):
        return Precision(set(narrow.values()), {})
    return Precision(set(), {name: dtype for (_, name), dtype in narrow.items()})


def has_stepped(run: Run) -> bool:
    return not all(row.step_skipped for row in _identities(run))
