"""Quantised weights of Hugging Face models, as the matrices that they stand for.

GPTQ, AWQ and compressed-tensors pack integers; FP8 and int8 weights have a scale beside them.
The tensors' shapes tell the packing, and `config.json` tells what they cannot.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.tensors import StoredTensor, TensorSet, is_integer
from parity_cli.model.wording import count
from parity_cli.numerics.decoding import values_of
from parity_cli.numerics.loading import reshape
from parity_cli.numerics.scaled_codes import Codes, ScaledCodes
from parity_cli.numerics.views import concatenate, narrow, permute
from parity_cli.readers.json_text import as_record, read_json

# A tensor that marks a quantised weight. The groups are that weight's name, or its module's.
_MARK = lazy_regex(
    r"(.*\.|)(?:qweight|weight_packed|SCB|weight\.absmax)|(.*)_scale(?:_inv)?", re.DOTALL
)
_MARK_ENDS = ("qweight", "weight_packed", "SCB", "absmax", "_scale", "_scale_inv")
_PARTS = ("qweight", "qzeros", "scales", "g_idx", "SCB")
_ENDINGS = ("", "_packed", "_shape", "_scale", "_scale_inv", "_zero_point", "_g_idx")
_FOREIGN_ENDINGS = (
    *("_global_scale", "_scale_2", "_format", ".absmax", ".quant_map", ".nested_absmax"),
    *(".nested_quant_map", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"),
)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_CONV1D_MODELS = ("gpt2", "openai-gpt")  # their layers hold [in, out]

Parts = dict[str, StoredTensor]


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    observer: str | None = None


class _Group(Struct):
    weights: _Weights | None = None


class Scheme(Struct):
    """Of `quantization_config`, what bears on the weights."""

    quant_method: str | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    version: Any = None
    group_size: int | None = None
    weight_block_size: list[int] | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    model_type: Any = None

    @property
    def weights(self) -> list[_Weights]:
        groups = (self.config_groups or {}).values()
        return [group.weights for group in groups if isinstance(group, _Group) and group.weights]

    def block_sizes(self, axis: int) -> list[int]:
        boxes = [self.weight_block_size, *(weights.block_structure for weights in self.weights)]
        sizes = [box[axis] for box in boxes if isinstance(box, list) and len(box) == 2]
        groups = [self.group_size, *(weights.group_size for weights in self.weights)]
        return [size for size in (*sizes, *(groups if axis else ())) if size and size > 0]


class _Unknown(Exception):
    """The tensors fit no packing that is known here."""


def scheme_of(content: TensorSet) -> Scheme:
    """Raises EvidenceError."""
    for name in ("config.json", "quantize_config.json", "quant_config.json"):
        if content.folder is None or not (file := content.folder / name).is_file():
            continue
        config = read_json(file, dict[str, Any])
        stated = config.get("quantization_config") or config.get("compression_config")
        if stated := stated if name == "config.json" else config:
            return replace(as_record(stated, Scheme, file), model_type=config.get("model_type"))
    return Scheme()


def quantised_weights(content: TensorSet) -> dict[str, list[str]]:
    """The name of each quantised weight, with those of the tensors that hold it."""
    found = {}
    marks = (_MARK.fullmatch(name) for name in content.names if name.endswith(_MARK_ENDS))
    for mark in filter(None, marks):
        name = mark[2] if mark[1] is None else f"{mark[1]}weight"
        codes = content.tensors.get(name)
        if mark[1] is None and not (codes and codes.dtype.startswith(("float8", "int8", "uint8"))):
            continue
        parts = [name + ending for ending in (*_ENDINGS, *_FOREIGN_ENDINGS)]
        parts += [mark[1] + part for part in _PARTS] if mark[1] is not None else []
        found[name] = [p for p in parts if p in content.tensors or p in content.unreadable]
    return found


def dequantised(content: TensorSet) -> TensorSet:
    """Raises EvidenceError for a damaged config. A weight that does not decode is unreadable."""
    if not (weights := quantised_weights(content)):
        return content
    scheme, tensors, unreadable = scheme_of(content), {**content.tensors}, {**content.unreadable}
    for name, members in weights.items():
        lost = [unreadable.pop(member) for member in members if member in unreadable]
        parts = {
            member.removeprefix(name if member.startswith(name) else name[:-6]): tensors.pop(member)
            for member in members
            if member in tensors
        }
        try:
            if lost:
                raise lost[0]
            tensors[name] = _decoded(parts, scheme)
        except EvidenceError as error:
            unreadable[name] = error
        except _Unknown as reason:
            problem = f"has weights that parity cannot dequantise: {reason}"
            advice = "dequantise them with the library that wrote them, or leave them out"
            unreadable[name] = EvidenceError(content.label, problem, advice, code="unsupported")
    note = f"{count(len(weights), 'quantised weight')} of {content.label} dequantised"
    if scheme == Scheme():
        note += ", by their shapes alone: no config.json beside them says how they were quantised"
    return replace(content, tensors=tensors, unreadable=unreadable, notes=[*content.notes, note])


def _require(holds: object, reason: str = "the shapes of their parts fit no known packing") -> None:
    if not holds:
        raise _Unknown(reason)


def _decoded(parts: Parts, scheme: Scheme) -> StoredTensor:
    foreign = [part.strip("._") for part in parts if part in (*_FOREIGN_ENDINGS, "SCB")]
    _require(not foreign, f"{scheme.format or scheme.quant_method or 'a kind'} with {foreign}")
    _require(all(part.elements for part in parts.values()))
    if "qweight" in parts:
        source = _gptq_or_awq(parts, scheme)
        matrix = source.as_tensor(source.shape)
        return permute(matrix, (1, 0)) if scheme.model_type in _CONV1D_MODELS else matrix
    scales = [parts[ending] for ending in ("_scale", "_scale_inv") if ending in parts]
    _require(len(scales) == 1 and ("" in parts) != ("_packed" in parts), "a part is missing")
    parts = parts | {"_scale": scales[0]}  # the inverse of the quantiser's factor multiplies too
    stored = parts.get("") or parts["_packed"]
    if len(stored.shape) != 3:
        source = _with_scale(parts, scheme)
        return source.as_tensor(source.shape)
    experts = (_with_scale(expert, scheme) for expert in _experts(parts, stored.shape[0]))
    return concatenate([source.as_tensor((1, *source.shape)) for source in experts], 0)


def _experts(parts: Parts, experts: int) -> Iterator[Parts]:
    stacked = {key: part for key, part in parts.items() if key != "_shape" and part.elements > 1}
    _require(all(part.shape[0] == experts for part in stacked.values()))
    for at in range(experts):
        yield parts | {k: reshape(narrow(p, 0, at, 1), p.shape[1:]) for k, p in stacked.items()}


def _block_size(length: int, blocks: int, stated: list[int]) -> int:
    """The last block may be short, so the count alone leaves a choice. The config comes first."""
    if blocks in (1, length):
        return length // blocks
    powers = [1 << power for power in range(length.bit_length())]
    sizes = [*stated, *powers, *([] if length % blocks else [length // blocks])]
    fitting = [size for size in sizes if -(-length // size) == blocks]
    _require(fitting, "their scales do not fit the block size")
    return fitting[0]


def _scaled(
    shape: tuple[int, int], scales: StoredTensor, scheme: Scheme, **fields: Any
) -> ScaledCodes:
    _require(scales.dtype.startswith(("float", "bfloat")), f"their scales are {scales.dtype}")
    if (groups := fields.get("groups")) is not None:
        _require(groups.shape == shape[1:] and is_integer(groups.dtype))
        numbers = values_of(groups)
        _require(0 <= numbers.min() <= numbers.max() < scales.shape[1], "g_idx is out of range")
    rows = _block_size(shape[0], scales.shape[0], scheme.block_sizes(0))
    columns = _block_size(shape[1], scales.shape[1], scheme.block_sizes(1))
    weighted = any("mse" in (weights.observer or "") for weights in scheme.weights)
    return ScaledCodes(
        shape=shape, scales=scales, block=(rows, columns), weighted=weighted, **fields
    )


def _words(numbers: int, bits: int) -> int:
    return -(-numbers * bits // 32)


def _gptq_or_awq(parts: Parts, scheme: Scheme) -> ScaledCodes:
    layout = str(scheme.checkpoint_format or scheme.format or scheme.version or "gptq").lower()
    known = layout in ("gptq", "gptq_v2", "gemm") or layout[0].isdigit()
    _require(known, f"the layout {layout!r}")
    _require(parts.keys() >= {"qzeros", "scales"}, "qzeros or scales is missing")
    words, zeros, scales = (parts[name] for name in ("qweight", "qzeros", "scales"))
    _require(all(len(part.shape) == 2 for part in (words, zeros, scales)))
    _require(words.dtype == zeros.dtype == "int32" and zeros.shape[0] == scales.shape[0])
    outputs = scales.shape[1]
    bits = zeros.shape[1] * 32 // outputs
    _require(bits in (2, 3, 4, 8) and _words(outputs, bits) == zeros.shape[1])
    words, zeros, scales = (permute(part, (1, 0)) for part in (words, zeros, scales))
    scaled = partial(_scaled, scales=scales, scheme=scheme, code_type=f"int{bits}")
    if words.shape[0] == outputs:
        groups = parts.get("g_idx")
        inputs = groups.elements if groups else words.shape[1] * 32 // bits
        _require(_words(inputs, bits) == words.shape[1])
        # The first version of the format stores each zero less one.
        zero_codes = Codes(zeros, bits, axis=0, wrap=int(layout != "gptq_v2"))
        return scaled((outputs, inputs), codes=Codes(words, bits), zeros=zero_codes, groups=groups)
    _require(bits == 4 and words.shape[0] == zeros.shape[0] and "g_idx" not in parts)
    codes, zero_codes = (Codes(part, bits, axis=0, order=_AWQ_ORDER) for part in (words, zeros))
    return scaled((outputs, words.shape[1]), codes=codes, zeros=zero_codes)


def _with_scale(parts: Parts, scheme: Scheme) -> ScaledCodes:
    """compressed-tensors, and FP8 as DeepSeek, transformers and vLLM write it."""
    stored, bits = parts.get("") or parts["_packed"], 0
    _require(len(stored.shape) == 2, "they are not matrices")
    if "_packed" in parts:
        _require(stored.dtype == "int32", f"{scheme.format or 'codes'} packed as {stored.dtype}")
        _require("_shape" in parts and parts["_shape"].shape in ((2,), (3,)))
        _require(is_integer(parts["_shape"].dtype))
        rows, columns = map(int, values_of(parts["_shape"])[-2:])
        stated = [weights.num_bits for weights in scheme.weights if 1 <= weights.num_bits <= 8]
        widths = [n for n in stated or (4, 8, 2, 3) if _words(columns, n) == stored.shape[1]]
        _require(widths and rows == stored.shape[0])
        bits = widths[0]
        codes, code_type = Codes(stored, bits, offset=-(1 << bits - 1)), f"int{bits}"
    else:
        _require(stored.dtype != "uint8", f"{scheme.quant_method or 'codes'} stored as uint8")
        (rows, columns), codes, code_type = stored.shape, Codes(stored), stored.dtype
        widths = [w.num_bits for w in scheme.weights if w.type == "int" and 1 < w.num_bits < 8]
        code_type = f"int{min(widths)}" if widths and code_type == "int8" else code_type
    scales, zeros, zero_codes = parts["_scale"], parts.get("_zero_point"), None
    if len(scales.shape) != 2:
        _require(scales.elements in (1, rows))
        scales = reshape(scales, (scales.elements, 1))
    if zeros and bits and zeros.dtype == "int32":
        _require(zeros.shape == (_words(scales.shape[0], bits), scales.shape[1]))
        zero_codes = Codes(zeros, bits, axis=0, offset=codes.offset)
    elif zeros:
        _require(zeros.elements == scales.elements)
        zero_codes = Codes(reshape(zeros, scales.shape))
    fields = {"codes": codes, "zeros": zero_codes, "groups": parts.get("_g_idx")}
    return _scaled((rows, columns), scales, scheme, code_type=code_type, **fields)
