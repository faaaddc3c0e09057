"""Whether two runs trained on the same batches."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.request import Remarks, Request
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.place import Stage
from parity_cli.model.run_curves import CaseRows, Hashes, Mask, RunCurves, Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.wording import some
from parity_cli.terms.steps import among, spell

_SHOWN_DIGITS = 12


@dataclass(frozen=True)
class InputDoubt:
    """Where the data could explain a gap."""

    parts_at: int | None = None  # from here on the weights have parted
    unknown: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    verified: bool = False  # every compared step had the same hash on both sides

    def at(self, steps: Steps) -> Mask:
        unknown = among(steps, self.unknown)
        return unknown if self.parts_at is None else unknown | (steps >= self.parts_at)


def _shared(baseline: CaseRows, candidate: CaseRows) -> tuple[Steps, Hashes, Hashes]:
    if np.array_equal(baseline.steps, candidate.steps):
        return baseline.steps, baseline.hashes, candidate.hashes
    kept = among(baseline.steps, candidate.steps)
    steps = baseline.steps[kept]
    return steps, baseline.hashes[kept], candidate.hashes[among(candidate.steps, steps)]


def _differing(first: Hashes, second: Hashes) -> Steps:
    """The positions at which both hashes are known, and unequal."""
    unequal = np.flatnonzero(first != second)
    known: Mask = (first[unequal] != b"") & (second[unequal] != b"")
    return unequal[known]


def first_differing_step(baseline: CaseRows, candidate: CaseRows) -> int | None:
    steps, first, second = _shared(baseline, candidate)
    differing = _differing(first, second)
    return int(steps[differing[0]]) if len(differing) else None


def check_inputs(
    runs: tuple[RunCurves, RunCurves], request: Request, span: StepRange, remarks: Remarks
) -> InputDoubt:
    baseline, candidate = (run.rows for run in runs)
    if baseline is None or candidate is None:
        _report_unverified(runs, request, remarks)
        return InputDoubt()
    steps, first, second = _shared(baseline, candidate)
    differing = _differing(first, second)
    if request.trust_inputs and len(differing):
        remarks.skip("inputs", f"they differ at {spell(steps[differing])}; the numbers decided")
        return InputDoubt()
    if len(shown := differing[span.of(steps[differing])]):
        _report_differing(steps[shown], first[shown[0]], second[shown[0]], remarks)
    kept = span.of(steps)
    unknown = _report_unknown(steps[kept], (first[kept], second[kept]), request, remarks)
    return InputDoubt(
        parts_at=int(steps[differing[0]]) if len(differing) else None,
        unknown=unknown[:0] if request.assume_same_inputs else unknown,
        verified=len(steps[kept]) > 0 and not len(shown) and not len(unknown),
    )


def _report_unverified(
    runs: tuple[RunCurves, RunCurves], request: Request, remarks: Remarks
) -> None:
    if not all(run.scalars.curves for run in runs):
        return  # there is nothing for the inputs to qualify
    lacking = [side for side, run in zip(SIDES, runs, strict=True) if run.rows is None]
    who = "neither side records" if len(lacking) > 1 else f"the {lacking[0]} does not record"
    message = f"inputs not verified: {who} which batches it saw"
    if request.require_inputs:
        next_step = "record both runs with parity_cli.capture.Recorder, or drop --require-inputs"
        remarks.findings.append(blocked("inputs_unverified", message, next_step, stage=Stage.DATA))
    else:
        remarks.notes.append(message)


def _report_differing(steps: Steps, first: bytes, second: bytes, remarks: Remarks) -> None:
    hashes = [digest.decode() for digest in (first, second)]
    cut = _SHOWN_DIGITS if first[:_SHOWN_DIGITS] != second[:_SHOWN_DIGITS] else None
    shown = f"step {steps[0]}  baseline {hashes[0][:cut]}  candidate {hashes[1][:cut]}"
    remarks.findings.append(
        blocked(
            "inputs_differ",
            f"the runs saw different batches at {spell(steps)}",
            "give both runs the same data, order and padding, then compare again",
            step=int(steps[0]),
            stage=Stage.DATA,
            name="inputs",
            details={"first": shown},
            data={"steps": len(steps), "baseline": hashes[0], "candidate": hashes[1]},
        )
    )


def with_fields(found: Finding, ours: dict[str, str], theirs: dict[str, str]) -> Finding:
    """The finding that batches differ, naming the fields that do."""
    names = [
        name if name in ours and name in theirs else f"{name} (only in the {SIDES[name in theirs]})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if not (ours and theirs and names):
        return found
    message = f"{found.message}, first in {some(names)}"
    return replace(found, message=message, data=found.data | {"fields": names})


def _report_unknown(
    steps: Steps, hashes: tuple[Hashes, Hashes], request: Request, remarks: Remarks
) -> Steps:
    """Returns the steps at which a hash is lacking."""
    absent = [side_hashes == b"" for side_hashes in hashes]
    unknown: Steps = steps[absent[0] | absent[1]]
    if not len(unknown):
        return unknown
    if request.assume_same_inputs:
        remarks.notes.append(f"inputs not verified at {spell(unknown)}: --assume-same-inputs")
        return unknown
    who = " and the ".join(side for side, mask in zip(SIDES, absent, strict=True) if mask.any())
    remarks.findings.append(
        blocked(
            "inputs_unknown",
            f"global_input_sha256 is absent or empty in the {who} at {spell(unknown)}",
            "record each step's batches, or add --assume-same-inputs if you know they were equal",
            step=int(unknown[0]),
            stage=Stage.DATA,
            name="inputs",
        )
    )
    return unknown
