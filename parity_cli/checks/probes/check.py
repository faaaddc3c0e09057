"""The rules for one pair of rows, applied to every pair."""

from parity_cli.checks.probes.masks import on_dropout
from parity_cli.checks.probes.measure import Gap, measure, only_reordered
from parity_cli.checks.probes.pairing import in_parts, judge_unpaired, rank_pairs
from parity_cli.checks.probes.result import result_of
from parity_cli.checks.probes.tally import REPLICAS_DIFFER, Pair, Tally
from parity_cli.checks.wording import one_sided_code
from parity_cli.model.finding import unreadable
from parity_cli.model.probes import (
    ACTIVATION,
    ACTIVATION_STAGES,
    BUFFER_STAGES,
    Probe,
    ProbeKey,
    ProbeRows,
    ProbeSet,
    Recorded,
)
from parity_cli.model.report import CheckResult, NotChecked
from parity_cli.model.wording import count, some
from parity_cli.terms.terms import Terms

_RECORD_AGAIN = "record the run again, or restore the file"


def compare_probes(baseline: ProbeSet, candidate: ProbeSet, terms: Terms) -> CheckResult:
    """Compare the rows that share a step, a stage and a name, on every rank that wrote them."""
    tally = Tally(baseline, candidate, terms)
    for role, side in (("baseline", baseline), ("candidate", candidate)):
        tally.findings += map(unreadable, side.problems)
        if side.replaced:
            rows = count(side.replaced, "row")
            tally.notes.append(f"the {role} repeats {rows}; each rank's last one counts")
        if side.recording and side.recording.compiled and ACTIVATION in side.recording.stages:
            inside = f"activations inside {some(side.recording.compiled)}"
            tally.not_checked(inside, f"compiled in the {role}; break_graphs=True records them")
    for remark in on_dropout(baseline.recording, candidate.recording):
        if isinstance(remark, NotChecked):
            tally.left_out.append(remark)
        else:
            tally.findings.append(remark)
    same_ranks = terms.topology == "same" and baseline.ranks == candidate.ranks
    only_baseline: set[ProbeKey] = set()
    only_candidate: set[ProbeKey] = set()
    for ours, theirs in in_parts(baseline, candidate):
        _judge_shared(ours, theirs, tally, same_ranks=same_ranks)
        if ours.keys() != theirs.keys():
            only_baseline |= ours.keys() - theirs.keys()
            only_candidate |= theirs.keys() - ours.keys()
    if factors := [f"{factor:g}" for factor in sorted(set(candidate.divided_by.values()))]:
        tally.notes.append(
            f"the candidate's activation gradients were divided by {some(factors)}, "
            "which comes from its layout or loss scale and does not reach the optimizer"
        )
    judge_unpaired(baseline, candidate, only_baseline, only_candidate, tally)
    return result_of(tally)


def _judge_shared(
    baseline: ProbeRows, candidate: ProbeRows, tally: Tally, *, same_ranks: bool
) -> None:
    for key, ours in baseline.items():
        theirs = candidate.get(key)
        if theirs is None or tally.ignores(*key[1:]):
            continue
        if len(ours) == len(theirs) == 1:
            _judge_rows(key, ours[0], theirs[0], tally)
        else:
            if len(ours) != len(theirs) and same_ranks:
                role, fewer = (
                    ("baseline", ours) if len(ours) < len(theirs) else ("candidate", theirs)
                )
                problem = f"fewer ranks of the {role} have it than of the other side"
                tally.block(key, fewer[0], "missing_rank", problem, _RECORD_AGAIN)
            for pair in rank_pairs(ours, theirs):
                _judge_rows(key, *pair, tally)


def _judge_rows(key: ProbeKey, ours: Probe, theirs: Probe, tally: Tally) -> None:
    mine, other = ours.content, theirs.content
    if isinstance(mine, dict) and isinstance(other, dict):
        for state in mine | other:
            state_key = (key[0], key[1], f"{key[2]}.{state}")
            if tally.ignores(*state_key[1:]):
                continue
            if state not in mine or state not in other:
                role, row = ("candidate", theirs) if state in mine else ("baseline", ours)
                tally.fail(state_key, row, one_sided_code(role), f"absent from the {role}")
            else:
                _judge_state(
                    Pair(state_key, key[2], ours, theirs, mine[state], other[state]), tally
                )
    elif isinstance(mine, dict) or isinstance(other, dict):
        role, row = ("candidate", theirs) if isinstance(mine, dict) else ("baseline", ours)
        tally.block(key, row, "damaged", f"the {role} has no `optimizer_state`", _RECORD_AGAIN)
    else:
        _judge_tensor(Pair(key, key[2], ours, theirs, mine, other), tally)


def _judge_state(pair: Pair, tally: Tally) -> None:
    """Hashes and replicas are left alone: momentum may be local to a replica group."""
    if not _lined_up(pair, tally) or not _comparable(pair, tally):
        return
    recorded = pair.baseline.recorded and pair.candidate.recorded
    if tally.terms.topology == "cross" and not recorded and tally.terms.noise is None:
        tally.waived_states += 1
    elif (gap := _measured(pair, tally)) is not None:
        tally.judge(pair, gap)


def _judge_tensor(pair: Pair, tally: Tally) -> None:
    if pair.baseline.replicas_equal is False or pair.candidate.replicas_equal is False:
        _report_replicas(pair, tally)
        if pair.baseline.recorded and pair.candidate.recorded:
            _comparable(pair, tally)
            return  # there is no one tensor whose values could be judged
    if not _lined_up(pair, tally) or not _comparable(pair, tally):
        return
    if (gap := _measured(pair, tally)) is None:
        return
    if _flattened_differently(pair) and only_reordered(gap, pair.baseline, pair.candidate):
        tally.leave_unjudged(pair.parameter, "their rows are not in the order of the samples")
        return
    within, exact = tally.judge(pair, gap)
    if not within:
        return
    if pair.baseline_row.exact_hash or pair.candidate_row.exact_hash:
        _require_equal_hashes(pair, gap, tally)
    elif exact and gap.mode == "summary" and pair.baseline.differs_by_hash(pair.candidate):
        problem = "equal summaries but different hashes: elements were moved or changed"
        tally.drift(pair, "hash_differs", problem)


def _report_replicas(pair: Pair, tally: Tally) -> None:
    for role, row, summary in pair.sides():
        if summary.replicas_equal is False:
            problem = f"replicas differ in the {role}"
            if (found := summary.recorded) is not None and found.drift is not None:
                ranks = some(found.drifted_ranks)
                problem += f", by a relative L2 of about {found.drift:.2g} on rank {ranks}"
            tally.fail(pair.key, row, REPLICAS_DIFFER, problem)


def _lined_up(pair: Pair, tally: Tally) -> bool:
    if pair.baseline.recorded is pair.candidate.recorded is None:
        return True
    if pair.baseline.lines_up_with(pair.candidate):
        return True
    if any(side.recorded and _is_sharded(side.recorded) for _, _, side in pair.sides()):
        reason = "model-parallel ranks hold different parts as plain tensors"
    elif _other_samples(pair):
        reason = "the runs' samples differ, or pair their fields differently"
    else:
        reason = "the runs' outputs cannot be lined up sample by sample"
    tally.leave_unjudged(pair.parameter, reason)
    return False


def _other_samples(pair: Pair) -> bool:
    """Both were cut into as many samples, along one axis, and only their keys differ."""
    ours, theirs = (
        ((side.recorded and side.recorded.indexing) or "").rpartition(":")[0]
        for _, _, side in pair.sides()
    )
    same_shape = pair.baseline.form.shape == pair.candidate.form.shape
    return same_shape and ours == theirs and ours.startswith("samples:")


def _flattened_differently(pair: Pair) -> bool:
    """Tokens that are sorted by position or by expert move when the batch is split."""
    ours, theirs = pair.baseline.recorded, pair.candidate.recorded
    return bool(ours and theirs and ours.flattened_calls != theirs.flattened_calls)


def _is_sharded(recorded: Recorded) -> bool:
    return (recorded.indexing or "").startswith("shards:")


def _are_masks(pair: Pair) -> bool:
    """Outputs and buffers may hold infinities, as masks do, if both runs have as many."""
    ours, theirs = (side.recorded and side.recorded.infinities for _, _, side in pair.sides())
    return (
        pair.key[1] in (ACTIVATION, *BUFFER_STAGES)
        and bool(ours)
        and ours == theirs
        and all(side.recorded and side.recorded.sketch for _, _, side in pair.sides())
    )


def _comparable(pair: Pair, tally: Tally) -> bool:
    """Report what is wrong before any bound applies."""
    ours, theirs = pair.baseline, pair.candidate
    finite = (ours.finite and theirs.finite) or _are_masks(pair)
    sound = finite and not (ours.defect or theirs.defect)
    if sound and ours.form is theirs.form:
        return True
    for role, row, summary in pair.sides():
        if summary.finite is False and not finite:
            tally.fail(pair.key, row, "non_finite", f"NaN or Inf in the {role}")
        elif summary.defect:
            problem = f"unusable in the {role}: {summary.defect}"
            tally.block(pair.key, row, "damaged", problem, _RECORD_AGAIN)
    fields: tuple[str, ...] = ("shape",) if tally.terms.allow_cast else ("shape", "dtype")
    if pair.key[1] in ACTIVATION_STAGES:
        # Autocast and mixed precision give a module's output different dtypes for the same sums.
        fields = ("shape",) if ours.differs_in_length(theirs) else ()
    for field in fields:
        mine, other = getattr(ours.form, field), getattr(theirs.form, field)
        if None not in (mine, other) and mine != other:
            if field == "shape":
                mine, other = list(mine), list(other)
            problem = f"{field} {mine} in the baseline, {other} in the candidate"
            tally.fail(pair.key, pair.candidate_row, f"{field}_mismatch", problem)
            return False
    return bool(sound)


def _measured(pair: Pair, tally: Tally) -> Gap | None:
    gap = measure(pair.baseline, pair.candidate)
    for role, row, summary in pair.sides() if gap is None else ():
        if summary.l2 is None:
            tally.block(pair.key, row, "damaged", f"the {role} has no `l2`", _RECORD_AGAIN)
    return gap


def _require_equal_hashes(pair: Pair, gap: Gap, tally: Tally) -> None:
    ours, theirs = pair.baseline, pair.candidate
    for role, row, summary in pair.sides():
        if summary.sha256 is None:
            problem = f"marked exact_hash, but the {role} has no `sha256`"
            tally.block(pair.key, row, "missing_hash", problem, _RECORD_AGAIN)
    extremes = zip((ours.min, ours.max), (theirs.min, theirs.max), strict=True)
    if ours.differs_by_hash(theirs):
        tally.drift(pair, "hash_differs", "marked exact_hash, and the hashes differ")
    elif ours.sha256 is None or theirs.sha256 is None:
        return
    elif (gap.mode == "values" and gap.absolute) or any(
        None not in values and values[0] != values[1] for values in extremes
    ):
        tally.drift(pair, "hash_differs", "marked exact_hash, and the values differ")
    elif gap.mode == "summary" and ours.sha256 != theirs.sha256:
        problem = "marked exact_hash, but sharded differently and recorded without values"
        next_step = "record this probe as numeric_global, or compare runs of one layout"
        tally.block(pair.key, pair.candidate_row, "hash_not_comparable", problem, next_step)
