"""`parity run`: which runs a verdict on two commands needs, and the one report on them all."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from msgspec.structs import replace

from parity_cli.api.assembly import unread
from parity_cli.api.commands import compare
from parity_cli.launch import reading
from parity_cli.launch.bench import Bench, Run, RunFailed, folder_for
from parity_cli.launch.findings import (
    FLOAT32,
    as_finding,
    blocked_by,
    unequal_lengths,
    with_advice,
    with_float32,
    with_replicas,
)
from parity_cli.launch.process import Command, spelt
from parity_cli.launch.recording import Announce, described, plan_of
from parity_cli.model import probes
from parity_cli.model.attachment import Plan
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import blocked
from parity_cli.model.place import Stage
from parity_cli.model.probes import ProbeSet
from parity_cli.model.report import NotChecked, Report
from parity_cli.model.urls import without_credentials
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.options import Options, flag_of
from parity_cli.terms.terms import load_terms

CONTROLS = 3
MAX_STEPS = 5
_ALL_STEPS = "the steps in float32"
_LATER_STEPS = "later steps in float32"


def run(
    baseline: Command,
    candidate: Command,
    *,
    max_steps: int = MAX_STEPS,
    out: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    reuse: bool = False,
    seed: int = 0,
    no_dropout: bool = False,
    same_start: bool = False,
    model: str | Sequence[str] = (),
    accumulation: int | None = None,
    announce: Announce | None = None,
    **options: Any,
) -> Report:
    """Train with both commands, unedited, and tell rounding from a bug.

    The commands run several times, and write what they usually write. `options` are those of
    `compare` and of the Recorder. `announce` is given lines of progress.
    """
    judging = {f.name: options.pop(f.name) for f in fields(Options) if f.name in options}
    load_terms(Options(**judging))  # a bad policy is refused before anything trains
    if judging.keys() & {"control", "noise", "envelope"}:
        raise UsageError("`run` makes its own controls. For yours, use `record` and `compare`.")
    for command in (candidate, baseline):
        plan = plan_of(command, timeout, max_steps, seed, model, accumulation, no_dropout, options)
    folder = folder_for(out, baseline, reuse=reuse)
    bench = Bench(folder, reuse=reuse, timeout=timeout, announce=announce or (lambda line: None))
    report = Trial(baseline, candidate, bench, plan, judging, same_start=same_start).report()
    own: dict[str, Any] = {
        "max_steps": max_steps,
        "seed": seed or None,
        "accumulation": accumulation,
    }
    own |= {"no_dropout": no_dropout, "same_start": same_start, "model": plan.models}
    words = [*map(spelt, (baseline, candidate)), *_flags(own | plan.options)]
    return replace(report, command=Options(**judging).command_line("run", *words))


def _flags(options: dict[str, Any]) -> list[str]:
    return [
        word
        for name, value in options.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None and item is not False
        for word in ([flag_of(name)] if item is True else [flag_of(name), str(item)])
    ]


class _Obstacle(NamedTuple):
    """Why float32 cannot be had."""

    reason: str
    at_once: bool = True  # it is known to hold for the first step


@dataclass
class Trial:
    baseline: Command
    candidate: Command
    bench: Bench
    plan: Plan
    judging: dict[str, Any]
    same_start: bool = False
    _origin: Run | None = None  # the first baseline, with which the later ones become outdated
    _notes: list[str] = field(default_factory=list)
    _not_checked: list[NotChecked] = field(default_factory=list)

    def report(self) -> Report:
        self.plan = replace(self.plan, redirect=True, fair=True)
        self.judging = dict(self.judging)
        if self.judging.pop("assume_same_inputs", False):
            self.judging |= {"assume_same_inputs": True, "trust_inputs": True}
        try:
            report = self._decide()
        except RunFailed as failure:
            report = blocked_by(as_finding(failure))
        if self.bench.reused:
            self._notes.append(f"--reuse: {some(self.bench.reused, 10)} did not run again")
        self._notes.append(f"recordings and logs are in {self.bench.folder}")
        names = (without_credentials(spelt(side)) for side in (self.baseline, self.candidate))
        absent = [
            item
            for item in report.not_checked
            if item.name in ("curves", "probes") or "although" in item.reason
        ]
        return replace(
            report,
            **dict(zip(("baseline", "candidate"), names, strict=True)),
            checks=[check for check in report.checks if check.gated],  # probes distort timings
            notes=[*report.notes, *self._notes],
            not_checked=[*absent, *self._not_checked],
        )

    def _decide(self) -> Report:
        first = self._record_both("", self.plan, saves_start=self.same_start)
        self._account_for(first)
        report = self._judge("", first)
        if report is None:
            self.bench.announce("the runs draw different dropout masks, so dropout is turned off")
            self._notes.append(
                "the runs drew different random numbers, so they ran again without dropout"
            )
            self.plan = replace(self.plan, no_dropout=True)
            report = self._judge("-no-dropout", self._record_both("-no-dropout", self.plan))
        assert report is not None
        return self._with_replicas(report) if report.passed and first[1].seen.ranks > 1 else report

    def _record_both(
        self, suffix: str, plan: Plan, *, saves_start: bool = False
    ) -> tuple[Run, Run]:
        own = replace(plan, save_start=self._start) if saves_start else self._from_start(plan)
        baseline = self.bench.record(f"baseline{suffix}", self.baseline, own, after=self._origin)
        self._origin = self._origin or baseline
        candidate = self.bench.record(f"candidate{suffix}", self.candidate, self._from_start(plan))
        return baseline, candidate

    @property
    def _start(self) -> str:
        return str(self.bench.folder.absolute() / "start.pt")

    def _from_start(self, plan: Plan) -> Plan:
        return replace(plan, load_start=self._start) if self.same_start else plan

    def _account_for(self, runs: tuple[Run, Run]) -> None:
        """Leave out what only one run could show, and say all that was done for fairness."""
        ours, theirs = (run.seen for run in runs)
        self._notes += [f"found in the baseline: {described(ours.found)}"]
        if other := {k: text for k, text in theirs.found.items() if ours.found.get(k) != text}:
            self._notes.append(f"otherwise in the candidate: {described(other)}")
        rest = "evaluation, checkpoints and copies of the model, such as an EMA"
        self._not_checked.append(NotChecked(rest, "only the training steps are recorded"))
        if self.same_start:
            reason = "--same-start gave the candidate the baseline's weights"
            self._not_checked.append(NotChecked("initialisation", reason))
        if ours.relaid_norms or theirs.relaid_norms:
            reason = "it sums less exactly on a CPU, so the contiguous kernel ran instead"
            self._not_checked.append(NotChecked("torch's float32 norm for channels_last", reason))
        if ours.clips != theirs.clips:
            unclipped = [f"{probes.GRAD_BEFORE_CLIP}/*", "grad_norm"]
            self.judging["ignore"] = [*Options(**self.judging).ignore, *unclipped]
            reason = "only one run clips with torch's functions; the clipped ones were compared"
            self._not_checked.append(NotChecked("gradients before clipping", reason))
        if ours.found.get("loop") != theirs.found.get("loop"):
            self.judging["skip"] = [*Options(**self.judging).skip, "configs"]
            reason = "the runs' loops tell different settings"
            self._not_checked.append(NotChecked("configs", reason))

    def _judge(self, suffix: str, runs: tuple[Run, Run]) -> Report | None:
        """None where the runs must be recorded again, without dropout."""
        if unequal := unequal_lengths(runs):
            return blocked_by(unequal)
        recorded = reading.probes_of(runs[0]), reading.probes_of(runs[1])
        report = self._compare(runs)
        first_step = min(recorded[0].steps, default=1)
        if reading.starts_differ(report, first_step) and not self.judging.get("allow_cast"):
            return with_advice(report, probes.WEIGHT_BEFORE, first_step)
        narrow, controls = None, []
        if self.plan.no_dropout or not reading.masks_come_first(report, recorded, runs):
            if not reading.could_be_noise(report):
                return self._finished(report, runs)
            narrow = self._precision(runs, recorded)
            rounds = bool(reading.precision_of(runs[0], recorded[0]).dtypes)
            plan = replace(self.plan, round_to=None if rounds else narrow)
            controls = self._controls(suffix, plan, runs[0], narrow)
            report = self._compare(runs, controls)
        if not self.plan.no_dropout and reading.masks_come_first(report, recorded, runs):
            return None
        report = self._finished(report, runs)
        if report.verdict is Verdict.BLOCKED:
            return report
        wide = self._in_float32(suffix) if narrow else None
        if wide is None or wide.passed:
            report = self._past_kinks(suffix, self.plan, runs[0], controls, report)
        return report if wide is None else with_float32(report, wide)

    def _precision(self, runs: tuple[Run, Run], recorded: tuple[ProbeSet, ProbeSet]) -> str | None:
        """The coarsest 16-bit dtype of either run, whose rounding the controls imitate."""
        both = list(map(reading.precision_of, runs, recorded))
        meant = self.judging.get("allow_cast") or both[0].strays == both[1].strays
        ours, theirs = ({*each.dtypes, *(each.strays.values() if meant else ())} for each in both)
        dtype = next((dtype for dtype in reading.NARROW if dtype in ours | theirs), None)
        for role, each in zip(("baseline", "candidate"), both, strict=True):
            if dtype is None and each.strays:
                self._notes.append(
                    f"the {role} has 16 bits only in {some(list(each.strays), 3)}, so that "
                    "rounding was not allowed for; if the cast is meant, add --allow-cast"
                )
        if dtype is not None and dtype not in ours & theirs:
            role = "baseline" if dtype in ours else "candidate"
            reason = (
                f"only the {role} computes in {dtype}, and its rounding was allowed for; "
                "if that is not meant, it is a fault that this verdict does not show"
            )
            self._not_checked.append(NotChecked("precision", reason))
        return dtype

    def _finished(self, report: Report, runs: tuple[Run, Run]) -> Report:
        seen = runs[0].seen
        if not seen.stopped:
            self._notes.append(
                f"both commands ended by themselves after {count(seen.steps, 'step')}"
            )
        if report.passed and not any(map(reading.has_stepped, runs)):
            advice = "raise --max-steps, so that the loss scale can settle"
            message = "every step was skipped for overflow, so no gradient was compared"
            return blocked_by(blocked("never_trained", message, advice))
        return with_advice(report, None, None)

    def _compare(self, runs: tuple[Run, Run], controls: Sequence[Run] = ()) -> Report:
        options = dict(self.judging)
        if runs[0].receipt.request.plan.float32:
            options["skip"] = [*Options(**options).skip, "configs"]
        if controls:
            own = {name: value for name, value in options.items() if name in ("policy", "ignore")}
            try:
                options["noise"] = self.bench.noise(runs[0], list(controls), own)
            except EvidenceError as error:
                return unread("noise", error)
        return compare(runs[0].folder, runs[1].folder, **options)

    def _as_control(self, plan: Plan, number: int, precision: str | None) -> Plan:
        options = plan.options | {"control": number, "control_precision": precision}
        return replace(self._from_start(plan), options=options)

    def _controls(self, suffix: str, plan: Plan, baseline: Run, precision: str | None) -> list[Run]:
        plans = {n: self._as_control(plan, n, precision) for n in range(1, CONTROLS + 1)}
        return [
            self.bench.record(f"control-{number}{suffix}", self.baseline, own, after=baseline)
            for number, own in plans.items()
        ]

    def _past_kinks(
        self, suffix: str, plan: Plan, baseline: Run, controls: list[Run], report: Report
    ) -> Report:
        """A fault shows however the candidate rounds. A value that fell across a kink does not."""
        first = report.first_divergence
        if first is None or not reading.could_be_kink(report, baseline):
            return report
        precision = controls[0].receipt.request.plan.options["control_precision"]
        for number in range(CONTROLS + 1, 2 * CONTROLS + 1):
            name, own = f"candidate-{number}{suffix}", self._as_control(plan, number, precision)
            try:
                again = self.bench.record(name, self.candidate, own)
            except RunFailed:
                break
            if (other := self._compare((baseline, again), controls)).passed:
                reason = (
                    f"it first differed in {first.name} at step {first.step}, as at the kink of a "
                    f"ReLU or a max-pool; {name} started one rounding away, and was judged instead"
                )
                self._not_checked.append(NotChecked(f"the run candidate{suffix}", reason))
                return other
        return report

    def _in_float32(self, suffix: str) -> Report | None:
        """Every step; or else the first, if only later ones cannot be had."""
        name = f"{suffix}-{FLOAT32}"
        wide = whole = self._float32_runs(name, self.plan.max_steps)
        if isinstance(whole, _Obstacle) and not whole.at_once and self.plan.max_steps != 1:
            wide = self._float32_runs(f"{name}-first", 1)
        if isinstance(wide, _Obstacle):
            self._not_checked.append(NotChecked(_ALL_STEPS, wide.reason))
            return None
        if isinstance(whole, _Obstacle):
            self._not_checked.append(NotChecked(_LATER_STEPS, whole.reason))
        self._notes.append(f"the check `{FLOAT32}` is of both commands, run again in float32")
        return wide

    def _float32_runs(self, suffix: str, steps: int | None) -> Report | _Obstacle:
        plan = replace(self.plan, float32=True, max_steps=steps)
        try:
            runs = self._record_both(suffix, plan)
            for role, each in zip(("baseline", "candidate"), runs, strict=True):
                if operator := each.seen.narrow_result:
                    return _Obstacle(f"the {role} still computes in 16 bits, first in {operator}")
            if unequal := unequal_lengths(runs):
                return _Obstacle(unequal.message, at_once=False)
            report = self._compare(runs)
            first = report.first_divergence
            if first and (first.probe == probes.WEIGHT_BEFORE or first.stage is Stage.DATA):
                at_once = first.step == plan.options.get("first_step", 1)
                if at_once or first.stage is Stage.DATA:
                    reason = f"without casts to 16 bits, the runs differ in {first.name}"
                    return _Obstacle(f"{reason} before they compute", at_once)
            if reading.could_be_noise(report):
                controls = self._controls(suffix, plan, runs[0], None)
                report = self._compare(runs, controls)
                report = self._past_kinks(suffix, plan, runs[0], controls, report)
        except RunFailed as failure:
            return _Obstacle(_why(failure), at_once=False)
        if report.verdict is Verdict.BLOCKED:
            return _Obstacle(report.findings[0].message, at_once=False)
        return report

    def _with_replicas(self, report: Report) -> Report:
        """Ranks that are seeded alike need no broadcast, and may draw the same samples."""
        options = self.plan.options | {"stages": [probes.WEIGHT_BEFORE]}
        plan = replace(self.plan, seed=None, options=options)
        try:
            unseeded = self.bench.record("candidate-unseeded", self.candidate, plan)
        except RunFailed as failure:
            self._not_checked.append(NotChecked("replicas without parity's seed", _why(failure)))
            return report
        terms = load_terms(Options(**self.judging))
        return with_replicas(report, reading.probes_of(unseeded), terms)


def _why(failure: RunFailed) -> str:
    return f"{failure.name} {failure.error.problem}; see {failure.log}"
