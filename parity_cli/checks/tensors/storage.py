"""The preset `storage`: the candidate is the baseline, rounded to the type that it is stored in."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import ComparedPair, Pair
from parity_cli.model.tensors import is_integer
from parity_cli.model.wording import some
from parity_cli.numerics.computed import Computed, Rescaled
from parity_cli.numerics.grids import Grid, cast_grid
from parity_cli.numerics.request import Measured
from parity_cli.numerics.rounding import Rounding, Stray
from parity_cli.numerics.storage import Quantised, sources_in, stored_type
from parity_cli.readers.tensors.adapters import MERGED
from parity_cli.terms.tensors import STORAGE_LIMIT, TensorLimit, each_element
from parity_cli.terms.tolerance import Tolerance

_MANY_ROWS = 0.3  # of a file's rows: so many do not stray by local damage
_SUMMED = 4.0  # a sum of products in float32 or wider is rounded at each term
WEIGHTED = (
    "the quantiser did more than round (an importance matrix, GPTQ, a search for scales), so "
    "the limit is wider: a value or a scale that is a little off, or a source with slightly "
    "different weights, may not be seen, nor any one wrong value under GPTQ or IQ1 to IQ3"
)
_FAULTS = {
    "error": "is further from the baseline than {} rounds",
    "scale": "is scaled by more than {} rounds",
    "offset": "is shifted by more than {} rounds",
    "order": "has changed places with a neighbour, which rounding to {} does not do",
}


def storage_limit(pair: Pair) -> TensorLimit:
    """An adapter is not stored merged, so against one the other side is the rounded one."""
    merged = [any(sources_in(side, Computed)) for side in (pair.baseline, pair.candidate)]
    adapters = [MERGED in side.metadata for side in (pair.sets.baseline, pair.sets.candidate)]
    of_baseline = [False, True] in (merged, adapters)
    stored, true = (pair.candidate, pair.baseline)[:: -1 if of_baseline else 1]
    if is_integer(stored.dtype):
        return STORAGE_LIMIT
    grids = [source.grid for source in sources_in(stored, Quantised)]
    if None in grids:
        return _without_grid(stored_type(stored))
    if grids:
        grid = max(grids, key=lambda grid: grid.half * grid.peak + grid.relative)
        if true.dtype == "float32":  # converters may round it to bfloat16 first
            grid = replace(grid, relative=max(grid.relative, cast_grid("bfloat16").relative))
        if rescaled := list(sources_in(pair.baseline, Rescaled)):
            # AWQ also clips a block to as little as half of its reach.
            grid = replace(grid, weighted=True, by_column=True, clip=3 * grid.clip)
        precision = cast_grid("bfloat16").relative * any(merged)
        return _by_block(grid, of_baseline, precision, any(each.fitted for each in rescaled))
    if any(merged):
        grid = cast_grid(stored.dtype)
        precision = max(grid.relative, _SUMMED * cast_grid("float32").relative)
        return _by_block(grid, of_baseline, min(precision, cast_grid("bfloat16").relative))
    return STORAGE_LIMIT if stored.dtype == true.dtype else _by_element(stored.dtype)


@cache
def _without_grid(kind: str) -> TensorLimit:
    return each_element(Tolerance(source=f"the storage preset has no limit for {kind}"))


@cache
def _by_element(dtype: str) -> TensorLimit:
    grid = cast_grid(dtype)
    return TensorLimit(
        source=STORAGE_LIMIT.source,
        elements=Tolerance(atol=grid.floor, rtol=grid.relative, source=STORAGE_LIMIT.source),
        stored_as=dtype,
    )


@cache
def _by_block(
    grid: Grid, of_baseline: bool, merge_precision: float, fitted: bool = False
) -> TensorLimit:
    how = ", block by block" if grid.half else ", after its arithmetic"
    rounding = Rounding(grid, of_baseline, merge_precision, fitted)
    return TensorLimit(source=STORAGE_LIMIT.source, rounding=rounding, stored_as=grid.name + how)


def weighted_files(measured: Iterable[tuple[Pair, TensorLimit, object]]) -> set[int]:
    """The ids of the SetPairs whose quantiser weighed values: it says so, or it shows everywhere.

    A quantiser is a property of the file, so one damaged tensor cannot widen its own limit.
    Slightly different weights show everywhere too, so only some types are believed without a word.
    """
    shares, found = defaultdict(list), set()
    for pair, limit, result in measured:
        if limit.rounding and isinstance(result, Measured) and result.rounded:
            if limit.rounding.grid.weighted:
                found.add(id(pair.sets))
            elif limit.rounding.grid.half:
                straying = result.rounded.straying_rows * limit.rounding.grid.may_not_say
                shares[id(pair.sets)].append(straying / result.rounded.rows)
    return found | {
        key
        for key, of_file in shares.items()
        if 2 * sum(share > _MANY_ROWS for share in of_file) > len(of_file)
    }


def described(stray: Stray, grid: Grid) -> tuple[str, dict[str, str]]:
    at = list(stray.index)
    subject = {"value": f"the value at {at}", "tensor": "the tensor as a whole"}.get(
        stray.part, f"the {stray.part} that starts at {at}"
    )
    times = f"{stray.ratio:.3g} times" if stray.ratio < 1e4 else "far beyond"
    message = f"{subject} {_FAULTS[stray.fault].format(grid.name)} ({times} the limit)"
    values = f"{at}  baseline {stray.baseline:.6g}  candidate {stray.candidate:.6g}"
    return message, {"worst": values} if stray.part == "value" else {}


def ranking(compared: Sequence[ComparedPair]) -> list[dict[str, object]]:
    """The tensors that differ, by their relative L2 error, the largest first."""
    rows = [item.row for item in compared if item.row.differing]
    rows.sort(key=lambda row: -error if (error := row.rel_l2 or 0.0) == error else -math.inf)
    return [
        {"name": row.name, "stored_as": row.candidate_dtype or row.dtype, "rel_l2": row.rel_l2}
        for row in rows
    ]


def ranking_note(ranked: Sequence[dict[str, object]]) -> str:
    shown = [f"{row['name']} {row['rel_l2']:.2g} ({row['stored_as']})" for row in ranked]
    return f"the largest errors (relative L2): {some(shown, 3)}"
