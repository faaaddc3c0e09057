"""What a pass leaves behind: a tree of module calls, and the tensors at their boundaries."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from parity_cli.capture.replay.layouts import PLAIN, Distance, Layout
from parity_cli.capture.replay.weights import Group
from parity_cli.model.names import ACT, ACT_GRAD, GRAD, MODEL_OUTPUT, pattern_of

End = Literal["input", "output"]


@dataclass(frozen=True)
class Dropout:
    rate: float
    active: bool  # the model meant to drop values
    effect: list[float] = field(default_factory=list, compare=False)  # see dropouts.py


class Attention(NamedTuple):
    scores: Tensor  # before the softmax, with the mask
    queries: Tensor | None


@dataclass(eq=False, repr=False)
class Call:
    index: int
    path: str
    module: nn.Module
    parent: "Call | None"
    end: int = 0  # the index that follows its last descendant's
    ports: dict[End, list["Port"]] = field(default_factory=lambda: {"input": [], "output": []})
    arguments: dict[str, Tensor] = field(default_factory=dict)  # masks, positions and the like
    operators: Counter[str] = field(default_factory=Counter)  # those outside its children
    dropouts: list[Dropout] = field(default_factory=list)
    narrow: torch.dtype | None = None  # it computed something in 16 bits
    made: list[Tensor] = field(default_factory=list)  # outputs that could become such arguments
    buffers: dict[str, Tensor] = field(default_factory=dict)  # its own, after a call in training
    updated: set[str] = field(default_factory=set)  # those that it wrote to
    overwrites: bool = False  # it changed an input in place
    attention: Attention | None = None
    # Only in a replay:
    partner: "Call | None" = None
    anchored: bool = False  # it began with the baseline's inputs
    sealed: bool = False  # and its backward pass with the baseline's gradient
    plain_input: bool = True  # laid out as the baseline's

    @property
    def name(self) -> str:
        return self.path or MODEL_OUTPUT

    def outward(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent

    def nearest(self, test: Callable[["Call"], bool]) -> "Call":
        """Itself or the innermost call around it that passes, or else the whole model's."""
        return next(call for call in self.outward() if call.parent is None or test(call))


@dataclass(eq=False, repr=False)
class Port:
    """A tensor that enters or leaves a call of the baseline."""

    call: Call
    end: End
    path: str
    value: Tensor
    main: bool  # the first at its end
    differentiable: bool
    gradient: Tensor | None = None

    def key(self, backward: bool) -> "Key":
        return Key(self.call.index, self.end, self.path, backward)

    def role(self, backward: bool) -> tuple[object, ...]:
        return pattern_of(self.call.path), self.end, self.path, backward


class Key(NamedTuple):
    call: int
    end: End
    path: str
    backward: bool


@dataclass(eq=False, repr=False)
class Gap:
    """One comparison: at a port, or of a group of parameters' gradients."""

    at: Port | Group
    backward: bool
    call: Call  # the candidate's
    distance: Distance
    forced: bool = True  # the baseline's value went on in place of the candidate's
    values: tuple[Tensor, Tensor] | None = None  # both sides', where they differ
    layout: Layout = PLAIN  # of `values`
    final: bool = False  # of the models' outputs, when both run freely
    label: str = ""  # of parameters
    users: list[Call] = field(default_factory=list)  # the calls that read them
    supplier: Call | None = None  # of a mask or a table: the call that returned it

    @property
    def key(self) -> object:
        return self.at.key(self.backward) if isinstance(self.at, Port) else self.label

    @property
    def error(self) -> float:
        return self.distance.relative

    @property
    def from_outside(self) -> bool:
        """Whether the tensor was computed by the code around the call, and not by the call."""
        return isinstance(self.at, Port) and (self.at.end == "input") != self.backward

    @property
    def owner(self) -> Call:
        """The innermost call whose code ran since the last tensors known to be the baseline's."""
        start = (self.call.parent or self.call) if self.from_outside else self.call
        start = self.supplier or next((user for user in self.users if not user.sealed), start)
        return start.nearest(lambda call: call.sealed if self.backward else call.anchored)

    @property
    def name(self) -> str:
        if not isinstance(self.at, Port):
            return GRAD + self.label
        port = self.at
        prefix = ACT_GRAD if self.backward else ACT
        path = "" if port.main else f".{port.path}"
        return f"{prefix}{port.call.name}{':input' * (port.end == 'input')}{path}"
