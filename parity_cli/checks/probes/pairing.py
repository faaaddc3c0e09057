"""Which rows of two runs belong together, and what a row without a partner means."""

from collections.abc import Iterator
from itertools import groupby

from parity_cli.checks.probes.tally import Tally
from parity_cli.checks.wording import GET_OVERLAP, one_sided_code
from parity_cli.model.probes import (
    ACTIVATION_STAGES,
    BUFFER_STAGES,
    Probe,
    ProbeKey,
    ProbeRows,
    ProbeSet,
    Summary,
    module_of,
)
from parity_cli.model.recording import Recording
from parity_cli.model.wording import count, some
from parity_cli.terms.rules import matches
from parity_cli.terms.timeline import Timeline


def rank_pairs(ours: tuple[Probe, ...], theirs: tuple[Probe, ...]) -> Iterator[tuple[Probe, Probe]]:
    """Every row, with the other side's row of its rank, or else of the lowest rank."""
    if len(ours) == len(theirs) and all(
        mine.rank == other.rank for mine, other in zip(ours, theirs, strict=True)
    ):
        yield from zip(ours, theirs, strict=True)
        return
    by_rank = {probe.rank: probe for probe in reversed(ours)}
    partners = [by_rank.get(probe.rank, ours[0]) for probe in theirs]
    yield from zip(partners, theirs, strict=True)
    paired = set(map(id, partners))
    yield from ((probe, theirs[0]) for probe in ours if id(probe) not in paired)


def in_parts(baseline: ProbeSet, candidate: ProbeSet) -> Iterator[tuple[ProbeRows, ProbeRows]]:
    """All rows of both runs: at once where they are in memory, and else step by step."""
    if isinstance(baseline.probes, dict) and isinstance(candidate.probes, dict):
        yield baseline.probes, candidate.probes
        return
    for step in sorted(baseline.steps | candidate.steps):
        yield baseline.at(step), candidate.at(step)


def judge_unpaired(
    baseline: ProbeSet,
    candidate: ProbeSet,
    only_baseline: set[ProbeKey],
    only_candidate: set[ProbeKey],
    tally: Tally,
) -> None:
    terms = tally.terms
    if terms.resume and candidate.probes:
        resumed = candidate.steps
        if min(resumed) > max(baseline.steps, default=min(resumed)):
            message = "the resumed run has probes only after the baseline's last"
            tally.block_step(min(resumed), "no_shared_step", message, GET_OVERLAP)
            return
        _check_resumed_steps(baseline.steps, resumed, terms.timeline, tally)
        only_baseline = {key for key in only_baseline if key[0] in resumed}
    _one_sided(only_baseline, baseline, "candidate", candidate, tally)
    _one_sided(only_candidate, candidate, "baseline", baseline, tally)


def _check_resumed_steps(
    steps: set[int], resumed: set[int], timeline: Timeline, tally: Tally
) -> None:
    start = timeline.counted(min(resumed)).first or 0
    if earlier := sum(step < start for step in steps):
        tally.notes.append(f"{count(earlier, 'step')} before the resume at {start} left out")
    if skipped := timeline.lacking(steps, resumed)["candidate"]:
        tally.block_step(
            skipped[0],
            "missing_steps",
            f"the resumed run has no probes at {count(len(skipped), 'step')} that the baseline "
            f"has: {some(skipped)}",
            "let the resumed run cover every step after its checkpoint",
        )


def _one_sided(
    keys: set[ProbeKey], holder: ProbeSet, role: str, lacker: ProbeSet, tally: Tally
) -> None:
    known_steps = lacker.steps if keys else set()
    lazily_created = 0
    lacking = []
    for key in sorted(keys):
        if tally.ignores(*key[1:]):
            continue
        if all(_is_zero_state(probe.content) for probe in holder.probes[key]):
            lazily_created += 1
        else:
            lacking.append(key)
    if lazily_created:
        rows = count(lazily_created, "all-zero optimizer row")
        tally.notes.append(f"the {role} lacks {rows}, as loading a checkpoint creates them")
    if lacker.problems:  # the rows may be the ones that were lost
        if lacking:
            tally.not_checked(count(len(lacking), "probe"), f"not readable in the {role}")
        return
    lacking = _without_unrecorded(lacking, role, lacker.recording, known_steps, tally)
    absent_steps = [step for step, _ in groupby(k[0] for k in lacking) if step not in known_steps]
    if absent_steps:
        steps = f"{count(len(absent_steps), 'step')} that the other side has: {some(absent_steps)}"
        tally.fail_step(absent_steps[0], "missing_steps", f"the {role} has no probes at {steps}")
    activations = [key for key in lacking if key[0] in known_steps and key[1] in ACTIVATION_STAGES]
    _lacking_activations(activations, holder, role, lacker, tally)
    constants = _constant_buffers(lacking, holder, lacker)
    for key in lacking:
        if key[2] in constants:
            reason = f"buffers that never change and that the {role} lacks show only in the outputs"
            tally.leave_unjudged(key[2], reason)
        elif key[0] in known_steps and key[1] not in ACTIVATION_STAGES:
            tally.fail(key, holder.probes[key][0], one_sided_code(role), f"absent from the {role}")


def _constant_buffers(keys: list[ProbeKey], holder: ProbeSet, lacker: ProbeSet) -> set[str]:
    """Such as the causal mask that eager attention keeps, and a fused kernel does without."""
    checksums: dict[str, list[str | None]] = {}
    for key in keys:
        if key[1] in BUFFER_STAGES and (summary := holder.summary(*key)):
            checksum = summary.recorded.checksum if summary.recorded else None
            checksums.setdefault(key[2], []).append(checksum)
    names = {n for n, sums in checksums.items() if sums[0] and sums[1:] and len(set(sums)) == 1}
    return names and names - {name for _, _, name in lacker.probes}


def _lacking_activations(
    keys: list[ProbeKey], holder: ProbeSet, role: str, lacker: ProbeSet, tally: Tally
) -> None:
    """Fused or compiled code hides some modules at every step. Other holes are lost evidence."""
    shared = [key for key in holder.probes if key in lacker.probes] if keys else []
    stages_at, names = {key[:2] for key in shared}, {key[1:] for key in shared}
    # A recording that holds all the rows it counts lost none. It may not know of a compiled caller.
    compiled = bool(lacker.recording and (lacker.recording.compiled or lacker.recording.probe_rows))
    for key in keys:
        sometimes_seen = key[1:] in names and not (lacker.recording and holder.recording)
        if sometimes_seen or not (compiled or key[:2] in stages_at):
            next_step = "record the same modules in both runs, or pair them with --rename"
            tally.block(
                key, holder.probes[key][0], "not_recorded", f"absent from the {role}", next_step
            )
        else:
            tally.leave_unjudged(key[2], f"the {role} did not see them, as in compiled code")


def _without_unrecorded(
    keys: list[ProbeKey], role: str, recording: Recording | None, steps: set[int], tally: Tally
) -> list[ProbeKey]:
    """What a Recorder was told to leave out is missing evidence, and not a difference."""
    if recording is None:
        return keys
    expected = []
    left_out: dict[str, dict[object, int]] = {"step": {}, "stage": {}, "name": {}}
    for key in keys:
        step, stage, name = key
        if step not in steps and recording.first_step <= step <= (recording.last_step or 0):
            left_out["step"].setdefault(step, step)
        elif step in steps and stage not in recording.stages:
            left_out["stage"].setdefault(stage, step)
        elif step in steps and not _is_selected(name, recording.names):
            left_out["name"].setdefault(name, step)
        else:
            expected.append(key)
    for kind, found in left_out.items():
        if found:
            what = f"{count(len(found), kind)} that the other side has: {some(list(found))}"
            next_step = f"record both runs with the same {kind}s="
            message = f"the {role} was not asked to record {what}"
            tally.block_step(min(found.values()), "not_recorded", message, next_step)
    return expected


def _is_selected(name: str, globs: list[str]) -> bool:
    return not globs or any(matches(module_of(name), glob) for glob in globs)


def _is_zero_state(content: Summary | dict[str, Summary]) -> bool:
    return isinstance(content, dict) and all(
        state.finite and state.l2 == 0 and not any(state.values or ()) for state in content.values()
    )
