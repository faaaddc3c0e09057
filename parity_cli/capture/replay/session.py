"""The passes of one comparison, each run when it is first needed."""

from collections.abc import Callable
from functools import cached_property

import torch

from parity_cli.capture.modules import tensors_in
from parity_cli.capture.replay.calls import Gap, Port
from parity_cli.capture.replay.conventions import Released, settle
from parity_cli.capture.replay.layouts import NEAR, distance
from parity_cli.capture.replay.outputs import Outputs, outputs_of
from parity_cli.capture.replay.padding import padding_in, unpadded
from parity_cli.capture.replay.passes import ModelFailed, Pass, Recording, is_compiled
from parity_cli.capture.replay.replaying import Replay, Rerun, differing_arguments
from parity_cli.capture.replay.staging import Side
from parity_cli.capture.replay.trees import is_inexact, leaves
from parity_cli.capture.replay.weights import Group, Weights
from parity_cli.model.report import NotChecked


class Session:
    def __init__(self, baseline: Side, candidate: Side, gradients: bool, notes: list[str]) -> None:
        self.baseline, self.candidate, self.notes = baseline, candidate, notes
        self.weights = Weights(baseline, candidate)
        doubles = all(torch.float64 in side.dtypes for side in (baseline, candidate))
        self.dtype = torch.float64 if doubles else torch.float32
        self.graph = self.gradients = gradients
        self.not_checked = [] if gradients else [NotChecked("gradients", "--forward-only")]
        self.released = Released()
        self._lends = False
        self.padding: torch.Tensor | None = None
        if baseline.model.training != candidate.model.training:
            self._evaluate("only one of them was in training mode")

    def _evaluate(self, reason: str) -> None:
        self.baseline.evaluate = self.candidate.evaluate = True
        self.notes.append(f"both models ran in eval mode, since {reason}")
        self.not_checked.append(NotChecked("training mode", reason))

    def freely(self, side: Side, dtype: torch.dtype, earlier: Pass | None = None) -> Pass:
        """With nothing put in. A pass that finds a module without float32 is run again."""
        while True:
            known = len(side.native)
            found = Pass(side, self.weights, dtype, earlier).run(graph=self.graph)
            if len(side.native) == known:
                return found

    @cached_property
    def free(self) -> tuple[Pass, Pass]:
        while True:
            first = self.freely(self.baseline, self.dtype)
            second = self.freely(self.candidate, self.dtype, first)
            if not (first.random or second.random):
                return first, second
            if self.baseline.evaluate or not self.baseline.model.training:
                self.notes.append("a model draws random numbers; both began with the same state")
                return first, second
            calm = second if first.random else first
            if not calm.random and not any(x.rate for call in calm.calls for x in call.dropouts):
                self.notes.append(f"the {calm.side.role} draws no random numbers; the other does")
                return first, second  # and they cannot be a dropout that is written by hand
            self._evaluate("they draw random numbers in training mode, beyond dropout")

    @cached_property
    def outputs(self) -> Outputs:
        (ours, plain), (theirs, _) = (outputs_of(run.output) for run in self.free)
        unset = {path for path, leaf in leaves(self.free[1].output) if leaf is None} - plain
        for run in self.free:
            trains = run.observer.differentiates or any(
                tensor.requires_grad for _, tensor in tensors_in(run.output)
            )
            run.output = None  # and with it the graph
            if self.gradients and not trains:
                self._without_gradients(f"the {run.side.role} runs with gradients off")
        return Outputs(ours, theirs, plain, unset)

    def _without_gradients(self, reason: str) -> None:
        self.gradients = False
        self.not_checked.append(NotChecked("gradients", reason))

    def record(self, dtype: torch.dtype, watched: Callable[..., bool] | None = None) -> Recording:
        recording = Recording(self.baseline, self.weights, dtype)
        matched = (match.baseline for match in self.outputs.matches)
        values, plain = self.outputs.baseline, self.outputs.plain
        recording.seeded = [path for path in matched if path in plain and is_inexact(values[path])]
        recording.padding = self.padding
        if watched is not None:
            recording.observer.watches_attention = watched
        return recording.run(graph=self.graph, backward=self.gradients and watched is None)

    @cached_property
    def recording(self) -> Recording:
        try:
            return self.record(self.dtype)
        except ModelFailed as failure:
            if not failure.backward:
                raise
            self._without_gradients(f"the baseline's backward pass raises {failure}")
            return self.record(self.dtype)

    def replay_of(self, recording: Recording) -> Replay:
        replay = Replay(self.candidate, recording, recording.dtype, self.outputs.matches)
        replay.lets_through, replay.lends = self.released, self._lends
        return replay

    def _trial(self, lets_through: Callable[[Gap], bool], backward: bool) -> Replay:
        replay = self.replay_of(self.recording)
        replay.lets_through = lets_through
        return replay.run(graph=self.graph, backward=backward and self.gradients)

    @cached_property
    def replay(self) -> Replay:
        first = self._trial(self.released, True)
        if self._leaves_out_padding(first):
            del self.recording
            first = self._trial(self.released, True)
        replay = self._with_arguments(settle(first, self._trial, self.released, backward=False))
        if replay is not first:
            replay = self._trial(self.released, True)
        replay = settle(replay, self._trial, self.released, backward=True)
        same, self.differing = self.weights.grouped(replay.pairs)
        self.groups = [group for group in same if not self.weights.reparametrised(group)]
        replay.compare_gradients(self.groups)
        return replay

    groups: list[Group]
    differing: list[Group]

    def _leaves_out_padding(self, replay: Replay) -> bool:
        """Only once some module is seen to differ there and nowhere else."""
        padding = padding_in(self.baseline.case)
        for gap in replay.gaps if padding is not None else ():
            if gap.error > NEAR and gap.values and isinstance(gap.at, Port) and not gap.backward:
                ours, theirs = gap.values
                theirs = unpadded(padding, gap.at.value, theirs, ours, gap.layout)
                if distance(ours, theirs).relative <= NEAR:
                    self.padding = padding
                    reason = f"attention_mask hides them, and {gap.owner.name} differs only there"
                    self.not_checked.append(NotChecked("padded positions", reason))
                    return True
        return False

    def _with_arguments(self, replay: Replay) -> Replay:
        """Where the baseline's mask or table cures a module, the fault is with their maker."""
        wrong = {gap.key: gap for gap in replay.gaps if gap.error > NEAR / 10 and not gap.backward}
        owners = {gap.owner for gap in wrong.values() if gap.forced}
        if not any(any(differing_arguments(o.partner, o)) for o in owners if o.partner):
            return replay
        self._lends = True
        try:
            tried = self._trial(self.released, False)
        except ModelFailed:
            tried = replay
        ports = {gap.key for gap in replay.gaps}
        still = {gap.key for gap in tried.gaps if gap.error > NEAR / 10} & ports
        self._lends = still < set(wrong)
        return tried if self._lends else replay

    def compiled(self) -> Replay | None:
        """The compiled code itself, which the other passes run eagerly so as to see inside."""
        if not any(map(is_compiled, self.candidate.paths)):
            return None
        replay = self.replay_of(self.recording)
        replay.run(graph=self.graph, backward=self.gradients, compiled=True)
        replay.compare_gradients(self.groups)
        return replay

    def rerun(
        self,
        side: Side,
        like: Replay,
        dtype: torch.dtype,
        inspect: Callable[..., None] | None = None,
    ) -> Rerun:
        rerun = Rerun(side, like, dtype)
        rerun.inspect = inspect or rerun.inspect
        rerun.run(graph=self.graph, backward=self.gradients)
        rerun.compare_gradients(self.groups)
        return rerun

    def in_float64(self) -> Replay:
        """Both models, for where float32 rounds a value across a kink such as a ReLU's."""
        replay = self.replay_of(self.record(torch.float64))
        replay.run(graph=self.graph, backward=True).compare_gradients(self.groups)
        return replay
