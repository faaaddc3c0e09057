"""What an operator does with each of its arguments: its schema, and what schemas leave out."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from parity_cli.capture.ops import private
from parity_cli.model.ops import Kind


class Role(Enum):
    READ = auto()
    SHAPE = auto()  # only its shape, dtype and device are used
    UPDATE = auto()  # read, then written
    OVERWRITE = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OVERWRITE_SELF = _names(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ geometric_ "
    "log_normal_ _foreach_copy_ _foreach_zero_"
)
_COPIES = _names("copy_ _foreach_copy_ clone _to_copy")
_ALLOCATORS = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided "
    "_empty_affine_quantized _empty_per_channel_affine_quantized"
)
_UNDECLARED_VIEWS = _names("_unsafe_view record_stream wait_tensor _wrap_tensor_autograd")
_UNDECLARED_UPDATES = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm _batch_norm_impl_index "
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
_COLLECTIVE_NAMESPACES = _names("c10d _c10d_functional c10d_functional _dtensor")
# Waiting for one of these could deadlock, as its peer may post the other half later.
_POINT_TO_POINT = _names("send recv_ recv_any_source_ isend irecv batch_p2p_ops")
_RECEIVERS = _names("broadcast_ recv_ recv_any_source_ irecv")
# Outputs that are workspaces, or are padded or left unset in some modes.
_SCRATCH_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3,),
    "cudnn_batch_norm": (3,),
    "_batch_norm_with_update": (3,),
    "_batch_norm_no_update": (3,),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (6, 7, 8),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (6, 7, 8),
    "_flash_attention_forward": (2, 3, 4),
    "_efficient_attention_forward": (1, 2, 3),
}


@dataclass(frozen=True, kw_only=True)
class Usage:
    name: str
    kind: Kind
    arguments: tuple[str, ...] = ()
    roles: dict[str, Role] = field(default_factory=dict)  # READ is left out
    allocates: bool = False
    resizes: bool = False
    copies: bool = False  # so uninitialised inputs give uninitialised outputs
    in_flight: bool = False  # its outputs are written at some later time
    scratch: tuple[str, ...] = ()  # paths of outputs


@cache
def usage_of(operator: Any) -> Usage:
    schema = private.schema_of(operator)
    if schema is None:
        return Usage(name=f"higher_order::{operator.name()}", kind="kernel")
    namespace, _, name = schema.name.partition("::")
    roles: dict[str, Role] = {
        argument.name: role
        for position, argument in enumerate(schema.arguments)
        if (role := _role(namespace, name, position, argument)) is not Role.READ
    }
    kind: Kind = "collective" if namespace in _COLLECTIVE_NAMESPACES else "op"
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _UNDECLARED_VIEWS:
        kind, roles = "view", {}
    return Usage(
        name=operator.name(),
        kind=kind,
        arguments=tuple(argument.name for argument in schema.arguments),
        roles=roles,
        allocates=namespace == "aten" and name in _ALLOCATORS,
        resizes=name in ("resize_", "resize_as_"),
        copies=name in _COPIES,
        in_flight=kind == "collective" and name in _POINT_TO_POINT,
        scratch=tuple(f"out[{index}]" for index in _SCRATCH_OUTPUTS.get(name, ())),
    )


def _role(namespace: str, name: str, position: int, argument: Any) -> Role:
    first = position == 0
    if first and namespace in _COLLECTIVE_NAMESPACES:
        if "barrier" in name:
            return Role.SHAPE
        if name in _RECEIVERS or argument.name.startswith("output"):
            return Role.OVERWRITE
        if name.endswith("_"):
            return Role.UPDATE
    if argument.alias_info is not None and argument.alias_info.is_write:
        overwrites = argument.is_out or (first and name in _OVERWRITE_SELF)
        return Role.OVERWRITE if overwrites else Role.UPDATE
    if name in _UNDECLARED_UPDATES and argument.name.startswith("running_"):
        return Role.UPDATE
    if first and namespace == "aten" and (name.endswith("_like") or name.startswith("new_")):
        return Role.SHAPE
    return Role.READ
