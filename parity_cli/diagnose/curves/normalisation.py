"""A loss that was divided by the wrong number: token_scaled and mean_of_means."""

import math
import re
from collections.abc import Iterator

import numpy as np

from parity_cli.checks.curves.load import load_run
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.values.run_sizes import configured, times
from parity_cli.model.configs import ConfigEvidence
from parity_cli.model.finding import Finding
from parity_cli.model.probes import ACTIVATION
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import GRAD_NORM, LOSS, AlignedCurve, Steps, Values
from parity_cli.model.sides import SIDES
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count
from parity_cli.terms.config_keys import belongs

_POINTS = 12  # a wrong divisor changes the training, so it is clearest at the start
_FEWEST_TOKENS = 10
_COUNT = re.compile(r"(?i)tok(en)?s?(?![a-z])|num_items")
_NO_COUNT = re.compile(r"(?i)sec|/s$|_s$|gpu|acc|loss|rate|throughput|time")


def token_scaled(found: Finding, evidence: Evidence) -> Iterator[Cause]:
    curve = _start(found, evidence) if found.name in (LOSS, GRAD_NORM) else None
    if curve is None:
        return
    factors = curve.candidate / curve.baseline
    summed = bool(factors[0] > 1)
    counts = factors if summed else 1 / factors
    if not (np.isfinite(counts).all() and counts.min() > _FEWEST_TOKENS):
        return
    if what := _as_token_count(counts, curve, evidence):
        question = "summed over tokens, not averaged?" if summed else "divided by it twice?"
        message = (
            f"{curve.name} is {times(factors[0])} the baseline's at step {curve.steps[0]}, "
            f"which is {'' if summed else '1 over '}{what}: {question}"
        )
        data = {"factor": float(factors[0])}
        yield Cause(
            code="token_scaled", name=curve.name, step=found.step, message=message, data=data
        )


def _as_token_count(counts: Values, curve: AlignedCurve, evidence: Evidence) -> str | None:
    for key, logged in _logged_counts(curve.steps, evidence):
        ratios = counts / logged
        # Where lengths vary, the factor follows them, be it of one rank or of all.
        follows = len(ratios) > 3 and _variation(ratios) < _variation(logged) / 4
        steady = len(ratios) > 3 and _variation(counts) < _variation(logged) / 4
        if follows or (math.isclose(ratios[0], 1, rel_tol=0.005) and not steady):
            return f"the step's count of tokens ({key})"
    identity = evidence.identities(int(curve.steps[0]))[1]
    recorded = identity.input_identity.tokens if identity and identity.input_identity else None
    if type(recorded) is int and math.isclose(counts[0], recorded, rel_tol=0.005):
        return f"the step's count of tokens ({recorded:,})"
    groups = ("batch size", "micro-batch", "global batch")
    batches = [size for group in groups for size in configured(evidence, group, 1)]
    for length in configured(evidence, "sequence length", 1):
        for tokens in (n * rows for n in (length, length - 1) for rows in (*batches, 1)):
            if math.isclose(counts[0], tokens, rel_tol=1e-3):
                return f"a count of tokens ({tokens:,}) at the sequence length of {length:,}"
    # A loss scale is whole too, but does not change with every batch.
    doubt = 1e-6 + curve.rounding[0] / min(abs(curve.baseline[0]), abs(curve.candidate[0]))
    whole = abs(counts[0] - round(counts[0])) <= 2 * doubt * counts[0] < 0.15
    varies = len(counts) > 3 and np.median(np.abs(np.diff(np.log(counts)))) > 0.01
    if whole and varies and counts.max() < 10 * counts.min():
        return "a whole number that changes with each batch, as a count of tokens does"
    return None


def mean_of_means(found: Finding, evidence: Evidence) -> Iterator[Cause]:
    """Equal weights give another loss, by an amount that changes with every batch."""
    curve = _start(found, evidence) if found.name == LOSS else None
    if curve is None or len(curve.steps) < 3 or evidence.curves is None:
        return
    if found.step != evidence.curves.aligned[LOSS].steps[0] or _otherwise_explained(evidence):
        return
    signed = curve.candidate / curve.baseline - 1
    gaps, rounding = np.abs(signed), _rounding(evidence)
    if not (gaps[:2].max() > rounding and rounding < np.median(gaps) < 0.25):
        return
    if np.diff(signed).std() < 0.3 * np.median(gaps):
        return  # a steady gap, or a drift
    step = int(curve.steps[0])
    ours, theirs = (_micro_batches(evidence, step, side) for side in (0, 1))
    variations = [_variation(counts) for _, counts in _logged_counts(curve.steps, evidence)]
    # With the same split on both sides, any fault of the forward pass would look like this.
    suspect = ours != theirs or (ours > 1 and evidence.probed(step, ACTIVATION))
    if not suspect or (variations and max(variations) < 1e-6):
        return
    message = (
        f"the loss differs from its first value on, by about {np.median(gaps):.2%} and unevenly, "
        f"with each batch in {count(ours, 'part')} in the baseline and {theirs} in the candidate: "
        "a mean of micro-batch means, although their lengths differ? Divide by the step's tokens"
    )
    data = {"baseline_micro_batches": ours, "candidate_micro_batches": theirs}
    yield Cause(code="mean_of_means", name=LOSS, step=step, message=message, data=data)


def _start(found: Finding, evidence: Evidence) -> AlignedCurve | None:
    whole = evidence.curves.aligned.get(found.name or "") if evidence.curves else None
    if whole is None or found.step is None or found.code != "out_of_tolerance":
        return None
    if found.step not in whole.steps:
        return None
    since = whole.steps >= found.step
    return whole.where(since & (np.cumsum(since) <= _POINTS))


def _variation(values: Values) -> float:
    return float(values.std() / values.mean())


def _logged_counts(steps: Steps, evidence: Evidence) -> Iterator[tuple[str, Values]]:
    """The tokens of each of these steps, by every scalar that may count them or their total."""
    job = evidence.job
    for role, side in zip(SIDES, job.sides, strict=True):
        listed = load_run(side, job.options, role)
        keys = (key for key in listed.scalars.curves if _COUNT.search(key))
        wanted = None if listed.rows else tuple(keys)
        for key, curve in load_run(side, job.options, role, wanted).scalars.curves.items():
            logged = curve.steps + job.terms.timeline.offset_of(role)
            if not _COUNT.search(key) or _NO_COUNT.search(key) or not np.isin(steps, logged).all():
                continue
            counts = curve.values
            if len(counts) > 3 and (np.diff(counts) > 0).all():
                counts = np.diff(counts, prepend=0)
            if (counts := counts[np.searchsorted(logged, steps)]).min() > 0:
                yield key, counts


def _micro_batches(evidence: Evidence, step: int, side: int) -> int:
    """Over all ranks, since averaging the ranks' means is the same fault."""
    row = evidence.identities(step)[side]
    if row and (identity := row.input_identity) and type(identity.micro_steps) is int:
        return identity.micro_steps * (identity.distinct_rank_batches or 1)
    accumulation, ranks, processes = (
        configured(evidence, group, side)
        for group in ("accumulation", "data-parallel size", "processes")
    )
    return max(accumulation, default=1) * max(ranks or processes, default=1)


def _settings(evidence: Evidence) -> Iterator[tuple[str, object]]:
    configs = evidence.find(ConfigEvidence) or ConfigEvidence([])
    return (item for pair in configs.pairs for side in pair for item in side.values.items())


def _rounding(evidence: Evidence) -> float:
    """The relative gap that another split of the batch causes by itself."""
    said = (key if value is True else str(value) for key, value in _settings(evidence))
    half = re.compile(r"(bf|fp|float)16|16-mixed")
    return 2e-3 if any(map(half.search, said)) else 1e-4


def _otherwise_explained(evidence: Evidence) -> bool:
    """By other settings, or by dropout, whose masks depend on the split."""
    result = evidence.result_on(ConfigEvidence)
    changed = [f.name or "" for f in result.findings if f.verdict is Verdict.FAIL] if result else []
    groups = ("model setting", "data setting", "global batch")
    return any(belongs(key, group) for key in changed for group in groups) or any(
        re.search("dropout|_pdrop", key) and isinstance(value, float) and value > 0
        for key, value in _settings(evidence)
    )
