"""How finely each storage type holds a value, and how far its quantisers are seen to stray."""

import math
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct


class Grid(Struct, frozen=True, kw_only=True):
    """Rounding b to the nearest value moves it by up to `half` × reach + `relative` × abs(b) +
    `floor`, where reach is the largest magnitude in its block. That sum is one half step."""

    name: str
    half: float = 0.0
    relative: float = 0.0
    floor: float = 0.0
    block: int = 256  # neighbours in a row that share a scale
    # In half steps. It is over 1 where even the plainest quantiser searches for its scales.
    peak: float = 1.0
    lopsided: bool = False  # one end of the grid is a step short
    # What a quantiser may do that weighs some values above others:
    spread: float = 1.0  # multiply the typical error
    clip: float = 0.0  # cut this many half steps off a block's largest values
    refit: bool = False  # fit a block's scale to one value
    lattice: bool = False  # round several values at once
    weighted: bool = False  # the file says that its quantiser did weigh values
    may_not_say: bool = False  # some of its quantisers weigh values, and leave no word of that
    by_column: bool = False  # it scaled each column, so each is judged too


def float_limits(dtype: str) -> Any:
    if dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        return np.finfo(dtype)
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo  # annotated in some releases only
    return finfo(getattr(ml_dtypes, dtype))


@cache
def cast_grid(dtype: str) -> Grid:
    limits = float_limits(dtype)
    return Grid(
        name=dtype, relative=float(limits.eps) / 2, floor=float(limits.smallest_subnormal) / 2
    )


def largest_code(codes: str) -> float:
    """Of a type such as "int4" or "float8_e4m3fn"."""
    if codes.startswith("int"):
        return float(max(2 ** (int(codes[3:]) - 1) - 1, 1))
    return float(float_limits(codes).max)


def scaled_grid(codes: str, scales: str, block: int, weighted: bool) -> Grid:
    """Codes that are multiplied by a scale. Quantisers divide in the scale's dtype, or in a
    half precision, and some round the scale only afterwards."""
    largest = largest_code(codes)
    computed = 2.0**-7 if scales == "bfloat16" else 2.0**-10
    floor = largest * cast_grid("float16").floor if scales == "float16" else 0.0
    if codes.startswith("int"):
        half = 0.5 / largest
        return Grid(
            name=codes,
            half=half,
            relative=computed,
            floor=floor + 2.0**-24,  # scales are clamped to the epsilon of float32
            block=block,
            spread=3.0,
            clip=min(0.4 / half, 12.0),
            weighted=weighted,
            may_not_say=True,
        )
    cast = cast_grid(codes)
    return Grid(
        name=f"scaled {codes}",
        half=cast.floor / largest,
        relative=cast.relative + computed,
        floor=floor + 1e-12,
        block=block,
        spread=1.5,
        clip=4.0,
        weighted=weighted,
    )


# Types that round to the nearest of evenly spaced values: the steps within a block's reach.
_EVEN = {"Q8_0": 127, "Q5_0": 16, "Q5_1": 15.5, "Q4_0": 8, "Q4_1": 7.5, "TQ1_0": 1, "TQ2_0": 1}
# The others: the RMS error and the largest error, as shares of the reach, that llama.cpp leaves
# in pretrained models, with a margin; and the reach in units of the block's float16 scale.
_SEARCHED = {
    "Q6_K": (0.0065, 0.022, 4096),
    "Q5_K": (0.013, 0.075, 2048),
    "Q4_K": (0.026, 0.13, 1024),
    "Q3_K": (0.054, 0.30, 128),
    "Q2_K": (0.105, 0.60, 64),
    "IQ4_NL": (0.034, 0.16, 128),
    "IQ4_XS": (0.028, 0.16, 4096),
    "IQ3_S": (0.057, 0.65, 512),
    "IQ3_XXS": (0.07, 0.85, 512),
    "IQ2_S": (0.09, 0.9, 256),
    "IQ2_XS": (0.10, 1.8, 256),
    "IQ2_XXS": (0.125, 2.2, 256),
    "IQ1_M": (0.16, 2.6, 32),
    "IQ1_S": (0.20, 3.2, 32),
    "MXFP4": (0.06, 0.34, 1),
    "NVFP4": (0.045, 0.3, 1 << 16),
}


def gguf_grid(kind: str, block: int, weighted: bool) -> Grid | None:
    """None for a type whose errors are not known."""
    if kind in _EVEN:
        half, peak, span = 0.5 / _EVEN[kind], 1.0, 2 * _EVEN[kind]
    elif kind in _SEARCHED:
        rms, largest, span = _SEARCHED[kind]
        half = rms * math.sqrt(3)
        peak = largest / half
    else:
        return None
    takes_weights = kind not in ("Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")
    return Grid(
        name=kind,
        half=half,
        relative=2.0**-10,  # the scale is rounded to float16, and often the weights before it
        floor=(span + 1) * 2.0**-25,
        block=block,
        peak=peak,
        lopsided=kind in ("Q4_0", "Q5_0"),
        spread=1.8 if takes_weights else 1.3,
        clip=(1.5 if block > 32 else 0.6) / half if takes_weights else 0.0,
        refit=takes_weights and block == 32,
        lattice=kind.startswith(("IQ1", "IQ2", "IQ3")),
        weighted=weighted and takes_weights,
        may_not_say=takes_weights and kind in _SEARCHED,
    )
