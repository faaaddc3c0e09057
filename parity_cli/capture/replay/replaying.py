"""Running a model with the baseline's tensors put in at every boundary that the two share.

Each tensor is compared before it is replaced. So a comparison sees only the code that ran since
the last boundary: one module, or what a parent does between two of its children.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from parity_cli.capture.replay.calls import Call, End, Gap, Port
from parity_cli.capture.replay.layouts import (
    NEAR,
    PLAIN,
    Distance,
    Layout,
    Layouts,
    distance,
    same_values,
)
from parity_cli.capture.replay.outputs import Match
from parity_cli.capture.replay.padding import unpadded
from parity_cli.capture.replay.pairing import Pairing
from parity_cli.capture.replay.passes import Pass, Recording, Tensors
from parity_cli.capture.replay.staging import Side
from parity_cli.capture.replay.trees import NARROW, is_inexact
from parity_cli.capture.replay.weights import Group, Pair

_WORTH_KEEPING = 3e-6  # of a gap's tensors, for the search for its cause
Fit = tuple[Port, Layout, Distance]


class Replay(Pass):
    def __init__(
        self, side: Side, recording: Recording, dtype: torch.dtype, outputs: Collection[Match] = ()
    ) -> None:
        super().__init__(side, recording.weights, dtype, recording)
        self.recording, self._outputs = recording, outputs
        self.gaps: list[Gap] = []  # in order of time
        self.lets_through: Callable[[Gap], bool] = lambda gap: False  # asked of those that differ
        self.inspect: Callable[[Gap, Tensor, Tensor], None] = lambda gap, ours, theirs: None
        self.spliced: dict[tuple[int, End, str], tuple[Port, Layout]] = {}
        self.rearranged: set[Call] = set()
        self.lends = False  # put in the baseline's masks, positions and tables too
        self._pairing, self._layouts = Pairing(recording), Layouts()

    @property
    def pairs(self) -> list[Pair]:
        found = ((call.partner.module, call.module) for call in self.calls if call.partner)
        return list(dict.fromkeys(found))

    def enter(self, call: Call, tensors: Tensors) -> Tensors:
        call.partner = self._pairing.partner(call, partial(self._has_inputs_of, tensors))
        if call.partner is None:
            return {}
        new = self._cross(call, call.partner, "input", tensors)
        given = all(path in new for path in tensors)
        # An input that only the candidate takes, such as a residual, cannot be the baseline's.
        call.anchored = given if tensors else self._same_indices(call, call.partner)
        if not tensors and any(port.differentiable for port in call.partner.ports["input"]):
            call.anchored = _indices(call) is not None or not call.arguments
        call.sealed = call.anchored
        if self.lends and call.parent is not None:
            new |= self._lend(call, call.partner, tensors)
        return new

    def _lend(self, call: Call, partner: Call, carriers: Tensors) -> Tensors:
        lent = {}
        for path, ours, theirs in differing_arguments(partner, call):
            if path not in carriers:
                port = Port(partner, "input", path, ours, main=False, differentiable=False)
                makers = (c for c in self.calls if any(made is theirs for made in c.made))
                gap = Gap(port, False, call, _as_masks(ours, theirs), values=(ours, theirs))
                gap.supplier = next(makers, None)
                self.gaps.append(gap)
                lent[path] = ours.to(theirs.device, copy=True)
        return lent

    def leave(self, call: Call, tensors: Tensors) -> Tensors:
        new = {} if call.partner is None else self._cross(call, call.partner, "output", tensors)
        call.sealed &= next(iter(tensors), None) in new
        if call.partner is not None and call.anchored:
            self._compare_updates(call, call.partner)
        return new

    def _compare_updates(self, call: Call, partner: Call) -> None:
        for name, ours in partner.buffers.items():
            theirs = call.buffers.get(name)
            if name in partner.updated | call.updated and getattr(theirs, "shape", 0) == ours.shape:
                port = Port(partner, "output", name, ours, False, False)
                self.gaps.append(Gap(port, False, call, distance(ours, call.buffers[name])))

    def finish(self, call: Call, outputs: Tensors) -> None:
        self._compare_updates(call, self.recording.calls[0])
        ports = {port.path: port for port in self.recording.calls[0].ports["output"]}
        for match in self._outputs:
            if match.baseline in ports and match.candidate in outputs:
                port, tensor = ports[match.baseline], outputs[match.candidate]
                self.join(call, match.candidate, tensor, port, match.layout)

    def _has_inputs_of(self, tensors: Tensors, option: Call) -> bool:
        main = next(iter(tensors.values()), None)
        fits = [] if main is None else self._fits(option.ports["input"][:1], main)
        return any(found.relative <= NEAR for _, _, found in fits)

    def _same_indices(self, call: Call, partner: Call) -> bool:
        ours, theirs = _indices(partner), _indices(call)
        if ours is None or theirs is None or ours.numel() != theirs.numel():
            return True
        layout, found = self._layouts.fit(ours, theirs)
        call.plain_input = layout is PLAIN
        return not found.l2

    def _fits(self, ports: list[Port], tensor: Tensor) -> list[Fit]:
        return [
            (port, *self._layouts.fit(port.value, tensor))
            for port in ports
            if port.value.numel() == tensor.numel()
            and port.value.is_complex() == tensor.is_complex()
        ]

    def _cross(self, call: Call, partner: Call, end: End, tensors: Tensors) -> Tensors:
        """First the tensors that agree with one of the baseline's, then the rest by their place."""
        ports, new = list(partner.ports[end]), {}
        chosen: dict[str, Fit] = {}
        fit_of = cache(lambda port, path: self._fits([port], tensors[path]))
        for path in tensors:
            for port in sorted(ports, key=lambda port: port.path != path):
                if (fits := fit_of(port, path)) and fits[0][2].relative <= NEAR:
                    chosen[path] = fits[0]
                    ports.remove(port)
                    break
        for at, (path, tensor) in enumerate(tensors.items()):
            if path in chosen or (call.parent is None and end == "input"):
                continue
            placed = [port for port in ports if port.path == path or (port.main and at == 0)]
            if fits := [fit for port in placed for fit in fit_of(port, path)]:
                port = (fit := min(fits, key=lambda fit: fit[2].relative))[0]
                ports.remove(port)
                if self._may_be_rearranged(call, end) and same_values(port.value, tensor):
                    self.rearranged.add(partner)
                else:
                    chosen[path] = fit
        for path, (port, layout, found) in chosen.items():
            tensor = tensors[path]
            if end == "input":
                call.plain_input &= layout is PLAIN
            elif layout is not PLAIN and self._keeps_layout(call, port, tensor):
                layout, found = PLAIN, distance(port.value, tensor)
            if (spliced := self.join(call, path, tensor, port, layout, found)) is not None:
                new[path] = spliced
        return new

    def _keeps_layout(self, call: Call, port: Port, output: Tensor) -> bool:
        same = call.plain_input and output.shape == port.value.shape
        return same and not self._may_be_rearranged(call, "output")

    def _may_be_rearranged(self, call: Call, end: End) -> bool:
        """Reordered weights give reordered results. The module around is then judged instead."""
        if end == "input" or not call.anchored:
            return True
        held = self.weights.held(call.module)
        return any(parameter not in self.weights.in_order for parameter in held)

    def join(
        self,
        call: Call,
        path: str,
        tensor: Tensor,
        port: Port,
        layout: Layout,
        found: Distance | None = None,
    ) -> Tensor | None:
        """Compare, and return what goes on instead; None where the tensor itself does."""
        shape, last = tensor.shape, call.parent is None and port.end == "output"
        value = layout.lay(port.value, shape)
        padding = self.recording.padding
        judged = unpadded(padding, port.value, tensor.detach(), value, layout)
        gap = self._compare(call, port, False, value, judged, found if padding is None else None)
        gap.layout = layout
        if not gap.forced:
            return None
        if gap.error > NEAR / 10 and port.end == "output" and not last and _is_own_result(tensor):
            tensor.data.copy_(value)  # a hook may have kept it, as for a router's auxiliary loss
        self.spliced[call.index, port.end, path] = port, layout

        def handle(given: Tensor | None) -> Tensor | None:
            wanted = None if port.gradient is None else layout.lay(port.gradient, shape)
            if last or (wanted is None and given is None):
                return None if wanted is None else wanted.clone()
            ours, theirs = (value.new_zeros(shape) if x is None else x for x in (wanted, given))
            if self._compare(call, port, True, ours, theirs).forced:
                return ours.clone(memory_format=torch.contiguous_format)
            call.sealed &= not (port.end == "output" and port.main)
            return given

        follows = port.differentiable and torch.is_grad_enabled()
        return self.splice(tensor, value, handle if follows else None)

    def _compare(
        self,
        call: Call,
        port: Port,
        backward: bool,
        ours: Tensor,
        theirs: Tensor,
        found: Distance | None = None,
    ) -> Gap:
        gap = Gap(port, backward, call, found or distance(ours, theirs))
        self.inspect(gap, ours, theirs)
        gap.forced = gap.error <= NEAR or call.parent is None or not self.lets_through(gap)
        if gap.forced and gap.error > _WORTH_KEEPING and self.dtype not in NARROW:
            gap.values = ours, theirs.to(ours.device, copy=True)
        self.gaps.append(gap)
        return gap

    def compare_gradients(self, groups: Collection[Group]) -> None:
        names = self.recording.side.names
        for group in groups:
            theirs = group.baseline if self.side is self.recording.side else group.candidate
            found = self.recording.gradients.against(group, self.gradients, theirs)
            if found is None:
                continue
            users = [call for parameter in theirs for call in self.users[parameter]]
            users = users or [self.holder(theirs[0])]
            label = " + ".join(names[parameter] for parameter in group.baseline)
            gap = Gap(group, True, users[-1], found[0], values=found[1:], label=label, users=users)
            self.gaps.append(gap)


class Rerun(Replay):
    """A pass that splices just where an earlier replay did: the same code, in another dtype."""

    def __init__(self, side: Side, like: Replay, dtype: torch.dtype) -> None:
        super().__init__(side, like.recording, dtype)
        self._spliced: Mapping[tuple[int, End, str], tuple[Port, Layout]] = like.spliced
        self._calls = like.calls
        if side is like.recording.side:
            ports = (port for port, _ in like.spliced.values())
            self._spliced = {port.key(False)[:3]: (port, PLAIN) for port in ports}
            self._calls = like.recording.calls
        passed = {gap.key for gap in like.gaps if not gap.forced}
        self.lets_through = lambda gap: gap.key in passed
        self._counterparts: dict[tuple[object, Call | None], list[Call]] = {}
        for call in self._calls:
            self._counterparts.setdefault((call.module, call.parent), []).append(call)
        self._same: dict[Call | None, Call | None] = {None: None}

    def enter(self, call: Call, tensors: Tensors) -> Tensors:
        left = self._counterparts.get((call.module, self._same.get(call.parent, call)))
        if left:
            self._same[call] = left.pop(0)
        return self._follow(call, "input", tensors)

    def leave(self, call: Call, tensors: Tensors) -> Tensors:
        if (same := self._same.get(call)) and self.side is self.recording.side:
            self._compare_updates(call, same)  # for the baseline's own error
        return self._follow(call, "output", tensors)

    def finish(self, call: Call, outputs: Tensors) -> None:
        self.leave(call, outputs)

    def _follow(self, call: Call, end: End, tensors: Tensors) -> Tensors:
        new, same = {}, self._same.get(call)
        for path, tensor in tensors.items() if same else ():
            port, layout = self._spliced.get((same.index if same else 0, end, path), (None, PLAIN))
            if port is not None and port.value.numel() == tensor.numel():
                spliced = self.join(call, path, tensor, port, layout)
                new[path] = tensor if spliced is None else spliced
        return new


def differing_arguments(baseline: Call, candidate: Call) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Of the same shape and dtype, and of the same name unless only one fits."""
    for path, theirs in candidate.arguments.items():
        kind = theirs.shape, theirs.dtype
        fitting = {k: x for k, x in baseline.arguments.items() if (x.shape, x.dtype) == kind}
        ours = next(iter(fitting.values())) if len(fitting) == 1 else fitting.get(path)
        if ours is not None and _as_masks(ours, theirs).relative > _WORTH_KEEPING:
            yield path, ours, theirs


def _as_masks(ours: Tensor, theirs: Tensor) -> Distance:
    """Any very negative number masks as well as another."""
    if ours.is_floating_point():
        ours, theirs = ours.clamp(min=-1e4), theirs.clamp(min=-1e4)
    return distance(ours, theirs)


def _is_own_result(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return base.grad_fn is not None and base.numel() == tensor.numel()


def _indices(call: Call) -> Tensor | None:
    """The first argument, where it is such a thing as token ids."""
    first = next(iter(call.arguments.values()), None)
    return None if first is None or is_inexact(first) else first
