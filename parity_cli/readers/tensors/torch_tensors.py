"""The calls by which torch rebuilds a tensor, read as a description of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity_cli.model.tensors import DTYPE_BITS, StoredTensor, dtype_name
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.objects import interpret
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, one_piece, unsupported
from parity_cli.readers.tensors.unpickle import PERSISTENT_ID, Call, Global

PACKED_FLOAT4 = "float4_e2m1fn_x2"
_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)


def storage_dtype(storage_class: Global) -> str | None:
    return _STORAGE_DTYPES.get(storage_class.name.rpartition(".")[2].removesuffix("Storage"))


def unpacked(sizes: Shape) -> Shape:
    """Sizes in pairs of float4 values, as torch counts them, in single values."""
    return (*sizes[:-1], 2 * sizes[-1]) if sizes else (2,)


@dataclass
class TorchTensors:
    """Interprets the tensors of one saved object."""

    file: object
    storage: Callable[[str], Extent]  # by its key
    big_endian: bool = False
    notes: list[str] = field(default_factory=list)

    def interpret(self, call: Call) -> Any:
        """A StoredTensor, something simpler to interpret next, or `call` if it is no tensor."""
        module, _, function = call.name.rpartition(".")
        if module not in ("torch._utils", "torch._tensor"):
            return call
        match function, call.args:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *rest):
                return self._dense(storage, offset, shape, strides, None, rest[2:])
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global(kind), *rest):
                dtype = dtype_name(kind)
                return self._dense(storage, offset, shape, strides, dtype, rest)
            case name, (inner, *_) if name in _WRAPPERS:
                return inner
            case "_rebuild_from_type_v2", (Global(rebuild), Global(kind), tuple(args), state):
                return self._subclass(rebuild, kind, args, state)
            case "_rebuild_sparse_tensor", (Call(args=(str(layout),)), tuple(parts)):
                return _sparse(layout, parts) or call
            case "_rebuild_meta_tensor_no_storage", _:
                raise unsupported(self.file, "a tensor on the meta device was saved without data")
            case "_rebuild_qtensor", _:
                raise unsupported(self.file, "a quantized tensor cannot be read")
        return call

    def _subclass(self, rebuild: str, kind: str, args: tuple[Any, ...], state: Any) -> Any:
        if kind.startswith("torch.distributed.") and kind.endswith(".DTensor"):
            match state:
                case (None, {"_local_tensor": local}) | {"_local_tensor": local} if len(args) > 2:
                    return self._local_part(local, interpret(args[2], self.file))
        if rebuild.endswith("_wrapper_subclass") or (state and kind not in _PLAIN_CLASSES):
            return Call(kind, ())  # its attributes may be part of its value
        return Call(rebuild, args)

    def _local_part(self, local: Any, whole_shape: Any) -> Any:
        shape = as_shape(whole_shape, self.file)
        match local:
            case Call(args=(_, _, tuple(local_shape), *_)) if local_shape == shape:
                return local
        self.notes.append(f"{self.file}: holds one rank's shards of DTensors, not whole tensors")
        return {"": local, "global_shape": str(list(shape))}

    def _dense(
        self, storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, extras: list[Any]
    ) -> StoredTensor:
        file = self.file
        match storage:
            case Call(name, (("storage", Global() as kind, str(key), _, int(), *view),)) if (
                name == PERSISTENT_ID and not any(view)
            ):
                dtype = dtype or storage_dtype(kind) or kind.name
            case _:
                raise damaged(file, "a tensor has no storage")
        if dtype not in DTYPE_BITS and dtype != PACKED_FLOAT4:
            raise unsupported(file, f"a tensor has the unknown dtype {dtype!r}")
        shape, strides = (as_shape(interpret(sizes, file), file) for sizes in (shape, strides))
        if len(shape) != len(strides):
            raise damaged(file, "a tensor's strides do not fit its shape")
        start = as_shape((offset,), file)[0] * DTYPE_BITS.get(dtype, 8) // 8
        if dtype == PACKED_FLOAT4:
            dtype, shape, strides = "float4_e2m1fn", unpacked(shape), self._unpacked(shape, strides)
        flags = extras[0] if extras and isinstance(extras[0], dict) else {}
        extent = self.storage(key)
        tensor = one_piece(
            extent.source,
            extent.offset + min(start, extent.length),
            dtype,
            shape,
            strides,
            big_endian=self.big_endian,
            conjugate=bool(flags.get("conj")),
            negate=bool(flags.get("neg")),
        )
        if tensor.elements and start + tensor.pieces[0].length > extent.length:
            raise damaged(file, "a tensor reaches past the end of its storage")
        return tensor

    def _unpacked(self, shape: Shape, strides: Shape) -> Shape:
        if shape and shape[-1] > 1 and strides[-1] != 1:
            raise unsupported(self.file, "a float4 tensor is strided along its packed axis")
        return (*(2 * stride for stride in strides[:-1]), 1)


def _sparse(layout: str, parts: tuple[Any, ...]) -> dict[str, Any] | None:
    """A sparse tensor is compared as the parts that it is stored in."""
    if layout == "torch.sparse_coo":
        names: tuple[str, ...] = ("indices", "values", "size")
    else:
        names = ("compressed_indices", "plain_indices", "values", "size")
    if len(parts) < len(names):
        return None
    return {"layout": layout, **dict(zip(names, parts, strict=False))}
