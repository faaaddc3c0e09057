"""Every private interface of torch that op traces rely on.

Each is detected, not inferred from a version. What is optional degrades to less detail.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any, Protocol, TypeVar

import torch

from parity_cli.model.errors import UsageError
from parity_cli.model.tensors import dtype_name

Result = TypeVar("Result")

# The names of torch's functions and files that tell, on a stack, where a call comes from.
MODULE_CALL = "_call_impl"
BACKWARD_CALL = "_engine_run_backward"
GRAPH_CODE = "<eval_with_key>"
CLIPPING_FILE = "clip_grad.py"
PLANNING_FILE = "_sharding_prop.py"  # DTensor tries operators out once, and caches the result


def _optional(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


def _required(module: str, name: str) -> Any:
    if (found := _optional(module, name)) is None:
        raise UsageError(
            f"Recording operators needs {module}.{name}, which torch {torch.__version__} lacks. "
            "Install a torch release from 2.6 to 2.13, or upgrade parity."
        )
    return found


_DispatchMode = _required("torch.utils._python_dispatch", "TorchDispatchMode")
_DebugMode = _optional("torch.utils._debug_mode", "DebugMode")
_no_dispatch = _required("torch._C", "_DisableTorchDispatch")
_no_functions = _required("torch._C", "DisableTorchFunction")
_active_mode = _required("torch._C", "_get_dispatch_mode")
_FAKE_MODE = _required("torch._C", "_TorchDispatchModeKey").FAKE
_PLAIN_DISPATCH = _required("torch._C", "_disabled_torch_dispatch_impl")
_next_node_number = _optional("torch.autograd", "_get_sequence_nr")

autograd_node: Callable[[], Any] = _required("torch._C", "_current_autograd_node")
leaves: Callable[[Any], list[Any]] = _required("torch.utils._pytree", "tree_leaves")


def unobserved(function: Callable[..., Result], *arguments: Any) -> Result:
    """Hide our own tensor work from every mode and subclass."""
    with _no_dispatch(), _no_functions():
        return function(*arguments)


def is_faking() -> bool:
    return _active_mode(_FAKE_MODE) is not None


def newest_node_number() -> int | None:
    return _next_node_number() - 1 if _next_node_number else None


def node_number(node: Any) -> int | None:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class turns operators into operators on other tensors."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def has_wrappers(types: Any) -> bool:
    """For `detach`, torch also lists plain tensors among the types to dispatch on."""
    return any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def wait_for_collective(name: str, result: Any) -> None:
    """Block until the outputs of a collective are written. Waiting twice is harmless."""
    for leaf in leaves(result):
        if isinstance(leaf, torch.ScriptObject) and hasattr(leaf, "wait"):
            leaf.wait()
        elif isinstance(leaf, torch.Tensor) and name.startswith("_c10d_functional::"):
            torch.ops._c10d_functional.wait_tensor(leaf)


def describe_script_object(value: Any) -> str:
    if value._has_method("op"):
        return str(torch.distributed.ReduceOp.RedOpType(value.op()).name)
    return str(value._type().name())


class Listener(Protocol):
    def operator(
        self, operator: Any, types: Any, args: Any, kwargs: Any, observed: Callable[[], Any]
    ) -> Any:
        """Run the operator. `observed` runs one on wrappers so that its parts are reported too."""

    def redistribution(self, route: str, explicit: bool) -> AbstractContextManager[None]: ...

    def kernel(self, name: str, inputs: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
        """A kernel is about to run. The returned function is then given its outputs."""


class _TritonLaunch:
    def __init__(self, listener: Listener, name: str, arguments: dict[str, Any]) -> None:
        # Inductor names its pointers by role. Others may point at uninitialised memory.
        inputs = {key: value for key, value in arguments.items() if key.startswith("in_")}
        self._outputs = {key: value for key, value in arguments.items() if "out_ptr" in key}
        self._finish = listener.kernel(f"triton::{name}", inputs)

    def finalize(self, device: Any) -> None:
        self._finish(self._outputs)


class OperatorMode(_DebugMode or _DispatchMode):  # type: ignore[misc]
    """Reports to a listener. DTensor and Triton only talk to a DebugMode, so it poses as one."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._yield_to_wrapper = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run eagerly under the mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._yield_to_wrapper:
            self._yield_to_wrapper = False
            return NotImplemented

        def observed() -> Any:
            self._yield_to_wrapper = True
            try:
                with self:
                    return func(*args, **(kwargs or {}))
            finally:
                self._yield_to_wrapper = False

        return self._listener.operator(func, types, args, kwargs or {}, observed)

    def record_redistribute_calls(
        self, arg: Any, source: Any, target: Any, *_: Any, is_explicit: bool = False, **__: Any
    ) -> AbstractContextManager[None]:
        if not isinstance(arg, torch.Tensor):  # the decision, which the move itself follows
            return nullcontext()
        route = f"{placement_text(source)} -> {placement_text(target)}"
        return self._listener.redistribution(route, is_explicit)

    def record_output_placements(self, *_: Any, **__: Any) -> None:
        """They are read from the result."""

    def record_triton_kernel(self, kernel_name: str, kwargs: dict[str, Any]) -> Any:
        tuning = _optional("torch.utils._debug_mode._utils", "_IN_INDUCTOR_BENCHMARK")
        return None if tuning else _TritonLaunch(self._listener, kernel_name, kwargs)


def placement_text(placements: Any) -> str:
    return "".join(map(str, placements))


def keeps_compiling() -> bool:
    """Whether torch.compile still compiles while an OperatorMode is active."""
    return hasattr(_DispatchMode, "ignore_compile_internals")


@contextmanager
def watching_inductor(listener: Listener) -> Iterator[None]:
    """Report each region that Inductor compiled. Its fused kernels bypass the dispatcher."""
    graph = _optional("torch._inductor.output_code", "CompiledFxGraph")
    if graph is None:
        yield
        return
    run = graph.__call__

    def run_and_report(self: Any, inputs: Any) -> Any:
        mutated = {f"args[{i}]": inputs[i] for i in sorted(getattr(self, "mutated_input_idxs", ()))}
        finish = listener.kernel("inductor::region", {"args": list(inputs)})
        outputs = run(self, inputs)
        finish({"out": outputs, **mutated})
        return outputs

    graph.__call__ = run_and_report
    try:
        yield
    finally:
        graph.__call__ = run


def debug_mode_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> Any:
    """A context in which any DebugMode calls these around each operator."""
    try:
        return _DebugMode.dispatch_hooks(record_hook=after, pre_log_hook=before)
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"The DebugMode of torch {torch.__version__} has no hooks that run before an "
            "operator. Use parity_cli.capture.record_ops, or upgrade torch."
        ) from error


def dtype_names() -> dict[str, str]:
    """From DebugMode's abbreviations, such as f32."""
    known = _optional("torch.utils._dtype_abbrs", "dtype_abbrs") or {}
    return {short: dtype_name(dtype) for dtype, short in known.items()}
