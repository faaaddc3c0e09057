"""The initializers of an ONNX model, inside it or in external files.

`onnx.load` would hold every weight in memory, so the file is walked to where each initializer
lies, and the package parses what describes it.
"""

from collections.abc import Iterator
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import DTYPE_BITS, StoredTensor, TensorSet
from parity_cli.model.wording import count
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.protobuf import Field, Malformed, fields, nested
from parity_cli.readers.tensors.arrays import from_array
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.pieces import as_shape, damaged, needs_extra, one_piece, unsupported
from parity_cli.readers.tensors.ranges import ReadAhead
from parity_cli.readers.tensors.shard_index import listed_file

# Field numbers of onnx.proto.
_GRAPH, _OPSETS = 7, 8
_NODES, _INITIALIZERS, _SPARSE = 1, 5, 15
_ATTRIBUTES = 5
_CONSTANT, _SUBGRAPHS = 5, (6, 11)
_RAW_DATA = 9
_WEIGHT_BYTES = 1024  # a smaller constant is a shape or a factor


def read(file: Location) -> TensorSet:
    with needs_extra(file, "ONNX", "onnx"):
        import onnx  # noqa: F401
        from google.protobuf.message import DecodeError

    data: Any = ReadAhead(file)
    contents, constants = Contents(file), 0
    try:
        graphs = nested(data, _GRAPH)
        if not graphs or not nested(data, _OPSETS):
            raise Malformed
        for field in (field for graph in graphs for field in _tensors_in(data, graph, contents)):
            if field is None:
                constants += 1
            else:
                _add(data, field, contents)
    except (Malformed, DecodeError) as error:
        raise damaged(file, "is not an ONNX model, or is cut or damaged") from error
    contents.notes.append("of an ONNX model, the initializers are compared, and not the graph")
    if constants:
        problem = f"holds {count(constants, 'large tensor')} in Constant nodes, which are not read"
        contents.notes.append(f"{file.name} {problem}")
    return contents.finish("onnx")


def _tensors_in(
    data: Any, graph: Field, contents: Contents, depth: int = 0
) -> Iterator[Field | None]:
    """Each initializer, those of branches and loops too, and None for each large constant."""
    limits.NESTING.enforce(depth, contents.location)
    yield from nested(data, _INITIALIZERS, graph)
    if nested(data, _SPARSE, graph):
        contents.problems.append(unsupported(contents.location, "has sparse initializers"))
    for node in nested(data, _NODES, graph):
        for attribute in nested(data, _ATTRIBUTES, node):
            for field in fields(data, attribute):
                if field.number in _SUBGRAPHS:
                    yield from _tensors_in(data, field, contents, depth + 1)
                elif field.number == _CONSTANT and field.end - field.start > _WEIGHT_BYTES:
                    yield None


def _add(data: Any, message: Field, contents: Contents) -> None:
    from onnx import TensorProto

    described, raw, start = [], None, message.start
    for field in fields(data, message):
        if field.number == _RAW_DATA:
            raw = field
        else:
            limits.DOCUMENT_BYTES.enforce(field.end - start, contents.location)
            described.append(data[start : field.end])
        start = field.end
    proto = TensorProto.FromString(b"".join(described))
    if not isinstance(proto.name, str):
        raise Malformed
    with contents.guarding(proto.name):
        contents.add(proto.name, _tensor(proto, raw, contents.location))


def _tensor(proto: Any, raw: Field | None, file: Location) -> StoredTensor:
    from onnx import helper, numpy_helper

    shape = as_shape(list(proto.dims), file)
    known = proto.data_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(proto.data_type).name if known else ""
    if dtype not in DTYPE_BITS:
        raise unsupported(file, f"{proto.name!r} is of ONNX type {dtype or proto.data_type}")
    misfit = damaged(file, f"the bytes of {proto.name!r} do not fit its shape {list(shape)}")
    if proto.data_location == proto.EXTERNAL:
        source, start, length = _external(proto, file, misfit)
    elif raw is not None:
        source, start, length = file, raw.start, raw.end - raw.start
    else:
        try:
            return from_array(numpy_helper.to_array(proto), proto.name)
        except (ValueError, TypeError) as error:
            raise misfit from error
    tensor = one_piece(source, start, dtype, shape)
    needed = tensor.pieces[0].length
    if length not in (None, needed):
        raise misfit
    if start + needed > source.size():
        raise ended_early(source, start + needed)
    return tensor


def _external(
    proto: Any, file: Location, misfit: EvidenceError
) -> tuple[Location, int, int | None]:
    stated = {entry.key: str(entry.value) for entry in proto.external_data}
    start, length = stated.get("offset", "0"), stated.get("length")
    if not all(text.isdecimal() and len(text) < 19 for text in (start, length or "0")):
        raise misfit
    source = listed_file(file.parent, stated.get("location", ""), file)
    return source, int(start), int(length) if length else None
