"""The keyword arguments that the comparing functions share: one for each flag."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from parity_cli.model.checks import CHECK_NAMES
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.steps import LARGEST_STEP, StepRange
from parity_cli.model.urls import parse_url
from parity_cli.readers.stores.locate import Argument
from parity_cli.terms.acceptance import Topology
from parity_cli.terms.policy import Policy
from parity_cli.terms.tensors import Preset
from parity_cli.terms.tolerance import require_bound

_REPEATABLE = ("control", "only", "skip", "metric", "run", "rename", "ignore")
_RANGE = lazy_regex(r"\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})?\s*")


@dataclass(frozen=True, kw_only=True)
class Options:
    policy: Argument | Mapping[str, Any] | Policy | None = None
    rtol: float | None = None
    atol: float | None = None
    topology: Topology | None = None
    resume: bool = False
    ignore: Sequence[str] = ()
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    control: Sequence[Argument] = ()
    noise: Argument | None = None
    envelope: bool = False
    require_inputs: bool = False
    assume_same_inputs: bool = False
    trust_inputs: bool = False
    metric: Sequence[str] = ()  # BASE[=CAND]
    run: Sequence[str] = ()  # BASE[=CAND]
    steps: str | None = None  # A:B
    step_offset: int = 0
    pattern: str | None = None
    values: bool = False
    weights_only: bool = False
    preset: Preset | None = None
    base: Argument | None = None
    allow_cast: bool = False
    equal_nan: bool = False
    rename: Sequence[str] = ()  # REGEX=REPLACEMENT
    map: str | os.PathLike[str] | None = None  # auto, content, a known layout or a file
    gates: str | os.PathLike[str] | None = None
    threads: int | None = None
    scheduler: str | None = None
    allow_structure: bool = False
    max_kl: float | None = None
    progress: Callable[[int, int], None] | None = None  # (bytes done, bytes in all)

    def __post_init__(self) -> None:
        for name in _REPEATABLE:
            given = getattr(self, name) or ()
            items = (given,) if isinstance(given, str | os.PathLike) else tuple(given)
            object.__setattr__(self, name, items)
        for name in ("only", "skip"):
            checks = tuple(part.strip() for item in getattr(self, name) for part in item.split(","))
            for check in checks:
                _require_choice(f"--{name}", check, CHECK_NAMES)
            object.__setattr__(self, name, checks)
        require_bound("--rtol", self.rtol)
        require_bound("--atol", self.atol)
        require_bound("--max-kl", self.max_kl)
        _require_choice("--topology", self.topology, get_args(Topology))
        _require_choice("--preset", self.preset, get_args(Preset))
        if self.threads is not None and self.threads < 1:
            raise UsageError("--threads must be at least 1.")
        if abs(self.step_offset) > LARGEST_STEP:
            raise UsageError("--step-offset is larger than any step.")
        if self.require_inputs and self.assume_same_inputs:
            raise UsageError("--require-inputs and --assume-same-inputs exclude each other.")

    @property
    def step_range(self) -> StepRange:
        if self.steps is None:
            return StepRange()
        ends = _RANGE.fullmatch(self.steps)
        if ends is None:
            raise UsageError(f"--steps takes A:B, such as 100:500 or :500, not {self.steps!r}.")
        first, last = (None if end is None else int(end) for end in ends.groups())
        if first is not None and last is not None and first > last:
            raise UsageError(f"--steps {self.steps} is empty. Put the lower step first.")
        return StepRange(first, last)

    @property
    def given(self) -> list[str]:
        """The options that are not at their defaults."""
        return [
            option.name for option in fields(self) if getattr(self, option.name) != option.default
        ]

    def command_line(self, command: str, *arguments: object) -> str:
        """The shell command that has the same effect."""
        words = ["parity", command, *map(str, arguments)]
        for name in self.given:
            value, flag = getattr(self, name), flag_of(name)
            if callable(value) or isinstance(value, Mapping | Policy):
                continue
            for item in value if isinstance(value, tuple) else (value,):
                words += [flag] if item is True else [flag, str(item)]
        return shlex.join(str(parse_url(word) or word) for word in words)  # no credentials


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def _require_choice(flag: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{flag} does not know {value!r}. {suggest(value, choices)}")
