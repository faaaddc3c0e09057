"""AWQ and SmoothQuant scale a layer's inputs down and its weights up before they round.

That leaves the model's function as it is, whatever the factors. So they are read off the
candidate's norms and rows, and the baseline is scaled likewise. A factor that only one of its two
places got then shows in the weights.
"""

import numpy as np
from msgspec.structs import replace

from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.model.wording import count
from parity_cli.numerics.computed import Rescaled
from parity_cli.numerics.decoding import values_of
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.loading import reshape

Tensors = dict[str, StoredTensor]

# The Llama family: each norm or projection, and the projections that read it.
_AFTER_NORM = {
    "input_layernorm.weight": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm.weight": ("mlp.gate_proj", "mlp.up_proj"),
}
_AFTER_PROJECTION = {"self_attn.v_proj": "self_attn.o_proj", "mlp.up_proj": "mlp.down_proj"}
_MORE_THAN_ROUNDING = 2.0**-6
_ROWS_AT_ONCE = 512


def smoothed_alike(baseline: TensorSet, candidate: TensorSet) -> tuple[TensorSet, TensorSet]:
    """The two as they are, unless most of the candidate's norms have factors of their own."""
    ours, theirs = {**baseline.tensors}, {**candidate.tensors}
    found = {
        (name.removesuffix(norm), norm): factors
        for name in ours
        for norm in _AFTER_NORM
        if name.endswith(f".{norm}")
        and (factors := _norm_factors(name.removesuffix(norm), norm, ours, theirs)) is not None
    }
    scaled = {at: f for at, f in found.items() if np.median(abs(f - 1)) > _MORE_THAN_ROUNDING}
    if 2 * len(scaled) <= len(found):
        return baseline, candidate
    for (layer, norm), factors in found.items():
        del ours[layer + norm], theirs[layer + norm]
        for module in _AFTER_NORM[norm]:
            _scale(ours, f"{layer}{module}.weight", by_column=factors)
            if reader := _AFTER_PROJECTION.get(module):
                _scale_between(layer + module, layer + reader, ours, theirs)
    note = (
        f"the candidate scales its channels, as AWQ and SmoothQuant do, so the baseline was scaled "
        f"likewise, and {count(len(found), 'norm')} judged through the weights that read them"
    )
    notes = [*candidate.notes, note]
    return replace(baseline, tensors=ours), replace(candidate, tensors=theirs, notes=notes)


def _shared_shape(name: str, ours: Tensors, theirs: Tensors) -> tuple[int, ...]:
    alike = name in ours and name in theirs and ours[name].shape == theirs[name].shape
    return ours[name].shape if alike and ours[name].elements else ()


def _norm_factors(layer: str, norm: str, ours: Tensors, theirs: Tensors) -> Array | None:
    shape = _shared_shape(layer + norm, ours, theirs)
    readers = (_shared_shape(f"{layer}{name}.weight", ours, theirs) for name in _AFTER_NORM[norm])
    if len(shape) != 1 or any(reader[1:] != shape for reader in readers):
        return None
    before, after = (values_of(side[layer + norm]).astype(np.float32) for side in (ours, theirs))
    with np.errstate(all="ignore"):
        factors = np.where(before == after, np.float32(1), before / after)
    return factors if np.all(np.isfinite(factors) & (factors > 0)) else None


def _scale_between(writer: str, reader: str, ours: Tensors, theirs: Tensors) -> None:
    """The rows of one projection against the columns of the next."""
    before, after = ours[f"{writer}.weight"], theirs[f"{writer}.weight"]
    shape = _shared_shape(f"{reader}.weight", ours, theirs)
    if shape[1:] != before.shape[:1]:
        if len(shape) == 2:  # grouped heads leave it unscaled, but it was clipped like the rest
            _scale(ours, f"{reader}.weight")
        return
    factors = np.ones(before.shape[0], np.float32)
    for start in range(0, len(factors), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(factors))
        b, c = (values_of(tensor, start, stop).astype(np.float64) for tensor in (before, after))
        with np.errstate(all="ignore"):
            slopes = (b * c).sum(axis=1) / (b * b).sum(axis=1)
        factors[start:stop] = np.where(np.isfinite(slopes) & (slopes > 1e-6), slopes, 1)
    _scale(ours, f"{writer}.weight", by_row=factors, fitted=True)
    _scale(ours, f"{reader}.weight", by_column=1 / factors, fitted=True)
    if _shared_shape(f"{writer}.bias", ours, theirs) == factors.shape:
        _scale(ours, f"{writer}.bias", by_row=factors)


def _scale(
    tensors: Tensors,
    name: str,
    by_row: Array | None = None,
    by_column: Array | None = None,
    *,
    fitted: bool = False,
) -> None:
    shape = tensors[name].shape
    rows, columns = (*shape, 1)[:2]
    tensors[name] = Rescaled(
        reshape(tensors[name], (rows, columns)),
        np.ones(rows, np.float32) if by_row is None else by_row,
        np.ones(columns, np.float32) if by_column is None else by_column,
        fitted,
    ).as_tensor(shape)
