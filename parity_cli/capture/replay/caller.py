"""What a caller would see, and a replay in float32 hides: overwritten inputs, and dtypes."""

import re
from collections.abc import Iterator

import torch

from parity_cli.capture.replay.inputs import Inputs
from parity_cli.capture.replay.passes import ModelFailed, Pass
from parity_cli.capture.replay.session import Session
from parity_cli.model.finding import Finding, fail
from parity_cli.model.names import MODEL_OUTPUT
from parity_cli.model.place import Stage
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import dtype_name
from parity_cli.terms.terms import Terms


def seen_by_caller(session: Session, terms: Terms) -> Iterator[Finding]:
    """A 16-bit model runs as it is stored, since in float32 `x.float()` would be `x` itself."""
    try:
        ours, theirs = (
            Pass(run.side, run.weights, run.side.narrow).run(graph=False)
            if run.side.narrow
            else run
            for run in session.free
        )
    except ModelFailed as failure:
        reason = f"in its own dtype the {failure.side.role} raises {failure}"
        session.not_checked.append(NotChecked("output dtypes, and writes to inputs", reason))
        return
    assert ours.inputs is not None and theirs.inputs is not None
    yield from _overwritten(session, terms, ours.inputs, theirs.inputs)
    if not terms.tensors.allow_cast:
        yield from _other_dtypes(session, terms, ours, theirs)


def _overwritten(session: Session, terms: Terms, ours: Inputs, theirs: Inputs) -> Iterator[Finding]:
    """An input that only the candidate takes, such as a workspace, is its own to write to."""
    for name in filter(theirs.changed, theirs.given):
        shared = ours.like(theirs.given[name])
        if shared and not any(map(ours.changed, shared)) and not terms.ignores(_spelt(name)):
            module = theirs.writers.get(name, MODEL_OUTPUT)
            message = f"the candidate overwrites its {name}, which the baseline leaves as it was"
            advice = f"work on a copy; if no caller reads it again, --ignore '{_spelt(name)}'"
            yield fail(
                "input_overwritten",
                message,
                name=module,
                stage=Stage.FORWARD,
                details={"next": advice},
            )
    for name in filter(ours.changed, ours.given):
        reason = "the baseline overwrites it, and what it leaves there was not compared"
        session.not_checked.append(NotChecked(name, reason))


def _spelt(name: str) -> str:
    """Brackets would be part of a glob."""
    return re.sub(r"\W+", ".", name).strip(".")


def _other_dtypes(session: Session, terms: Terms, ours: Pass, theirs: Pass) -> Iterator[Finding]:
    """A model that was cast whole may return the dtype that it was cast to."""
    sides = ours.side, theirs.side
    cast = {side.narrow or max(side.dtypes, key=_width, default=None) for side in sides}
    for path, other, _ in session.outputs.matches:
        first, second = ours.dtypes.get(path), theirs.dtypes.get(other)
        if None in (first, second) or first == second or terms.ignores(path or MODEL_OUTPUT):
            continue
        if len(cast) == 1 or not {first, second} <= {*cast, torch.float32}:
            output = f"the output {path}".strip()
            message = f"{output} is {dtype_name(first)} → {dtype_name(second)}"
            details = {"next": "cast it back, or add --allow-cast to compare the values alone"}
            yield fail(
                "dtype_mismatch", message, name=MODEL_OUTPUT, stage=Stage.LOSS, details=details
            )


def _width(dtype: torch.dtype) -> int:
    return dtype.itemsize
