"""What the hashes of the batches show: data_repeat."""

from collections.abc import Iterator

from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.finding import Finding
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import CaseRows


def _rows(evidence: Evidence) -> tuple[CaseRows, CaseRows] | None:
    curves = evidence.curves
    if curves is None or curves.baseline.rows is None or curves.candidate.rows is None:
        return None
    return curves.baseline.rows, curves.candidate.rows


def _steps_with_batch(holder: CaseRows, owner: CaseRows, step: int) -> list[int]:
    """The steps at which `holder` saw the batch that `owner` saw at `step`."""
    digest = owner.hashes[owner.steps == step]
    if not len(digest) or not digest[0]:
        return []
    return [int(found) for found in holder.steps[holder.hashes == digest[0]]]


def baseline_step_of_batch(evidence: Evidence, step: int) -> int | None:
    """The nearest step at which the baseline saw the candidate's batch of `step`."""
    rows = _rows(evidence)
    steps = _steps_with_batch(*rows, step) if rows else []
    return min(steps, key=lambda other: abs(other - step), default=None)


def data_repeat(first: Finding, evidence: Evidence) -> Iterator[Cause]:
    rows = _rows(evidence)
    if rows is None or first.step is None:
        return
    yield from _repeated_steps(*rows, first.step)
    yield from _repeated_ranks(first.step, evidence)


def _repeated_steps(baseline: CaseRows, candidate: CaseRows, step: int) -> Iterator[Cause]:
    """A resumed candidate's earlier steps are those of the baseline."""
    before_resume = _steps_with_batch(baseline, candidate, step)
    earlier = [seen for seen in before_resume if seen < candidate.steps[0]]
    earlier += [seen for seen in _steps_with_batch(candidate, candidate, step) if seen < step]
    if not earlier:
        return
    # In a later epoch every batch is an old one, and a mere skip would look like a repeat.
    in_later_epoch = min(_steps_with_batch(baseline, baseline, step), default=step) < step
    if in_later_epoch and earlier[0] != baseline.steps[0] and earlier[-1] != step - 1:
        return
    question = "does the loader repeat a batch?"
    if earlier[0] == baseline.steps[0]:
        question = "did the loader restart, at a resume or without a new shuffle?"
    message = f"at step {step} the candidate sees the batch of step {earlier[0]} again: {question}"
    data = {"repeats_step": earlier[0]}
    yield Cause(code="data_repeat", name="inputs", step=step, message=message, data=data)


def _repeated_ranks(step: int, evidence: Evidence) -> Iterator[Cause]:
    baseline, candidate = (row.input_identity if row else None for row in evidence.identities(step))
    if candidate and candidate.repeats_ranks and not (baseline and baseline.repeats_ranks):
        ranks, batches = candidate.rank_count, candidate.distinct_rank_batches
        held = "the same batch" if batches == 1 else f"only {batches} distinct batches"
        message = (
            f"at step {step} the candidate's {ranks} data-parallel ranks hold {held}: "
            "is the data not sharded by rank?"
        )
        data = {"ranks": ranks, "distinct_batches": batches}
        yield Cause(code="data_repeat", name="inputs", step=step, message=message, data=data)
