"""Padded arrays with a mask, in any tensor format."""

from collections.abc import Iterator
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.logprobs import Scored
from parity_cli.model.tensors import StoredTensor, TensorSet, is_integer
from parity_cli.numerics.dtypes import decode
from parity_cli.numerics.loading import load, reshape
from parity_cli.numerics.views import narrow
from parity_cli.readers.limits import SEQUENCE_TOKENS
from parity_cli.readers.logprobs.fields import ID_KEYS, MASK_KEYS, OF_WHOLE_TEXT, TOKEN_KEYS, Fields

_BLOCK_TOKENS = 1 << 18


def columns_of(content: TensorSet, fields: Fields) -> dict[str, StoredTensor]:
    """The arrays that are read, each with a row for every sequence."""
    for error in (*content.problems, *content.unreadable.values()):
        raise error
    tensors = {name: _without_gathered_axis(tensor) for name, tensor in content.tensors.items()}
    if len(tensors) == 1 and not fields.wanted:  # a bare array has no name worth reading
        tensors = {"logprobs": next(iter(tensors.values()))}
    key = fields.value_key(tensors)
    if table := "".join(key.rpartition(".")[:2]):  # as `batch.log_probs` has `batch.mask`
        beside = {name.removeprefix(table): t for name, t in tensors.items() if name != key}
        tensors = {**tensors, **beside}
    values = tensors[key]
    if len(values.shape) not in (1, 2) or is_integer(values.dtype):
        problem = f"{key} is {values.dtype} {list(values.shape)}, not one number for each token"
        advice = (
            "save sequences by positions, or compare whole logits with `parity compare-tensors`"
        )
        raise EvidenceError(fields.file, problem, advice, code="unknown_format")
    SEQUENCE_TOKENS.enforce(values.shape[-1], fields.file)
    columns = {}
    for name in (key, *MASK_KEYS, *OF_WHOLE_TEXT, *TOKEN_KEYS, *ID_KEYS):
        if (tensor := tensors.get(name)) is not None:
            axes = len(values.shape) - (name in ID_KEYS)
            if (
                len(tensor.shape) != axes
                or tensor.shape[: len(values.shape) - 1] != values.shape[:-1]
            ):
                if name == "input_ids":  # such as one prompt for several samples
                    continue
                raise fields.damaged(
                    f"its {name} has shape {list(tensor.shape)}, and {key} {list(values.shape)}"
                )
            columns[name] = (
                tensor if len(values.shape) == 2 else reshape(tensor, (1, *tensor.shape))
            )
    return columns


def _without_gathered_axis(tensor: StoredTensor) -> StoredTensor:
    return reshape(tensor, tensor.shape[:2]) if tensor.shape[2:] == (1,) else tensor


def read_array_sequences(content: TensorSet, fields: Fields) -> Iterator[Scored]:
    columns = columns_of(content, fields)
    rows, width = next(iter(columns.values())).shape
    step = max(_BLOCK_TOKENS // max(width, 1), 1)
    for start in range(0, rows if width else 0, step):
        size = min(step, rows - start)
        block: dict[str, Any] = {
            name: decode(load(narrow(tensor, 0, start, size)), tensor.dtype)
            for name, tensor in columns.items()
        }
        listed = block.keys() & {*TOKEN_KEYS, *ID_KEYS, "input_ids"}
        block |= {name: block[name].tolist() for name in listed}
        for index in range(size):
            yield fields.scored({name: part[index] for name, part in block.items()}, padded=True)
