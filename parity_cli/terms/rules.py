"""Per-name rules: `[[rules]]` in a policy."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from parity_cli.model.checks import CheckName
from parity_cli.terms.section import Bound, Section
from parity_cli.terms.tolerance import Tolerance

Share = Annotated[float, Meta(ge=0, le=1)]
Correlation = Annotated[float, Meta(ge=-1, le=1)]

FULL_TENSOR_CHECKS = ("checkpoints", "tensors")


def matches(name: str, glob: str) -> bool:
    """Case-sensitive, and `*` crosses dots. A name with brackets also matches itself."""
    return name == glob or fnmatchcase(name, glob)


def spelt_for(glob: str, stage: str | None, name: str) -> str:
    """The name as `glob` sees it: a glob such as `update/*.bias` keeps to one stage."""
    return f"{stage}/{name}" if stage and glob.startswith(f"{stage}/") else name


class Rule(Section, frozen=True):
    """Bounds for the names that `match`. The first rule that matches a name decides."""

    match: str
    check: CheckName | None = None
    atol: Bound | None = None
    rtol: Bound | None = None
    max_abs: Bound | None = None
    rel_l2: Bound | None = None
    # The rest need the whole tensors.
    mean_abs: Bound | None = None
    kl_divergence: Bound | None = None
    pcc: Correlation | None = None
    masked_pcc: Correlation | None = None
    cosine: Correlation | None = None
    argmax_agreement: Share | None = None
    topk_overlap: Share | None = None
    label_agreement: Share | None = None
    mask_iou: Share | None = None
    mask: str | None = None  # the baseline's tensor that selects the elements of masked_pcc
    axis: int | None = None  # of the classes, in logits
    top_k: Annotated[int, Meta(ge=1)] | None = None
    pcc_guard: bool | None = None
    allow_cast: bool | None = None
    equal_nan: bool | None = None

    def __post_init__(self) -> None:
        if (self.masked_pcc is None) != (self.mask is None):
            raise ValueError("masked_pcc and mask go together")
        if self.needs_full_tensors and self.check not in (None, *FULL_TENSOR_CHECKS):
            raise ValueError(f"{self.check} take only atol, rtol, max_abs and rel_l2")

    @property
    def needs_full_tensors(self) -> bool:
        """Whether it says nothing that a curve, a probe or an op trace could be held to."""
        if any(bound is not None for bound in (self.atol, self.rtol, self.max_abs, self.rel_l2)):
            return False
        keys = (key for key in self.__struct_fields__ if key not in ("match", "check"))
        return any(getattr(self, key) is not None for key in keys)

    def tolerances(self, source: str) -> tuple[Tolerance, ...]:
        """What a curve, a probe or an operator must meet. A rule with no bound means exact."""
        each = Tolerance(atol=self.atol, rtol=self.rtol, source=source)
        whole = Tolerance(
            atol=self.max_abs,
            rtol=self.rel_l2,
            combination="all",
            source=source,
            labels=("max_abs", "rel_l2"),
        )
        declared = [found for found in (each, whole) if (found.atol, found.rtol) != (None, None)]
        return tuple(declared or [each])

    @property
    def on_whole_tensors(self) -> bool:
        return self.check in FULL_TENSOR_CHECKS

    def takes(self, names: Iterable[str], stage: str | None = None) -> bool:
        return any(matches(spelt_for(self.match, stage, name), self.match) for name in names)

    def applies(self, check: str, name: str) -> bool:
        if self.check not in (None, check) or not matches(name, self.match):
            return False
        return check in FULL_TENSOR_CHECKS or not self.needs_full_tensors
