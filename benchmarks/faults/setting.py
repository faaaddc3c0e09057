"""What all the runs of one comparison share."""

from dataclasses import dataclass

CONTROLS = 3
PRECISIONS = ("fp32", "bf16")


@dataclass(frozen=True)
class Setting:
    architecture: str
    precision: str  # fp32, or bf16 under autocast
    seed: int
    steps: int = 12

    def __str__(self):
        return f"{self.architecture}-{self.precision}-seed{self.seed}-{self.steps}steps"
