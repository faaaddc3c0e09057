"""The model under test, and running it so that every run starts from the same state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity_cli.capture.determinism import capture_rng_state, restore_rng_state
from parity_cli.capture.export import private
from parity_cli.model.errors import UsageError
from parity_cli.model.names import GRAD
from parity_cli.model.wording import without_addresses

_PLAIN = (torch.Tensor, bool, int, float, complex, str, bytes)
_MOST_NESTING = 4


@dataclass(frozen=True)
class Case:
    """One set of inputs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str = ""  # empty for the examples as given
    gradients: bool = False

    def with_leaves(self, change: Callable[[int, torch.Tensor], torch.Tensor]) -> "Case":
        """`change` takes each tensor, and its position among the inputs' leaves."""
        leaves, tree = private.flatten((self.args, self.kwargs))
        changed = [change(at, x) if torch.is_tensor(x) else x for at, x in enumerate(leaves)]
        args, kwargs = private.unflatten(changed, tree)
        return replace(self, args=args, kwargs=kwargs)

    def copy(self) -> "Case":
        """A tensor that is given twice stays one tensor."""
        copies: dict[int, torch.Tensor] = {}
        return self.with_leaves(lambda _, x: copies.setdefault(id(x), x.detach().clone()))

    def tensors(self) -> dict[str, torch.Tensor]:
        named = (*private.named_leaves(self.args), *private.named_leaves(self.kwargs))
        return {f"input{path}": leaf for path, leaf in named if torch.is_tensor(leaf)}


def example_case(args: Any, kwargs: Mapping[str, Any] | None) -> Case:
    """A lone tensor is the only argument, and a lone dict holds keyword arguments."""
    if isinstance(args, Mapping) and kwargs is None:
        return Case((), dict(args))
    return Case(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"The model must be a torch module or a function, not {model!r}.")
    wrapper: torch.nn.Module = type(
        "Function", (torch.nn.Module,), {"forward": staticmethod(model)}
    )()
    return wrapper


class Subject:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        # Registries of parameters and buffers are dicts, which a forward pass may change.
        self._attributes = [(module, dict(vars(module))) for module in model.modules()]
        held = [value for _, attributes in self._attributes for value in attributes.values()]
        self._containers = [(x, x.copy()) for x in held if isinstance(x, dict | list)]
        tensors = (*model.parameters(), *model.buffers(), *filter(torch.is_tensor, held))
        self._values = {id(tensor): (tensor, tensor.detach().clone()) for tensor in tensors}
        self._buffers = {name: self._values[id(x)][1] for name, x in model.named_buffers()}

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Undo what the block does to the model and to the random generators."""
        generators = capture_rng_state()
        try:
            yield
        finally:
            restore_rng_state(generators)
            for module, attributes in self._attributes:
                vars(module).clear()
                vars(module).update(attributes)
            for container, content in self._containers:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)
            for tensor, value in self._values.values():
                if _changed(tensor, value):
                    tensor.data = value.clone()

    def run(self, function: Callable[..., Any], case: Case) -> tuple[dict[str, Any], set[str]]:
        """Outputs, inputs, buffers and gradients by name, and the names that only stayed put."""
        given = case.copy()
        sources: dict[str, torch.Tensor] = {}
        if case.gradients:
            sources = {k: x.requires_grad_() for k, x in given.tensors().items() if _inexact(x)}
            # Clones, since autograd forbids changing its leaves in place.
            given = given.with_leaves(lambda _, x: x.clone() if x.requires_grad else x)
            sources |= {k: x for k, x in self.model.named_parameters() if x.requires_grad}
        with torch.set_grad_enabled(case.gradients):
            outputs = dict(_leaves("output", function(*given.args, **given.kwargs)))
            state = given.tensors() | {f"buffer/{k}": x for k, x in self.model.named_buffers()}
            before = case.tensors() | {f"buffer/{k}": x for k, x in self._buffers.items()}
            results = {name: _kept(value) for name, value in (outputs | state).items()}
            results |= _gradients(outputs, sources)
        return results, {name for name in state if not _changed(results[name], before.get(name))}


def _changed(tensor: torch.Tensor, before: torch.Tensor | None) -> bool:
    if before is None or (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
        return True
    if tensor.layout is not torch.strided:
        tensor, before = tensor.to_dense(), before.to_dense()
    return not (tensor.is_meta or ((tensor == before) | (tensor.isnan() & before.isnan())).all())


def _inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _kept(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Looks into objects that torch does not know as containers, too."""
    for path, leaf in private.named_leaves(value):
        if isinstance(leaf, _PLAIN) or hasattr(leaf, "__array__"):
            yield name + path, leaf
        elif getattr(leaf, "__dict__", None) and depth < _MOST_NESTING:
            for key, item in vars(leaf).items():
                yield from _leaves(f"{name}{path}.{key}", item, depth + 1)
        elif leaf is not None:
            yield name + path, without_addresses(repr(leaf))


def _gradients(outputs: dict[str, Any], sources: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Of a fixed random weighting of the outputs. A plain sum hides a softmax or a permutation."""
    generator = torch.Generator().manual_seed(0)
    roots, weights = [], []
    for _, output in sorted(outputs.items()):
        if torch.is_tensor(output) and _inexact(output):
            weight = torch.randn(output.shape, generator=generator, device="cpu").to(output)
            if output.requires_grad:
                roots.append(output)
                weights.append(weight)
    if not roots or not sources:
        return {}
    found = torch.autograd.grad(roots, list(sources.values()), weights, materialize_grads=True)
    return {GRAD + name: gradient for name, gradient in zip(sources, found, strict=True)}
