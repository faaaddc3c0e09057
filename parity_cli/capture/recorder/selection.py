"""Which steps, stages and names are probed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from parity_cli.model import probes
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.names import as_names
from parity_cli.terms.rules import matches

Steps = int | Iterable[int] | Callable[[int], bool]
STAGES = (
    probes.WEIGHT_BEFORE,
    probes.BUFFER,
    probes.ACTIVATION,
    probes.ACTIVATION_GRAD,
    probes.GRAD_BEFORE_CLIP,
    probes.GRAD_AFTER_CLIP,
    probes.UPDATE,
    probes.WEIGHT_AFTER,
    probes.OPTIMIZER_STATE,
    probes.BUFFER_AFTER,
)


def step_filter(steps: Steps) -> Callable[[int], bool]:
    if callable(steps):
        return steps
    if isinstance(steps, bool):
        return lambda _: steps
    if isinstance(steps, range):
        return steps.__contains__
    chosen = frozenset([steps] if isinstance(steps, int) else steps)
    if not all(hasattr(step, "__index__") for step in chosen):
        raise UsageError(f"steps are whole numbers, not {steps!r}")
    return chosen.__contains__


@dataclass(frozen=True)
class Selection:
    has_step: Callable[[int], bool]
    stages: list[str]
    names: list[str]

    @classmethod
    def of(
        cls,
        steps: Steps | None,
        stages: str | Iterable[str] | None,
        names: str | Iterable[str] | None,
    ) -> "Selection":
        wanted = as_names(STAGES if stages is None else stages)
        for stage in wanted:
            if stage not in STAGES:
                raise UsageError(f"{stage!r} is not a stage. {suggest(stage, STAGES)}")
        return cls(
            step_filter(True if steps is None else steps),
            [stage for stage in STAGES if stage in wanted],
            list(as_names(names or ())),
        )

    def stages_at(self, step: int) -> list[str]:
        return self.stages if self.has_step(step) else []

    def has_name(self, name: str) -> bool:
        return not self.names or any(matches(name, glob) for glob in self.names)

    def require_matches(self, known: list[str]) -> None:
        for glob in self.names:
            if not any(matches(name, glob) for name in known):
                raise UsageError(f"{glob!r} names no module or tensor. {suggest(glob, known)}")
