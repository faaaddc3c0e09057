"""`parity run`: which runs a verdict on two commands needs, and the one report on them all."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from msgspec.structs import replace

from parity_cli.api.assembly import assemble, extended, unread
from parity_cli.api.commands import compare
from parity_cli.launch import reading
from parity_cli.launch.bench import Bench, Run, RunFailed, end_of, folder_for
from parity_cli.launch.process import Command, spelt
from parity_cli.launch.recording import Announce, described, plan_of
from parity_cli.model import probes
from parity_cli.model.attachment import Plan
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.place import Stage
from parity_cli.model.probes import ProbeSet
from parity_cli.model.report import NotChecked, Report, conclude, joined
from parity_cli.model.urls import without_credentials
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.options import Options, flag_of
from parity_cli.terms.terms import load_terms

CONTROLS = 3
MAX_STEPS = 5
FLOAT32 = "float32"
_FLOAT32_STEP = "the first step in float32"
_SAME_START = (
    "if only the initialisation differs, add --same-start, which leaves initialisation unchecked"
)
_ASSUME = (
    "give both runs the same batches; if the difference cannot matter, as with masked padding, "
    "--assume-same-inputs lets the numbers decide"
)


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
        self.plan = replace(self.plan, redirect=True)
        self.judging = dict(self.judging)
        if self.judging.pop("assume_same_inputs", False):
            self.judging |= {"assume_same_inputs": True, "trust_inputs": True}
        try:
            report = self._decide()
        except RunFailed as failure:
            report = _blocked(_as_finding(failure))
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
        return report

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
        if unequal := _unequal_lengths(runs):
            return _blocked(unequal)
        recorded = reading.probes_of(runs[0]), reading.probes_of(runs[1])
        report = self._compare(runs)
        first_step = min(recorded[0].steps, default=1)
        if reading.starts_differ(report, first_step) and not self.judging.get("allow_cast"):
            return _advised(report, probes.WEIGHT_BEFORE, first_step)
        narrow = None
        if self.plan.no_dropout or not reading.masks_come_first(report, recorded, runs):
            if not reading.could_be_noise(report):
                return self._finished(report, runs)
            narrow = self._precision(runs, recorded)
            report = self._compare(runs, self._controls(suffix, self.plan, runs[0], narrow))
        if not self.plan.no_dropout and reading.masks_come_first(report, recorded, runs):
            return None
        report = self._finished(report, runs)
        return self._with_float32(suffix, report) if narrow else report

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
            return _blocked(blocked("never_trained", message, advice))
        return _advised(report, None, None)

    def _compare(self, runs: tuple[Run, Run], controls: Sequence[Run] = (), **more: Any) -> Report:
        options = self.judging | more
        if controls:
            own = {name: value for name, value in options.items() if name in ("policy", "ignore")}
            try:
                options["noise"] = self.bench.noise(runs[0], list(controls), own)
            except EvidenceError as error:
                return unread("noise", error)
        return compare(runs[0].folder, runs[1].folder, **options)

    def _controls(self, suffix: str, plan: Plan, baseline: Run, precision: str | None) -> list[Run]:
        controls = []
        for number in range(1, CONTROLS + 1):
            options = plan.options | {"control": number, "control_precision": precision}
            own = replace(self._from_start(plan), options=options)
            name = f"control-{number}{suffix}"
            controls.append(self.bench.record(name, self.baseline, own, after=baseline))
        return controls

    def _with_float32(self, suffix: str, report: Report) -> Report:
        """16-bit noise hides small faults, and blurs the place of larger ones."""
        first = report.first_divergence
        if report.verdict is Verdict.BLOCKED:
            return report
        try:
            wide = self._float32_step(f"{suffix}-{FLOAT32}")
        except RunFailed as failure:
            wide = f"{failure.name} {failure.error.problem}; see {failure.log}"
        if isinstance(wide, str):
            self._not_checked.append(NotChecked(_FLOAT32_STEP, wide))
            return report
        parts = [check for check in wide.checks if check.name in ("curves", "probes")]
        check = replace(joined(parts[::-1]), name=FLOAT32, curves=[])
        check = replace(check, findings=[_without(found, "size") for found in check.findings])
        self._notes.append(f"the check `{FLOAT32}` is the first step of both runs, in float32")
        report = extended(report, check)
        finer = wide.first_divergence
        if finer is None or (first is not None and first.moment[:2] < finer.moment[:2]):
            return report
        causes = wide.causes or (report.causes if first and first.name == finer.name else [])
        return replace(report, first_divergence=replace(finer, check=FLOAT32), causes=causes)

    def _float32_step(self, suffix: str) -> Report | str:
        """The comparison, or why float32 cannot be had."""
        plan = replace(self.plan, float32=True, max_steps=1)
        runs = self._record_both(suffix, plan)
        for role, each in zip(("baseline", "candidate"), runs, strict=True):
            if operator := each.seen.narrow_result:
                return f"the {role} still computes in 16 bits, first in {operator}"
        checks: dict[str, Any] = {"skip": [*Options(**self.judging).skip, "configs"]}
        report = self._compare(runs, **checks)
        first = report.first_divergence
        if first is not None and (first.probe == probes.WEIGHT_BEFORE or first.stage is Stage.DATA):
            return f"without casts to 16 bits, the runs differ in {first.name} before they compute"
        if reading.could_be_noise(report):
            controls = self._controls(suffix, plan, runs[0], None)
            report = self._compare(runs, controls, **checks)
        return report.findings[0].message if report.verdict is Verdict.BLOCKED else report


def _blocked(finding: Finding) -> Report:
    return assemble([conclude("commands", [finding], compared=0)])


def _without(found: Finding, label: str) -> Finding:
    return replace(
        found, details={key: text for key, text in found.details.items() if key != label}
    )


def _output(run: Run | RunFailed) -> dict[str, str]:
    return {"output": "\n".join(end_of(run.log)) or "none", "log": str(run.log)}


def _as_finding(failure: RunFailed) -> Finding:
    error = failure.error
    message = without_credentials(f"{failure.name}: {error.file} {error.problem}")
    return blocked(error.code, message, error.next_step, details=_output(failure))


def _unequal_lengths(runs: tuple[Run, Run]) -> Finding | None:
    (fewer, role, short), (more, _, _) = sorted(
        zip((run.seen.steps for run in runs), ("baseline", "candidate"), runs, strict=True)
    )
    if fewer == more:
        return None
    message = f"the {role} ended after {count(fewer, 'step')}, and the other run made {more}"
    advice = f"let both train as long; --max-steps {fewer} would check those steps alone"
    return blocked("ended_early", message, advice, details=_output(short))


def _advised(report: Report, probe: str | None, step: int | None) -> Report:
    """The report, with this command's own flags as the next step."""

    def advised(found: Finding) -> Finding:
        if probe is not None and (found.probe, found.step) == (probe, step):
            advice = _SAME_START
        elif found.code == "inputs_differ":
            advice = _ASSUME
        else:
            return found
        return _without(replace(found, details=found.details | {"next": advice}), "passes")

    checks = [replace(c, findings=list(map(advised, c.findings))) for c in report.checks]
    first = report.first_divergence
    if probe is not None and first is not None:
        first = replace(first, record_next=f"the runs start from other weights: {_SAME_START}")
    return replace(report, checks=checks, first_divergence=first)
