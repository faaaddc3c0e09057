"""A pair of tensors under examination, and what can be said about it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from parity_cli.diagnose.values.run_sizes import Size
from parity_cli.model.run_curves import Values
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import samples
from parity_cli.numerics.measurement import Index, Measurement
from parity_cli.terms.maps.links import Link
from parity_cli.terms.names import Transform

Kind = Literal["activation", "activation gradient", "gradient", "tensor"]


@dataclass(frozen=True, kw_only=True)
class Suspect:
    baseline: StoredTensor
    candidate: StoredTensor
    whole: Measurement | None  # None: the shapes differ
    background: float = 0.0  # the relative L2 error of comparable tensors
    sizes: list[Size] = field(default_factory=list)
    kind: Kind = "tensor"
    is_saved: bool = False  # a weight or other state of a checkpoint
    link: Link | None = None  # how a map paired the two
    effort: int = samples.THOROUGH

    @property
    def measured(self) -> Measurement:
        """For the tests that are put only to tensors of one shape."""
        assert self.whole is not None
        return self.whole

    @property
    def is_real(self) -> bool:
        """Only real numbers are examined."""
        sides = self.baseline, self.candidate
        return all(side.elements and not side.dtype.startswith("complex") for side in sides)

    @property
    def worst(self) -> Index | None:
        element = self.whole and (self.whole.first_unmatched or self.whole.worst)
        return element.index if element else None

    def sample_of(self, tensor: StoredTensor) -> Values:
        return samples.sample(tensor, self.worst, self.effort)

    @cached_property
    def values(self) -> tuple[Values, Values]:
        """The same elements of both, where their shapes are equal."""
        return self.sample_of(self.baseline), self.sample_of(self.candidate)

    @property
    def may_be_rearranged(self) -> bool:
        """Other values in an element's place are about as far off as values are from each other."""
        whole = self.whole
        if whole is None:
            return True
        if whole.differing < 2:
            return False
        usual = whole.baseline.spread / math.sqrt(whole.elements)
        if self.keeps_its_moments:  # neighbours may be alike, as in a table of positions
            return whole.max_abs > 0.01 * usual > 0
        return whole.max_abs > 0.5 * usual > 0

    @property
    def keeps_its_moments(self) -> bool:
        """Whether mean and spread moved far less than a random gap of this size moves them."""
        whole = self.measured
        shift = abs(whole.baseline.step_to(whole.candidate)) * math.sqrt(whole.elements)
        stretch = abs(whole.candidate.spread - whole.baseline.spread)
        return max(shift, stretch) < 0.02 * whole.gap_norm / math.sqrt(whole.elements)


@dataclass(frozen=True)
class Explanation:
    """A cause, before it is known for how many tensors it holds."""

    code: str
    statement: str  # follows the tensor's name
    data: Mapping[str, object] = field(default_factory=dict)  # further figures, only for the report
    factor: float | None = None
    share: float | None = None  # of the elements that it concerns
    tied_to: str | None = None
    also_fits: Callable[[Suspect], bool] | None = None
    # What makes the tensors match. In the transforms, `*` stands for the tensor's name.
    transforms: tuple[Transform, ...] = ()
    cast_error: float | None = None  # the relative L2 error to allow, with another dtype
