"""A quick, seeded pass over every harness. `python -m fuzz` runs the guided search."""

import random

import pytest

from fuzz import HARNESSES, load

AWKWARD = [b"\xff" * 8, b"\0" * 8, b"-1", b"1e999", b"null", b"NaN", b"[]", b"{}", b'"', b"9" * 30]


def mutated(seed, generator):
    data = bytearray(seed)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(data) + 1)
        span = slice(start, start + generator.choice((1, 1, 2, 4, 8, 64)))
        data[span] = generator.choice(
            (b"", data[span] * 2, generator.randbytes(len(data[span])), generator.choice(AWKWARD))
        )
    return bytes(data[: generator.randrange(len(data) + 1)] if generator.random() < 0.1 else data)


@pytest.mark.parametrize("name", HARNESSES)
def test_damaged_input_is_read_or_refused(name):
    seeds, parse = load(name)
    assert seeds
    generator = random.Random(name)
    for data in [*seeds, *(mutated(generator.choice(seeds), generator) for _ in range(200))]:
        try:
            parse(data)
        except Exception as error:
            pytest.fail(f"{error!r} on {data[:2000]!r}")
