"""Building stored tensors from arrays, and comparing them."""

import itertools

import ml_dtypes
import numpy as np

from parity_cli.checks.tensors.engine import compare_sets, in_memory
from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.tensors import Piece, StoredTensor
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import from_array
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def measure(baseline, candidate, threads=1, **closeness):
    sides = [x if isinstance(x, StoredTensor) else from_array(x) for x in (baseline, candidate)]
    return measure_pairs([Request(*sides, Closeness(**closeness))], Workers(threads=threads))[
        0
    ].whole


def check(baseline, candidate, *, limit_of=None, **options):
    """The result of comparing two dicts of arrays, or two arrays under the name `w`."""
    sides = [x if isinstance(x, dict) else {"w": np.asarray(x)} for x in (baseline, candidate)]
    chosen = Options(**{"policy": {}, **options})
    sets = SetPair(in_memory(sides[0], "baseline"), in_memory(sides[1], "candidate"))
    return compare_sets([sets], load_terms(chosen), chosen, limit_of=limit_of).result


def rule(**keys):
    return {"rules": [{"match": "*", **keys}]}


def sharded(array, cuts, *, order="C", source=MemoryLocation, lead=1):
    """`array` cut at these positions of each axis, each shard unaligned in a source of its own."""
    edges = [sorted({0, *at, size}) for at, size in zip(cuts, array.shape, strict=True)]
    pieces = []
    for box in itertools.product(*map(itertools.pairwise, edges)):
        shard = np.array(array[tuple(slice(*ends) for ends in box)], order=order)
        content = shard.tobytes(order)
        pieces.append(
            Piece(
                source=source(f"shard {box}", bytes(lead) + content),
                offset=lead,
                length=len(content),
                corner=tuple(start for start, _ in box),
                shape=shard.shape,
                strides=tuple(stride // array.itemsize for stride in shard.strides),
                big_endian=array.dtype.byteorder == ">",
            )
        )
    return StoredTensor(dtype=array.dtype.name, shape=array.shape, pieces=tuple(pieces[::-1]))
