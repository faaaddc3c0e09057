"""What the names say of a conversion, which its values cannot: a slip in every layer is no rule."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from parity_cli.terms.maps.binding import Binding, Shelves
from parity_cli.terms.maps.rules import PLAIN

# Only words that every library means alike. Those such as w2 and fc1 differ between them. Others
# use w1 and w3 too, but where they are gate and up, w1 is the gate.
_WORDS = {
    "q": "q wq qproj query queries",
    "k": "k wk kproj key keys",
    "v": "v wv vproj value values",
    "o": "o wo oproj",
    "gate": "gate gating gateproj wgate w1",
    "up": "up upproj wup w3",
    "down": "down downproj wdown",
    "embedding": "embed embeddings embedding embd wte",
    "head": "head output readout unembed",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_WHOLE_NAMES = {
    "gate": "wi_0",
    "up": "wi_1",
    "first norm": "input_layernorm attention_norm attn_norm ln_1 ln1 norm1 layer_norm1",
    "second norm": "post_attention_layernorm ffn_norm mlp_norm ln_2 ln2 norm2 layer_norm2",
}
_NAMED = {name: role for role, names in _WHOLE_NAMES.items() for name in names.split()}
_FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
# A parameter's kind, and the wrappers between it and its module.
_OWN_NAME = re.compile(
    r"([^./]*?)(?:[./](?:linear|base_layer|module))?"
    r"(?:[./](?:weight|kernel|bias|embedding|scale|gamma|w|b)(?:[./]value)?)?$"
)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|-")


def _module(name: str) -> str:
    """Its own name, without its parents'."""
    return _own_name(".".join(name.rsplit(".", 4)[-4:]).lstrip("0123456789."))


@lru_cache(maxsize=4096)
def _own_name(end: str) -> str:
    found = _OWN_NAME.search(end)
    return _HUMP.sub("_", found[1]).lower() if found else ""


@lru_cache(maxsize=4096)
def _role_in(module: str) -> str | None:
    roles = {_ROLES.get(word) for word in module.split("_")} - {None}
    return _NAMED.get(module) or (roles.pop() if len(roles) == 1 else None)


def _role(name: str) -> str | None:
    return _role_in(_module(name))


def names_agree(first: str, second: str) -> bool:
    """Whether the names alone say that two tensors do the same job."""
    ours, theirs = _module(first), _module(second)
    return (_role_in(ours) or ours) == (_role_in(theirs) or theirs)


def as_named(matches: list[Binding], shelves: Shelves) -> list[Binding]:
    """The matches, with each tensor expected where its name belongs, and turned as its kind is."""
    return _kernels_turned(list(_in_their_places(matches, shelves)), shelves)


def _in_their_places(matches: list[Binding], shelves: Shelves) -> Iterator[Binding]:
    crossed = defaultdict(list)
    for match in matches:
        role, other = _role(match.parts[0]), _role(match.whole)
        if len(match.parts) > 1:
            yield _in_named_order(match)
        elif role and other and role != other:
            rank = len(shelves[match.side].shape(match.whole) or ())
            crossed[match.side, rank, tuple(re.findall(r"\d+", match.parts[0]))].append(match)
        else:
            yield match
    for group in crossed.values():
        roles = {_role(match.parts[0]) for match in group}
        ring = [match for match in group if _role(match.whole) in roles]
        wholes = {_role(match.whole): match.whole for match in ring}
        closed = len(wholes) == len(ring) and wholes.keys() == {_role(m.parts[0]) for m in ring}
        for match in group:
            moved = closed and match in ring
            yield replace(match, whole=wholes[_role(match.parts[0])]) if moved else match


def _in_named_order(match: Binding) -> Binding:
    own = _module(match.whole)
    order = next((order for word, order in _FUSED.items() if word in own), ())
    at = {_role(part): at for at, part in enumerate(match.parts)}
    if len(order) != len(match.parts) or at.keys() != set(order):
        return match
    places, form = [at[role] for role in order], match.form
    rope = tuple(form.rope[p] for p in places) if isinstance(form.rope, tuple) else form.rope
    form = replace(form, rope=rope, regroup=form.regroup and tuple(form.regroup[p] for p in places))
    return replace(match, parts=tuple(match.parts[p] for p in places), form=form)


def _kernels_turned(matches: list[Binding], shelves: Shelves) -> list[Binding]:
    """Where every oblong weight is transposed to make its kernel, the square ones must be too."""
    square, turned = set(), []
    for at, match in enumerate(matches):
        kinds = {name.rpartition(".")[2] for name in (*match.parts, match.whole)}
        shape = shelves[match.side].shape(match.whole) if kinds == {"weight", "kernel"} else None
        if shape and len(shape) == 2 and len(match.parts) == 1:
            if shape[0] != shape[1]:
                turned.append(bool(match.form.axes))
            elif match.form == PLAIN:
                square.add(at)
    if not (turned and all(turned)):
        return matches
    form = replace(PLAIN, axes=(1, 0))
    return [replace(m, form=form) if at in square else m for at, m in enumerate(matches)]
