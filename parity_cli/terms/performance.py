"""The `[performance]` table of a policy."""

from parity_cli.terms.curves import StepCount
from parity_cli.terms.section import Bound, Section


class PerformancePolicy(Section, frozen=True):
    """Budgets bound candidate / baseline. Without one, performance is only a note."""

    warmup_steps: StepCount = 1  # the first rows, left out of times and throughput
    max_step_time_ratio: Bound | None = None  # of the medians
    max_step_time_p90_ratio: Bound | None = None
    min_throughput_ratio: Bound | None = None  # of the medians
    max_memory_ratio: Bound | None = None  # of the peaks

    @property
    def has_budget(self) -> bool:
        return self != PerformancePolicy(warmup_steps=self.warmup_steps)
