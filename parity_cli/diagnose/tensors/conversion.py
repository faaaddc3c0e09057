"""What a conversion did in place of the step that its map demands."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

from msgspec.structs import replace

from parity_cli.diagnose.values.fit import norm
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.loading import reshape
from parity_cli.numerics.row_orders import divisors
from parity_cli.terms.maps.forms import part_of
from parity_cli.terms.maps.links import Link
from parity_cli.terms.maps.rules import Form

_MOST_PARTS, _MOST_HEADS = 4, 512
_LEFT = 0.3  # of the difference: 4 bits leave a tenth
_CODES = {"exchanged": "swapped", "untransposed": "transposed"}
_Slip = tuple[str, str, StoredTensor | None]  # fault, statement, the view under it


def misconverted(suspect: Suspect) -> Explanation | None:
    if (link := suspect.link) is None:
        return None
    slips = ((_rest(suspect, slip[2]), slip) for slip in _slips(link))
    fitting = [(rest, slip) for rest, slip in slips if rest is not None]
    if not fitting:
        return None
    rest, (fault, statement, _) = min(fitting, key=lambda item: item[0])
    data = {"fault": fault, "residual": rest}
    code = _CODES.get(fault, "permuted")
    return Explanation(code, statement, data=data, also_fits=partial(_has, statement))


def _has(statement: str, other: Suspect) -> bool:
    slips = _slips(other.link) if other.link else ()
    return any(said == statement and _rest(other, view) is not None for _, said, view in slips)


def _rest(suspect: Suspect, view: StoredTensor | None) -> float | None:
    """The relative error that is left under this view, if that is little."""
    assert suspect.link is not None
    part, demanded = suspect.baseline, suspect.candidate
    if not suspect.link.binding.side:
        part, demanded = demanded, part
    if view is None or view.shape != part.shape:
        return None
    wanted = suspect.sample_of(part)
    size = norm(wanted) or 1.0
    before = norm(suspect.sample_of(demanded) - wanted) if demanded.shape == part.shape else size
    rest = norm(suspect.sample_of(view) - wanted)
    return rest / size if rest < _LEFT * min(before, size) else None


def _slips(link: Link) -> Iterator[_Slip]:
    form, shape = link.binding.form, link.shapes[link.at]

    def under(other: Form) -> StoredTensor | None:
        return part_of(link.whole, link.shapes, link.at, other)

    heads = int(form.rope[link.at] if isinstance(form.rope, tuple) else form.rope)
    rows = shape[-1 if form.axis < 0 else 0] if shape else 0
    counts = [count for count in divisors(rows // 2) if count <= _MOST_HEADS and count < rows // 2]
    if heads:
        yield (
            "rope_forgotten",
            "keeps the other layout's rows: the RoPE permutation was forgotten",
            under(replace(form, rope=0)),
        )
        yield (
            "rope_reversed",
            "had the RoPE permutation applied in the wrong direction",
            under(replace(form, rope_in_parts=not form.rope_in_parts)),
        )
    for count in (count for count in counts if count != heads):
        statement = (
            f"was permuted for RoPE with the wrong head count: {count}, where it has {heads}"
        )
        if not heads:
            statement = f"was permuted for RoPE, over {count} heads, which this layout does not do"
        yield (
            "head_count" if heads else "rope_added",
            statement,
            under(replace(form, rope=count)),
        )
    if form.axes:
        unturned = replace(form, axes=(), reshape=False)
        yield (
            "untransposed",
            "was left untransposed, where the layout transposes it",
            under(unturned),
        )
        if (
            len(link.shapes) == 1
            and link.whole.elements == link.baseline.elements == link.candidate.elements
        ):
            yield (
                "untransposed",
                "was reshaped, where the layout transposes it",
                reshape(link.whole, shape),
            )
    if 1 < len(link.shapes) <= _MOST_PARTS:
        yield from _fusings(link)


def _fusings(link: Link) -> Iterator[_Slip]:
    form, parts = link.binding.form, range(len(link.shapes))
    names = _distinct_words(link.binding.parts)
    length = (
        link.whole.shape[form.axis]
        if -len(link.whole.shape) <= form.axis < len(link.whole.shape)
        else 0
    )
    for order in list(permutations(parts))[1:]:
        rope = tuple(form.rope[at] for at in order) if isinstance(form.rope, tuple) else form.rope
        regroup = form.regroup and tuple(form.regroup[at] for at in order)
        shapes = [link.shapes[at] for at in order]
        view = part_of(
            link.whole, shapes, order.index(link.at), replace(form, rope=rope, regroup=regroup)
        )
        found = ", ".join(names[at] for at in order)
        statement = f"is fused in the order {found}, where the layout has {', '.join(names)}"
        if len(names) == 2:
            statement += f": {names[0]} and {names[1]} are exchanged"
        yield "exchanged" if len(names) == 2 else "fused_order", statement, view
    for groups in (groups for groups in divisors(length) if groups != form.groups):
        ours, theirs = (
            "one part after the other" if count == 1 else f"interleaved in {count} groups"
            for count in (groups, form.groups)
        )
        view = part_of(link.whole, link.shapes, link.at, replace(form, groups=groups))
        yield "grouping", f"is fused {ours}, where the layout has them {theirs}", view


def _distinct_words(names: tuple[str, ...]) -> list[str]:
    """`q_proj`, `k_proj` and `v_proj`, of their whole names."""
    words = [name.split(".") for name in names]
    shared = set.intersection(*map(set, words))
    return [".".join(w for w in own if w not in shared) or ".".join(own) for own in words]
