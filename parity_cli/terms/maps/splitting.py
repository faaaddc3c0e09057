"""Finding the other side's tensors inside a fused or stacked one, by sums of fingerprints."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.fingerprint import Fingerprint, Grain, slice_digests
from parity_cli.numerics.row_orders import divisors
from parity_cli.terms.maps.arrangement import form_between
from parity_cli.terms.maps.binding import Binding
from parity_cli.terms.maps.families import Numbers, by_role, parsed
from parity_cli.terms.maps.forms import slot
from parity_cli.terms.maps.links import Tensors, tensor_at
from parity_cli.terms.maps.rules import Form

_SLICES_TRIED = 4
_MOST_PARTS = 1024
_MOST_RIVALS = 256


class Splitter:
    def __init__(
        self, parts: Tensors, prints: Mapping[str, Fingerprint], grain: Grain, side: int
    ) -> None:
        """`prints` are those of the free `parts`. `side` is that of the wholes."""
        self._parts, self._grain, self._side = parts, grain, side
        self._names: dict[Fingerprint, list[str]] = {}
        self._numbered: dict[tuple[Fingerprint, Numbers], list[str]] = {}
        self._picked: set[str] = set()
        for name in sorted(prints, key=by_role):
            self._names.setdefault(prints[name], []).append(name)
            self._numbered.setdefault((prints[name], parsed(name)[1]), []).append(name)
        self._sizes = sorted({found.elements for found in prints.values()})

    def matches(self, name: str, whole: StoredTensor, *, depth: int = 2) -> Iterator[Binding]:
        if not whole.shape or not self._sizes or whole.elements < 2 * self._sizes[0]:
            return
        digests = slice_digests(whole, self._grain)
        stacked = len(whole.shape) > 1 and len(digests[0]) <= _MOST_PARTS
        each = whole.elements // whole.shape[0]
        keys = [Fingerprint(each, digest) for digest in digests[0].tolist()] if stacked else []
        if 2 * sum(key in self._names for key in keys) >= len(keys) > 0:
            found = [at for at, key in enumerate(keys) if key in self._names]
            for at in found:
                yield Binding(
                    (self._pick(keys[at], f"{name}[{at}]", []),), f"{name}[{at}]", self._side
                )
        elif fused := next(self._fused(name, whole, digests), None):
            yield fused
        elif stacked and depth:
            for at in range(min(_SLICES_TRIED, whole.shape[0])):
                inner = f"{name}[{at}]"
                yield from self.matches(inner, tensor_at({name: whole}, inner), depth=depth - 1)

    def _fused(self, name: str, whole: StoredTensor, digests: list[Array]) -> Iterator[Binding]:
        for axis, along in enumerate(digests):
            for groups in divisors(len(along))[:-1]:
                unit = whole.elements // len(along) * groups
                keys = self._tiling(along.reshape(groups, -1).sum(axis=0), unit)
                parts: list[str] = []
                for key in keys:
                    parts.append(self._pick(key, name, parts))
                if len(set(parts)) == len(parts) > 1:
                    if len({parsed(part)[0] for part in parts}) == 1:  # experts or layers
                        parts.sort(key=lambda part: parsed(part)[1])
                    form = self._form(parts, whole, Form(axis=axis, groups=groups))
                    yield Binding(tuple(parts), name, self._side, form)

    def _tiling(self, digests: Array, unit: int) -> list[Fingerprint]:
        """The tensors that fill an axis from end to end. Each step along it is `unit` elements."""
        sums = [0, *accumulate(digests.tolist())]
        lengths = [
            size // unit for size in self._sizes if not size % unit and size // unit < len(digests)
        ]
        keys: list[Fingerprint] = []
        start = 0
        while start < len(digests) and len(keys) < _MOST_PARTS:
            ends = (start + length for length in lengths if start + length <= len(digests))
            tried = (
                Fingerprint((end - start) * unit, (sums[end] - sums[start]) % 2**64) for end in ends
            )
            if (key := next((key for key in tried if key in self._names), None)) is None:
                return []
            keys.append(key)
            start += key.elements // unit
        return keys if start == len(digests) else []

    def _pick(self, key: Fingerprint, whole: str, chosen: list[str]) -> str:
        """Of equal tensors, one with the whole's numbers, and then with the most of its name."""
        numbers = parsed(whole)[1]
        # The first may be part of the role's name, as in `norm1.scale[3]`.
        numbered = self._numbered.get((key, numbers)) or self._numbered.get((key, numbers[1:]), [])
        alike = [name for name in numbered if name not in chosen]
        rivals = (alike or self._names[key])[:_MOST_RIVALS]
        words = {word for name in (whole, *chosen[:1]) for word in name.split(".")}
        best = max(
            rivals,
            key=lambda name: (
                name not in chosen,
                name not in self._picked,
                len(words.intersection(name.split("."))),
            ),
        )
        self._picked.add(best)
        return best

    def _form(self, names: list[str], whole: StoredTensor, joined: Form) -> Form:
        parts = [self._parts[name] for name in names]
        slots = (
            slot(whole, [part.elements for part in parts], at, joined) for at in range(len(parts))
        )
        forms = [
            (held and form_between(part, held)) or joined
            for part, held in zip(parts, slots, strict=True)
        ]
        return Form(
            rope=tuple(int(str(f.rope)) for f in forms) if any(f.rope for f in forms) else 0,
            regroup=tuple(f.regroup[0] if f.regroup else () for f in forms)
            if any(f.regroup for f in forms)
            else (),
            axes=forms[0].axes,
            reshape=any(f.reshape for f in forms),
            axis=joined.axis,
            groups=joined.groups,
        )
