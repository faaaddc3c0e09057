"""Choosing the model and the optimizers to record, or saying why that takes a flag."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from parity_cli.capture.attach import discovery
from parity_cli.capture.attach.discovery import class_name, held_by, owned_by
from parity_cli.capture.attach.session import Session
from parity_cli.capture.modules import Model
from parity_cli.model.errors import suggest
from parity_cli.model.wording import count, some


@dataclass(frozen=True)
class Subject:
    parts: dict[str, nn.Module]
    optimizers: list[Optimizer]
    take_turns: bool  # its parts are models with optimizers of their own

    @property
    def roots(self) -> list[nn.Module]:
        return list(self.parts.values())

    @property
    def model(self) -> Model:
        return self.parts if len(self.parts) > 1 else self.roots[0]

    @property
    def trained(self) -> set[int]:
        return held_by(*self.optimizers)

    def holds(self, module: nn.Module) -> bool:
        return any(owned_by(root) & owned_by(module) for root in self.roots)


class _OwnUpdates(Optimizer):
    """Stands in where the loop changes the weights itself, at a rate that is not known."""

    def step(self, closure: Any = None) -> Any:
        return None


def choose(session: Session, optimizers: list[Optimizer], called: nn.Module | None) -> Subject:
    optimizers = _without_repeats(optimizers)
    if session.plan.models:
        parts = {name: _named(session, name, called) for name in session.plan.models}
    elif session.plan.accumulation and called is not None:
        parts = discovery.names_of(_holders_of(called))
    else:
        parts = discovery.names_of(discovery.owners_of(held_by(*optimizers), called))
    if not parts:
        problem = "has an optimizer whose parameters belong to no module"
        session.refuse(problem, "name the model with --model")
    owned = [owned_by(root) for root in parts.values()]
    if session.plan.accumulation:
        weights = {id(p): p for root in parts.values() for p in root.parameters()}
        own: list[Optimizer] = [_OwnUpdates(list(weights.values()), {"lr": 0.0})]
    elif session.plan.models:
        own = [o for o in optimizers if any(held_by(o) & ids for ids in owned)] or optimizers
    else:
        own = optimizers
    shared = any(all(held_by(optimizer) & ids for ids in owned) for optimizer in own)
    described = [f"{name} ({class_name(root)})" for name, root in parts.items()]
    if not shared and not session.plan.models:
        flags = " ".join(f"--model {name}" for name in parts)
        session.refuse(
            f"trains {count(len(parts), 'model')} with optimizers of their own: {some(described)}",
            f"choose one with --model {next(iter(parts))}, or record them all with {flags}",
        )
    kinds = [type(optimizer).__name__ for optimizer in own if type(optimizer) is not _OwnUpdates]
    session.found(model=some(described), optimizer=some(kinds) or "none")
    if left_out := [type(o).__name__ for o in optimizers if o not in own]:
        session.found(left_out=f"the parameters of {some(left_out)}")
    return Subject(parts, own, take_turns=not shared and len(parts) > 1)


def _without_repeats(optimizers: list[Optimizer]) -> list[Optimizer]:
    """One may wrap or replace another. The one with more parameters, or else the later, stays."""
    kept: list[Optimizer] = []
    for optimizer in sorted(optimizers, key=lambda each: len(held_by(each)))[::-1]:
        if not held_by(optimizer) <= held_by(*kept):
            kept.append(optimizer)
    return [optimizer for optimizer in optimizers if optimizer in kept]


def _holders_of(called: nn.Module) -> list[nn.Module]:
    """With no optimizer to tell, every module of the script that takes gradients is trained."""
    held = discovery.outermost([*dict.fromkeys([called, *discovery.named_modules().values()])])
    trainable = {id(p) for module in held for p in module.parameters() if p.requires_grad}
    return discovery.owners_of(trainable, called)


def _named(session: Session, name: str, called: nn.Module | None) -> nn.Module:
    matches = discovery.modules_called(name)
    if len(matches) > 1 and called in matches:
        matches = [module for module in matches if module is called]
    if len(matches) != 1:
        problem = f"has {count(len(matches), 'module')} by the name {name!r}"
        choices = suggest(name, discovery.named_modules())
        session.refuse(problem, f"give --model a variable's name. {choices.removesuffix('.')}")
    wraps_it = called is not None and matches[0] in discovery.unwrapped(called)
    return called if called is not None and wraps_it else matches[0]
