"""The `[curves]` table of a policy."""

from typing import Annotated

from msgspec import Meta

from parity_cli.terms.section import Bound, Section

StepCount = Annotated[int, Meta(ge=0, le=2**62)]
PointCount = Annotated[int, Meta(ge=1, le=2**62)]


class CurvePolicy(Section, frozen=True):
    """Rules for long, noisy runs. None forgives a non-finite value or a learning rate."""

    metrics: tuple[str, ...] = ()  # as --metric
    warmup_steps: StepCount | None = None  # steps up to this one are not judged
    window: PointCount = 1  # judge the means of this many points, not each point
    bias_max_abs: Bound | None = None  # on the mean of candidate - baseline
    bias_max_rel: Bound | None = None
    final_window: PointCount | None = None  # default: the last tenth of the points
    final_max_abs: Bound | None = None  # on the gap between the means of the final window
    final_max_rel: Bound | None = None

    def __post_init__(self) -> None:
        if self.final_window and self.final_max_abs is None and self.final_max_rel is None:
            raise ValueError("final_window needs final_max_abs or final_max_rel")
