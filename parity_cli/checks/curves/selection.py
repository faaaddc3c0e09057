"""Which scalar of the baseline is compared with which of the candidate."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.repeats import as_it_stands
from parity_cli.checks.curves.request import Pair, Remarks, are_cases
from parity_cli.checks.curves.values import blank_scalars, with_due_nulls
from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError, suggest
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.run_curves import (
    LOSS,
    LR,
    PERFORMANCE_ROLES,
    TRAINING_ROLES,
    RunCurves,
    role_of,
)
from parity_cli.model.sides import SIDES
from parity_cli.model.wording import some
from parity_cli.readers.curves.names import RUN_SEPARATOR, SECOND_LOSS, plain
from parity_cli.readers.passes import has_several
from parity_cli.terms.rules import matches
from parity_cli.terms.terms import Terms

_MOST_LISTED = 20


def find_key(scalars: CurveSet, name: str) -> str | None:
    """The key that a user means: as spelt, by its role, or in other case and punctuation."""
    if name in scalars.curves:
        return name
    alike = [key for key in scalars.curves if plain(key) == plain(name)]
    return scalars.roles.get(name) or (alike[0] if len(alike) == 1 else None)


def split_metric(metric: str, *sources: CurveSet) -> tuple[str, str]:
    """BASE[=CAND] as two names. A key may itself hold `=`."""
    if "=" not in metric or any(metric in scalars.curves for scalars in sources):
        return metric, metric
    baseline, _, candidate = metric.partition("=")
    return baseline, candidate


def several_runs(scalars: CurveSet) -> EvidenceError:
    problem = f"holds {len(scalars.runs):,} runs: {some(scalars.runs, _MOST_LISTED)}"
    next_step = "choose with --run BASE[=CAND], or name a whole key with --metric"
    return EvidenceError(scalars.label, problem, next_step, code="ambiguous")


def require_key(scalars: CurveSet, name: str) -> str:
    if (key := find_key(scalars, name)) is not None:
        return key
    if scalars.runs:
        raise several_runs(scalars)
    if choices := scalars.ambiguous.get(name):
        problem = f"several keys could be the {name}: {some(choices, _MOST_LISTED)}"
        next_step = "choose one with --metric BASE[=CAND]"
        raise EvidenceError(scalars.label, problem, next_step, code="ambiguous")
    if name == LOSS:
        held = some(list(scalars.curves), _MOST_LISTED) or "none"
        problem = f"no training loss was recognised among its scalars ({held})"
        next_step = "name the scalar to compare with --metric BASE[=CAND]"
    else:
        hint = f". {suggest(name, scalars.curves).rstrip('.')}" if scalars.curves else ""
        problem = f"has no scalar {name!r}{hint}"
        next_step = "`parity inspect` lists its scalars; --metric BASE=CAND pairs two names"
    raise EvidenceError(scalars.label, problem, next_step, code="missing")


def with_chosen_roles(scalars: CurveSet, metrics: Sequence[str]) -> CurveSet:
    """Where one of `metrics` settles which key has a role, that key takes it."""
    chosen = [find_key(scalars, split_metric(metric, scalars)[0]) for metric in reversed(metrics)]
    settled = {
        role: key
        for role, keys in scalars.ambiguous.items()
        for key in chosen
        if key and key in keys
    }
    ambiguous = {role: keys for role, keys in scalars.ambiguous.items() if role not in settled}
    return replace(scalars, roles=scalars.roles | settled, ambiguous=ambiguous)


def select_pairs(
    runs: tuple[RunCurves, RunCurves], metrics: tuple[str, ...], terms: Terms, remarks: Remarks
) -> list[Pair]:
    """The chosen metrics, and the loss, gradient norms and learning rates that both sides have."""
    sources = (runs[0].scalars, runs[1].scalars)
    remarks.findings += map(unreadable, unmet_runs(*sources))
    first_keys = sources[0].curves if sources[0].runs else ()
    whole_keys = any(split_metric(m, *sources)[0] in first_keys for m in metrics)
    if whole_keys or not sources[0].ranks or sources[0].ranks.keys() != sources[1].ranks.keys():
        pairs = _select(runs, metrics, terms, remarks)
    elif not any(scalars.runs for scalars in sources):
        merged = _select(runs, metrics, terms, remarks)
        pairs = [own for pair in merged for own in _by_rank(pair, sources)]
    else:
        pairs = []
        for rank in sources[0].ranks:
            first, second = (RunCurves(scalars.ranks[rank]) for scalars in sources)
            owed = [m for m in metrics or (LOSS,) if not _is_of_other_ranks(m, rank, sources)]
            chosen = tuple(owed) if metrics else ()
            own = _select((first, second), chosen, terms, remarks, owes_loss=bool(owed))
            pairs += [replace(pair, name=rank + RUN_SEPARATOR + pair.name) for pair in own]
        remarks.not_checked[:] = {(n.name, n.reason): n for n in remarks.not_checked}.values()
    return [with_due_nulls(as_it_stands(pair, remarks, strict=are_cases(runs))) for pair in pairs]


def _is_of_other_ranks(metric: str, rank: str, sources: tuple[CurveSet, CurveSet]) -> bool:
    """Only one pipeline stage has a loss, while each may log its own gradient norm."""
    holders = [
        {r for r, own in side.ranks.items() if find_key(own, name) or own.keys_for(name)}
        for side, name in zip(sources, split_metric(metric, *sources), strict=True)
    ]
    lost = any(metric in side.ranks[rank].empty for side in sources if metric != LOSS)
    return holders[0] == holders[1] != set() and rank not in holders[0] and not lost


def _by_rank(pair: Pair, sources: tuple[CurveSet, CurveSet]) -> Iterator[Pair]:
    """Ranks that share a loss may each have their own value of another scalar."""
    ours, theirs = (
        {rank: own.curves[curve.key] for rank, own in side.ranks.items() if curve.key in own.curves}
        for side, curve in zip(sources, pair.sides.values(), strict=True)
    )
    apart = all(map(has_several, pair.sides.values()))
    if not (apart and ours and ours.keys() == theirs.keys()):
        yield pair
    for rank in filter(theirs.__contains__, ours) if apart else ():
        name = rank + RUN_SEPARATOR + pair.name
        yield replace(pair, name=name, baseline=ours[rank], candidate=theirs[rank])


def unmet_runs(baseline: CurveSet, candidate: CurveSet) -> Iterator[EvidenceError]:
    """A name that was given for both sides may be met by one, if the other names no runs."""
    for_both = baseline.asked_run == candidate.asked_run
    for own, other in ((baseline, candidate), (candidate, baseline)):
        if own.asked_run and not own.run and not (for_both and other.run):
            next_step = "drop --run, or leave this side's name empty, as in --run BASE="
            problem = f"has no run {own.asked_run!r}: it holds one run, which has no name"
            yield EvidenceError(own.label, problem, next_step, code="missing")
    same = (baseline.label, baseline.run) == (candidate.label, candidate.run)
    if same and baseline.run and not for_both:
        problem = f"both names of --run choose {baseline.run!r}"
        yield EvidenceError(baseline.label, problem, "give each run's whole name", code="ambiguous")


def _select(
    runs: tuple[RunCurves, RunCurves],
    metrics: tuple[str, ...],
    terms: Terms,
    remarks: Remarks,
    *,
    owes_loss: bool = True,
) -> list[Pair]:
    sources = (runs[0].scalars, runs[1].scalars)
    strict = are_cases(runs)
    pairs: list[Pair] = []
    for metric in dict.fromkeys(metrics):
        chosen = _chosen(sources, split_metric(metric, *sources), pairs, remarks)
        if metric not in terms.policy.curves.metrics:
            remarks.findings += _asked_and_ignored(chosen, terms)
        pairs += chosen
    blank = list(blank_scalars(sources, ruled_names(terms)))
    blank = [found for found in blank if not terms.ignores(found.name or "")]
    remarks.findings += blank
    said = any(found.name == LOSS for found in blank)
    if owes_loss and not metrics and not strict and not said and not terms.ignores(LOSS):
        pairs += _chosen(sources, (LOSS, LOSS), pairs, remarks)
    taken = {pair.name for pair in pairs}
    for name in _role_names(sources):
        if name not in taken:
            found = _strictly(sources, name) if strict else list(_leniently(sources, name))
            if not found and not terms.ignores(name):
                _report_undecided(sources, name, remarks)
            pairs += [pair for pair in found if pair.name not in taken]
    pairs += _ruled(sources, pairs, terms)
    _list_the_rest(runs, pairs, remarks)
    ignored = [pair.name for pair in pairs if any(map(terms.ignores, pair.names))]
    for name in ignored:
        remarks.skip(name, "ignored")
    return [pair for pair in pairs if pair.name not in ignored]


def ruled_names(terms: Terms) -> list[str]:
    """The globs of rules that are plainly about some scalars, and not about everything."""
    rules = terms.policy.rules
    plainly = (r for r in rules if r.check == "curves" or not (r.check or "*" in r.match))
    return [rule.match for rule in plainly if rule.match.strip("*")]


def _ruled(sources: tuple[CurveSet, CurveSet], pairs: list[Pair], terms: Terms) -> list[Pair]:
    """A scalar with a rule, and a log's other losses, are compared where both sides have them."""
    globs, (ours, theirs) = ruled_names(terms), (scalars.curves for scalars in sources)
    taken = {name for pair in pairs for name in pair.names}
    losses = []  # they may be means, which a resume or another interval would change
    if LOSS in taken and not terms.resume and not terms.ignores(LOSS):
        further = (k for side in sources for k in side.further_losses if k in ours and k in theirs)
        losses = [SECOND_LOSS, *(k for k in further if _logged_alike(ours[k], theirs[k]))]
    return [
        Pair(
            name=key,
            role=LOSS if key in losses else None,  # so that the limits of the loss apply
            baseline=ours[key],
            candidate=theirs[key],
            required=False,
        )
        for key in ours
        if key in theirs and key not in taken
        if key in losses or any(matches(key, glob) for glob in globs)
    ]


def _logged_alike(ours: Curve, theirs: Curve) -> bool:
    return np.array_equal(ours.steps, theirs.steps)


def _asked_and_ignored(pairs: list[Pair], terms: Terms) -> Iterator[Finding]:
    for pair in pairs:
        if any(map(terms.ignores, pair.names)):
            message = f"--metric asks for {pair.name}, which is also ignored"
            yield blocked("nothing_compared", message, "drop one of the two", name=pair.name)


def _role_names(sources: tuple[CurveSet, CurveSet]) -> list[str]:
    groups = (role for scalars in sources for role in scalars.roles if role.startswith(f"{LR}["))
    return list(dict.fromkeys((*TRAINING_ROLES, *groups)))


def _chosen(
    sources: tuple[CurveSet, CurveSet], names: tuple[str, str], pairs: list[Pair], remarks: Remarks
) -> list[Pair]:
    curves = []
    for scalars, name in zip(sources, names, strict=True):
        try:
            curves.append(scalars.curves[require_key(scalars, name)])
        except EvidenceError as error:
            if scalars.curves or not scalars.problems:  # else the damage says it all
                remarks.findings.append(unreadable(error))
    if len(curves) < len(sources):
        return []
    baseline, candidate = curves
    roles = [
        role
        for role in _role_names(sources)
        if baseline.key in sources[0].keys_for(role) or candidate.key in sources[1].keys_for(role)
    ]
    if any(pair.baseline is baseline and pair.candidate is candidate for pair in pairs):
        return []
    taken = {pair.name for pair in pairs}
    spellings = (*roles[:1], baseline.key, f"{baseline.key}={candidate.key}")
    name = next((name for name in spellings if name not in taken), spellings[-1])
    role = role_of(roles[0]) if roles else None
    return [Pair(name=name, role=role, baseline=baseline, candidate=candidate, required=True)]


def _strictly(sources: tuple[CurveSet, CurveSet], name: str) -> list[Pair]:
    """Case evidence owes every field, so one that a side lacks is an empty curve."""
    nothing = Curve(name, np.empty(0, np.int64), np.empty(0))
    baseline, candidate = (
        scalars.curves.get(scalars.roles.get(name, name), nothing) for scalars in sources
    )
    required = name == LOSS
    return [
        Pair(
            name=name, role=role_of(name), baseline=baseline, candidate=candidate, required=required
        )
    ]


def _leniently(sources: tuple[CurveSet, CurveSet], name: str) -> Iterator[Pair]:
    first, second = (scalars.keys_for(name) for scalars in sources)
    if len(first) == len(second) == 1:
        keys = {name: (first[0], second[0])}
    else:
        # Whichever is meant, it is among these. Losses are many and of any meaning: never guess.
        guessable = name != LOSS and not any(scalars.runs for scalars in sources)
        keys = {key: (key, key) for key in first if key in second and guessable}
    for label, (baseline, candidate) in keys.items():
        yield Pair(
            name=label,
            role=role_of(name),
            baseline=sources[0].curves[baseline],
            candidate=sources[1].curves[candidate],
            required=name == LOSS,
        )


def _report_undecided(sources: tuple[CurveSet, CurveSet], name: str, remarks: Remarks) -> None:
    """Both sides have this scalar, and it is not known under which keys."""
    first, second = (scalars.keys_for(name) for scalars in sources)
    if not (first and second):
        return
    if name == LOSS or any(scalars.runs for scalars in sources):
        choices = some(list(dict.fromkeys([*first, *second])))
        remarks.skip(name, f"could be any of {choices}; choose with --metric")
        return
    message = (
        f"several keys could be the {name}: {some(first, _MOST_LISTED)} in the baseline; "
        f"{some(second, _MOST_LISTED)} in the candidate"
    )
    next_step = f"pair two with --metric BASE=CAND, or leave it out with --ignore {name}"
    remarks.findings.append(blocked("ambiguous", message, next_step, name=name))


def _list_the_rest(runs: tuple[RunCurves, RunCurves], pairs: list[Pair], remarks: Remarks) -> None:
    """Name each scalar that is not compared, but for those that the performance check shows."""
    left = []
    for side, run in zip(SIDES, runs, strict=True):
        used = {pair.sides[side].key for pair in pairs}
        used |= {key for role, key in run.scalars.roles.items() if role in PERFORMANCE_ROLES}
        left.append(dict.fromkeys(k for k in (*run.scalars.curves, *run.unread) if k not in used))
    groups = {
        "add it with --metric": [key for key in left[0] if key in left[1]],
        "only in the baseline": [key for key in left[0] if key not in left[1]],
        "only in the candidate": [key for key in left[1] if key not in left[0]],
    }
    for reason, keys in groups.items():
        for key in keys[:_MOST_LISTED]:
            remarks.skip(key, reason)
        if len(keys) > _MOST_LISTED:
            remarks.skip(f"{len(keys) - _MOST_LISTED:,} more scalars", reason)
