"""With --base: each pair's weight in the base, and what the change from it tells."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from parity_cli.checks.tensors.evidence import ComparedPair, Pair, TensorEvidence
from parity_cli.checks.tensors.pairing import Pairing
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.names import without_containers
from parity_cli.model.report import Cause
from parity_cli.model.sides import Role
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.numerics.computed import Merged
from parity_cli.numerics.grids import cast_grid
from parity_cli.numerics.request import Measured
from parity_cli.numerics.storage import Quantised, sources_in

_CHANCE = 6.0  # standard deviations
_LOST_IN_ROUNDING = 0.25  # of a change, on its way through a half precision and a quantiser
_SAME_SHARE = 0.1


def bases_of(pairing: Pairing, base: TensorSet, *, required: bool) -> list[StoredTensor | None]:
    """One for each pair. What the base lacks is noted, and judged by its own size."""
    tied = {name: base.tensors[kept] for name, kept in base.aliases.items() if kept in base.tensors}
    held = base.tensors | tied
    held = {without_containers(name): tensor for name, tensor in held.items()} | held
    found = [_base_of(pair, held) for pair in pairing.pairs]
    lacking = [
        pair.name
        for pair, tensor in zip(pairing.pairs, found, strict=True)
        if tensor is None and _is_real(pair.baseline) and not pair.is_number
    ]
    if lacking and required and not any(found):
        message = (
            f"the base {base.label} holds none of the baseline's weights, such as {lacking[0]}"
        )
        advice = "give --base the model that the baseline was trained from, under the same names"
        pairing.findings.append(blocked("wrong_base", message, advice, file=base.label))
    elif lacking:
        pairing.notes.append(f"not in the base, so judged by their own size: {some(lacking, 3)}")
    return found


def _is_real(tensor: StoredTensor) -> bool:
    return tensor.dtype.startswith(("float", "bfloat"))


def _base_of(pair: Pair, held: dict[str, StoredTensor]) -> StoredTensor | None:
    """Under a map, the base may be in either side's layout."""
    found = _in_layout_of("baseline", pair, held)
    if found is None and pair.link is not None:
        return _in_layout_of("candidate", pair, held)
    return found


def _in_layout_of(role: Role, pair: Pair, held: dict[str, StoredTensor]) -> StoredTensor | None:
    name, content, seen = (
        (pair.baseline_name, pair.sets.baseline, pair.baseline)
        if role == "baseline"
        else (pair.candidate_name, pair.sets.candidate, pair.candidate)
    )
    tensor = held.get(name) or held.get(without_containers(name))
    stored = content.tensors.get(content.aliases.get(name, name))
    if tensor is None or stored is None or tensor.shape != stored.shape:
        return None
    if pair.link:
        stored, tensor = (pair.link.view_of(role, each) for each in (stored, tensor))
    if stored.shape != seen.shape or (not pair.link and stored != seen):
        return None  # a transform has rearranged that side
    return tensor if all(map(_is_real, (tensor, pair.baseline, pair.candidate))) else None


@dataclass(frozen=True)
class Share:
    """How much of the baseline's change the candidate holds, and what rounding could make of it."""

    value: float
    allowed: float

    @property
    def visible(self) -> bool:
        return self.allowed < 1

    @property
    def over_limit(self) -> float:
        return abs(self.value - 1) / self.allowed


def share_of_change(measured: Measured) -> Share | None:
    """A quantiser's errors may dwarf a change, but do not point its way, so over a whole tensor
    the change still shows. None where the baseline has not changed."""
    change = measured.change and measured.change.whole
    if not change or not change.baseline_norm or change.unmatched:
        return None
    weights = measured.whole
    if change.baseline_norm < cast_grid("bfloat16").relative * weights.baseline_norm / 2:
        return Share(change.slope, math.inf)  # a merge in bfloat16 rounds most of it away
    chance = _CHANCE * change.gap_norm / change.baseline_norm / math.sqrt(change.elements)
    return Share(change.slope, _LOST_IN_ROUNDING + chance + 2 * weights.rel_l2**2)


@dataclass(frozen=True)
class ChangeEvidence(TensorEvidence):
    def causes_of(self, finding: Finding) -> Iterable[Cause]:
        changed = [item for item in self.pairs if _change_norm(item)]
        shares = [(item, _share_held(item)) for item in changed if item.row.verdict is Verdict.FAIL]
        known = [(item, share) for item, share in shares if share is not None]
        if bare := [item for item, share in known if abs(share) < _SAME_SHARE]:
            message = f"is the base's, without the change, {_among(bare, changed)}"
            yield _cause("unchanged", message, bare)
        scaled = [(item, s) for item, s in known if min(abs(s), abs(s - 1)) >= _SAME_SHARE]
        if scaled:
            factor = float(np.median([share for _, share in scaled]))
            alike = [item for item, s in scaled if abs(s / factor - 1) < 2 * _SAME_SHARE]
            alike = alike or [scaled[0][0]]
            message = (
                f"has {factor:.2g} times the baseline's change from the base, "
                f"{_among(alike, changed)}: check lora_alpha, the rank and use_rslora"
            )
            yield _cause("scaled_change", message, alike, factor=factor)
        moved = [item for item in self.pairs if _only_candidate_moved(item)]
        if moved:
            message = f"is the base's in the baseline but not in the candidate, {_among(moved)}"
            yield _cause("unchanged", message, moved)


def _cause(code: str, message: str, items: Sequence[ComparedPair], **data: float) -> Cause:
    place = items[0].pair.place
    figures = {"tensors": len(items), **data}
    return Cause(code=code, name=place.name, step=place.step, message=message, data=figures)


def _among(items: Sequence[ComparedPair], changed: Sequence[ComparedPair] = ()) -> str:
    if not changed:
        return f"in {count(len(items), 'tensor')}"
    return f"in {len(items):,} of the {count(len(changed), 'tensor')} that the baseline changes"


def _change_norm(item: ComparedPair) -> float:
    change = item.measured and item.measured.change
    return change.whole.baseline_norm if change and not change.whole.unmatched else 0.0


def _only_candidate_moved(item: ComparedPair) -> bool:
    """As when the bare base stands against an adapter."""
    if item.row.verdict is not Verdict.FAIL or not (item.measured and item.measured.change):
        return False
    return any(sources_in(item.pair.candidate, Merged)) and not _change_norm(item)


def _share_held(item: ComparedPair) -> float | None:
    """The factor on the baseline's change, where that and rounding explain the candidate."""
    assert item.measured and item.measured.change
    change, stored = item.measured.change.whole, (item.pair.baseline, item.pair.candidate)
    grids = [s.grid for tensor in stored for s in sources_in(tensor, Quantised) if s.grid]
    grids += [cast_grid(tensor.dtype) for tensor in stored]
    rounding = max(4 * grid.half + grid.relative for grid in grids)
    along = change.slope * change.baseline_norm
    rest = math.sqrt(max(change.candidate_norm**2 - along**2, 0))
    explained = rest <= 0.05 * abs(along) + rounding * item.measured.whole.baseline_norm
    certain = _CHANCE * rest / math.sqrt(change.elements) < 2 * _SAME_SHARE * change.baseline_norm
    return change.slope if explained and certain else None
