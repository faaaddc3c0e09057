"""The two sides of a comparison."""

from typing import Literal

Role = Literal["baseline", "candidate"]
SIDES = ("baseline", "candidate")
