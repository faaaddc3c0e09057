"""What a check is: all that the runner, the commands and their help need to know of it."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from msgspec import Struct

if TYPE_CHECKING:
    from parity_cli.checks.job import Job, Outcome, Side
    from parity_cli.terms.options import Options
    from parity_cli.terms.terms import Terms

# Groups of options, for `CheckSpec.flags`.
BOUNDS = ("rtol", "atol", "control", "noise")
NAMES = ("ignore", "rename")
STEPS = ("steps", "step_offset", "resume")
WHOLE_TENSORS = (
    *BOUNDS,
    *NAMES,
    "map",
    *STEPS,
    "weights_only",
    "base",
    *("topology", "preset", "allow_cast", "equal_nan", "gates", "values", "threads", "scheduler"),
)
OF_EVERY_CHECK = ("policy", "progress")

Fact = Literal["topology", "restored_step", "inputs"]


class Evidence(Protocol):
    """The `load.py` of a check's folder, which finds and reads. It is imported on first use.

    It may also have `why_absent(job)`, for a better reason than that there is no evidence.
    """

    def presence(self, job: Job) -> tuple[bool, bool]:
        """Whether the baseline and the candidate hold such evidence, readable or not."""

    def run(self, job: Job) -> Outcome:
        """Read, measure and judge. An EvidenceError makes the check BLOCKED."""

    def describe(self, side: Side, options: Options) -> dict[str, Any]:
        """This kind's keys of `parity inspect`; empty where the side has none."""

    def tell(self, job: Job) -> Terms:
        """The terms with the fact that the spec `tells`. Other checks need no such function."""


class CheckSpec(Struct, frozen=True, kw_only=True):
    name: str
    summary: str  # the command's help
    example: str  # its arguments
    flags: tuple[str, ...]  # the options that it honours
    of_cases: bool = False  # every case directory has its evidence
    # Why else its evidence must exist, if it must.
    required: Callable[[Job], str | None] = lambda job: None
    on_inputs: bool = False  # it is about what the runs were given, so it comes first
    follows_inputs: bool = False  # other data would explain its differences
    tells: Fact | None = None  # what other checks learn from its evidence
    claims_files: bool = False  # it runs before the checks that would take its files for theirs
    needs: tuple[str, ...] = ()  # checks that run before it, for `Job.earlier`
    spelling: str | None = None  # a regex for the rules that are plainly meant for it

    @property
    def command(self) -> str:
        return f"compare-{self.name}"

    @property
    def evidence(self) -> Evidence:
        return cast(Evidence, import_module(f"parity_cli.checks.{self.name}.load"))

    def honours(self, option: str) -> bool:
        return option in self.flags or option in OF_EVERY_CHECK
