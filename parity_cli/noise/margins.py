"""How far a limit stands above the noise. The size of the noise decides, not a stored dtype."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from parity_cli.terms.noise import NoisePolicy

FLOAT32_FLOOR = 1e-5

# Relative noise, then the fields of a Margin; interpolated on logarithmic scales. Faults stand
# far above fine noise, so a wide margin is cheap there. Above coarse noise there is little room.
_MARGINS = np.log(
    [
        (1e-14, 16, 1e-12, 40),  # float64
        (1e-9, 16, FLOAT32_FLOOR, 40),
        (1e-6, 16, FLOAT32_FLOOR, 40),
        (3e-3, 3, 2**-7, 2),  # bfloat16
    ]
)
# The largest of fewer draws is lower, and says less about the next one.
_FEW_CONTROLS = {1: 1.6, 2: 1.2}


@dataclass(frozen=True)
class Margin:
    multiplier: float
    floor: float  # relative
    jumps: float  # how many times its peers' largest jump a weight may take


@lru_cache(maxsize=64)  # peers share their level
def margin_for(level: float, controls: int, policy: NoisePolicy) -> Margin:
    """`level` is the typical relative noise, or 0 where none was seen."""
    position = math.log(level or 2**-23)
    multiplier, floor, jumps = (
        math.exp(np.interp(position, _MARGINS[:, 0], column)) for column in _MARGINS.T[1:]
    )
    return Margin(
        policy.multiplier or multiplier * _FEW_CONTROLS.get(controls, 1),
        floor if policy.floor is None else policy.floor,
        jumps,
    )
