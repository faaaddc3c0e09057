"""Where in a training step each tensor of a file belongs."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from operator import attrgetter

import numpy as np

from parity_cli.model.names import ACT, ACT_GRAD, GRAD, in_natural_order
from parity_cli.model.place import Place, Stage

_PREFIXES = (ACT, ACT_GRAD, GRAD)
_LOSS = re.compile(r"(train_)?loss")

# Where a file keeps no order: the usual names of a model's parts, in the order that they run.
_USUAL_ORDER = [
    r"inputs?(_ids)?|.*embed.*|(tok|pos|token)?_?emb|wte|wpe|tok|pos|stem",
    r"input_layernorm|(attention|attn)_norm|(ln|norm|layer_norm)_?1",
    r"q_proj|k_proj|v_proj|wq|wk|wv|query|key|value|q|k|v|c_attn|.*qkv.*|in_proj.*",
    r"(self_)?(attn|attention)|encoder",
    r"post_attention_layernorm|(ffn|mlp)_norm|(ln|norm|layer_norm)_?2",
    r"gate(_proj)?|up(_proj)?|c_fc|fc_?1?|w1|w3|linear1",
    r"act(_fn)?|activation|gelu|relu",
    None,  # any other
    r"(o|out|down|c)_proj|wo|down|proj",
    r"norm|ln_f|ln|final_.*norm|norm_f",
    r"lm_head|head|output|out|classifier|logits|embed_out",
    r"loss",
]
_UNUSUAL = _USUAL_ORDER.index(None)
_LAST = bytes([len(_USUAL_ORDER)])


@lru_cache(maxsize=4096)
def _part_key(part: str) -> bytes:
    """The part's usual rank, then its natural order. Bytes sort much faster than tuples."""
    ranks = (r for r, usual in enumerate(_USUAL_ORDER) if usual and re.fullmatch(usual, part))
    runs = (
        b"\1" + run.to_bytes(8)
        if isinstance(run, int)
        else run.encode(errors="surrogatepass").replace(b"\0", b"\0\xff") + b"\0"
        for run in in_natural_order(part)
    )
    return bytes([_UNUSUAL if part.isdigit() else max(ranks, default=_UNUSUAL), *b"".join(runs), 0])


@lru_cache(maxsize=4096)
def _parts_key(path: str) -> bytes:
    return b"".join(map(_part_key, path.split(".")))


def _usual_key(path: str) -> bytes:
    """A module's output follows those of its children. Many names share all but their ends."""
    return b"".join(map(_parts_key, path.rsplit(".", 3))) + _LAST


def _usual_positions(paths: Sequence[str]) -> list[int]:
    ranked = sorted(range(len(paths)), key=list(map(_usual_key, paths)).__getitem__)
    positions: list[int] = np.argsort(ranked).tolist()
    return positions


def _forward_order(paths: list[str], ordered: bool) -> list[str]:
    """Gradients may be stored as they were computed, or as the model lists its parameters."""
    if not ordered:
        return sorted(paths, key=_usual_key)
    layers = [int(found[0]) for path in paths if (found := re.search(r"[0-9]{1,18}", path))]
    rising = sum((a < b) - (a > b) for a, b in pairwise(layers))
    rising = rising or sum((a < b) - (a > b) for a, b in pairwise(map(_usual_key, paths)))
    return paths[::-1] if rising < 0 else paths


def _backward_order(names: Sequence[str], ordered: bool) -> list[str]:
    """The modules in reverse, each one's output gradient before its parameters' gradients."""
    paths = {p: [name[len(p) :] for name in names if name.startswith(p)] for p in _PREFIXES}
    modules = paths[ACT] if ordered else sorted(paths[ACT], key=_usual_key)
    modules = modules or _forward_order(paths[ACT_GRAD], ordered)
    positions = {module: at for at, module in enumerate(modules)}
    keys = {}
    for prefix in (ACT_GRAD, GRAD):
        last_known = -1
        for at, path in enumerate(_forward_order(paths[prefix], ordered)):
            module = path
            while module and module not in positions:
                module = module.rpartition(".")[0]
            position = positions[module] if module else last_known + 0.5
            last_known = max(last_known, positions.get(module, -1) if module else -1)
            keys[prefix + path] = (-position, prefix == GRAD, -at)
    return sorted(keys, key=keys.__getitem__)


def _stages(names: Sequence[str], ordered: bool, default: Stage | None) -> dict[str, Stage | None]:
    stages: dict[str, Stage | None] = {}
    # In a file that keeps its order, what precedes the backward pass is of the forward pass.
    unprefixed = Stage.FORWARD if ordered and default is None else default
    for name in names:
        if name.startswith(ACT):
            stages[name] = Stage.FORWARD
        elif name.startswith(_PREFIXES):
            stages[name], unprefixed = Stage.BACKWARD, default
        else:
            stages[name] = Stage.LOSS if _LOSS.fullmatch(name) else unprefixed
    return stages


def in_order_of_time(places: Sequence[Place]) -> list[int]:
    """The positions of the places, the earliest first."""
    orders = [place.order for place in places]
    if len(set(map(attrgetter("step", "stage"), places))) > 1 or None in orders:
        return sorted(range(len(places)), key=lambda at: places[at].moment)
    positions: list[int] = np.argsort(np.array(orders), kind="stable").tolist()
    return positions


def place_names(
    names: Sequence[str], *, ordered: bool, step: int | None, default: Stage | None
) -> dict[str, Place]:
    """Each name's place. `default` is the stage of a name that tells none."""
    if not any(map(str.startswith, names, repeat(_PREFIXES))):
        orders = range(len(names)) if ordered else _usual_positions(names)
        return {
            name: Place(step=step, stage=default, name=name, order=order)
            for name, order in zip(names, orders, strict=True)
        }
    stages = _stages(names, ordered, default)
    others = [name for name in names if stages[name] is not Stage.BACKWARD]
    if not ordered:
        others.sort(key=lambda name: _usual_key(name.removeprefix(ACT)))
    return {
        name: Place(step=step, stage=stages[name], name=name, order=order)
        for group in (others, _backward_order(names, ordered))
        for order, name in enumerate(group)
    }
