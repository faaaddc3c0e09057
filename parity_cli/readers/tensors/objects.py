"""What the common classes of Python and NumPy mean when they appear in a pickle."""

import re
from typing import Any

from parity_cli.model.tensors import DTYPE_BITS, StoredTensor
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.npy import Array
from parity_cli.readers.tensors.pieces import as_shape, damaged
from parity_cli.readers.tensors.unpickle import Call, Global

SCALARS = (type(None), bool, int, float, str, bytes)
_MAPPINGS = re.compile(
    r"collections\.(OrderedDict|defaultdict|Counter)|builtins\.dict"
    r"|(lightning|pytorch_lightning|lightning_fabric)\.[\w.]*AttributeDict"
)
_RECORDS = ("argparse.Namespace", "types.SimpleNamespace")
_DEEPSPEED_RECORDS = re.compile(r"deepspeed\.[\w.]*\.(\w*LossScaler|fragment_address)")
_ENUMS = re.compile(r"(megatron|deepspeed|transformer_engine)\.[\w.]*\.[A-Z]\w*|signal\.Signals")
_PATHS = re.compile(r"pathlib\.(_local\.)?\w*Path")
_NUMPY = re.compile(r"numpy\._?core\.(multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_TORCH_CONSTANT = re.compile(r"torch\.(bool|b?float\d\w*|u?int\d+|complex\d+|strided)")


def interpret(value: Any, file: object) -> Any:
    """The scalar, container or array that `value` stands for; or `value`, if unknown.

    Only the top level is interpreted: a container's content is left as it is.
    """
    if type(value) is Global:
        return value.name if _TORCH_CONSTANT.fullmatch(value.name) else value
    if type(value) is not Call:
        return value
    if _NUMPY.fullmatch(value.name):
        return _numpy_value(value, file)
    for meaning in (_as_container, _as_scalar):
        if (known := meaning(value)) is not None:
            return known
    return value


def fields_of(call: Call) -> dict[Any, Any] | None:
    """An object's attributes, whether it keeps them in a dictionary or in slots."""
    match call.state:
        case dict(fields) | (None, dict(fields)):
            return fields
        case (dict(fields), dict(slots)):
            return fields | slots
    return None


def _as_container(call: Call) -> Any:
    if _MAPPINGS.fullmatch(call.name):
        match call.args:
            case () | (Global() | None,):
                return call.items or {}
            case (dict(initial),):
                return initial | (call.items or {})
            case (list(pairs),) if not call.items and all(map(_is_named_pair, pairs)):
                return dict(pairs)  # as Python 2 wrote it
    match call.name, call.args:
        case name, () if name in _RECORDS:
            return fields_of(call) or {}
        case name, () if _DEEPSPEED_RECORDS.fullmatch(name):
            return fields_of(call) or {}
        case "torch.Size", (tuple(sizes),):
            return sizes
        case "builtins.complex", (float(real), float(imaginary)):
            return {"real": real, "imag": imaginary}
        case "collections.deque", () | ((), int()):
            return call.elements or []
        case "builtins.set" | "builtins.frozenset", () | (list(),):
            members = call.args[0] if call.args else call.elements or []
            if all(isinstance(member, SCALARS) for member in members):
                return sorted(members, key=lambda member: (type(member).__name__, member))
    return None


def _is_named_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)


def _as_scalar(call: Call) -> Any:
    match call.name, call.args:
        case "builtins.bytes" | "builtins.bytearray", ():
            return b""
        case "builtins.bytearray", (content,):
            return _as_bytes(content)
        case "_codecs.encode", _:
            return _as_bytes(call)
        case "_io.BytesIO", () if isinstance(call.state, tuple) and call.state:
            return _as_bytes(call.state[0])
        case "torch.device", (str(kind),):
            return kind
        case "torch.device", (str(kind), int(index)):
            return f"{kind}:{index}"
        case "torch.torch_version.TorchVersion", (str(version),):
            return version
        case name, (int() | str() as member,) if _ENUMS.fullmatch(name) and call.state is None:
            return f"{name.rpartition('.')[2]}({member})"
        case "builtins.getattr", (Global(name), str(member)) if _ENUMS.fullmatch(name):
            return f"{name.rpartition('.')[2]}.{member}"
        case "builtins.range" | "builtins.xrange", (int(), int(), int()):
            return f"range{call.args}"
        case name, parts if _PATHS.fullmatch(name) and all(type(part) is str for part in parts):
            return "/".join(parts[:256]).replace("//", "/", 1)
    return None


def _as_bytes(value: Any) -> bytes | None:
    """Protocol 2 has no bytes, so it writes a call that encodes text."""
    match value:
        case bytes():
            return value
        case Call("builtins.bytes", ()):
            return b""
        case Call("_codecs.encode", (str(text), "latin1")):
            try:
                return text.encode("latin-1")
            except UnicodeError:
                return None
    return None


def _numpy_value(call: Call, file: object) -> Any:
    match call.name.rpartition(".")[2], call.args, call.state:
        case "_reconstruct", (Global("numpy.ndarray"), *_), (1, shape, dtype, fortran, content):
            array = _numpy_array(shape, dtype, fortran is True, content, file)
        case "_frombuffer", (content, dtype, shape, order), None:
            array = _numpy_array(shape, dtype, order == "F", content, file)
        case "_frombuffer", (content, dtype, shape, order, axes), None:
            array = _numpy_array(shape, dtype, order == "F", content, file)
            array = _transposed(array, axes, file) if order == "K" and axes is not None else array
        case "scalar", (dtype, content), None:
            array = _numpy_array((), dtype, False, content, file)
            return as_number(array) if isinstance(array, StoredTensor) else array or call
        case _:
            array = None
    return call if array is None else array


def _transposed(array: object, axes: Any, file: object) -> StoredTensor | None:
    """NumPy saves a permuted array in the order of its memory, with the axes that restore it."""
    from parity_cli.numerics.views import permute

    if not isinstance(array, StoredTensor):
        return None
    if sorted(as_shape(axes, file)) != list(range(len(array.shape))):
        raise damaged(file, "the axes of a NumPy array do not fit its shape")
    return permute(array, axes)


def _numpy_array(
    shape: Any, dtype: Any, fortran_order: bool, content: Any, file: object
) -> StoredTensor | str | bytes | None:
    data = _as_bytes(content)
    match dtype:
        case Call("numpy.dtype", (code, *_), (_, str(order), *_)) if data is not None:
            extent = Extent(MemoryLocation(str(file), data), 0, len(data))
        case _:
            return None
    declared = None
    if isinstance(code, Global) and code.name.startswith("ml_dtypes."):
        declared = code.name.removeprefix("ml_dtypes.")
        code = f"V{DTYPE_BITS.get(declared, 0) // 8}"
    if not isinstance(code, str):
        return None
    array = Array(order + code, fortran_order, as_shape(shape, file), extent)
    if array.is_text:
        return array.text()
    if code.startswith("V") and not declared:
        raise damaged(file, "a NumPy array has a structured dtype")
    return array.tensor(declared)


def as_number(tensor: StoredTensor) -> Any:
    """A Python number, so that `numpy.float64(1)` and `1.0` are the same leaf."""
    import numpy

    if not re.fullmatch(r"bool|(u?int|float)\d+", tensor.dtype):
        return tensor
    [piece] = tensor.pieces
    dtype = numpy.dtype(tensor.dtype).newbyteorder(">" if piece.big_endian else "<")
    return numpy.frombuffer(piece.source.read(piece.offset, piece.length), dtype).item()
