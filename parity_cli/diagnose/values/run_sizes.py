"""Recognising a factor or an offset as one of the run's own sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.configs import ConfigEvidence
from parity_cli.terms.config_keys import belongs

# Scaling by less than this is what a rounded constant does.
SMALLEST_FACTOR = 2e-4
_USUAL_SIZES = (2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024)
_POWERS = {1.0: "", -1.0: "1 over ", 0.5: "the square root of ", -0.5: "1 over the square root of "}
_QUESTIONS = {1.0: "summed, not averaged?", -1.0: "averaged twice?"}
_SIZE_GROUPS = {
    "data-parallel size": "the data-parallel size",
    "accumulation": "the number of micro-batches",
    "context-parallel size": "the context-parallel size",
    "tensor-parallel size": "the tensor-parallel size",
    "world size": "the world size",
}


@dataclass(frozen=True)
class Size:
    name: str
    value: float


def sizes_of(evidence: Evidence) -> list[Size]:
    """The sizes that a misplaced sum or mean brings in: the candidate's, then the baseline's."""
    sizes = []
    for group, name in _SIZE_GROUPS.items():
        baseline, candidate = (configured(evidence, group, side) for side in (0, 1))
        if group == "data-parallel size" and evidence.recordings:
            baseline, candidate = ([run.data_parallel_size] for run in evidence.recordings)
        sizes += [Size(name, value) for value in candidate]
        sizes += [Size(f"{name} of the baseline", value) for value in baseline]
        if baseline and candidate:
            sizes.append(Size(f"{name} over the baseline's", candidate[0] / baseline[0]))
    return [size for size in sizes if size.value != 1]


def configured(evidence: Evidence, group: str, side: int) -> list[int]:
    configs = evidence.find(ConfigEvidence) or ConfigEvidence([])
    values = (item for pair in configs.pairs for item in pair[side].values.items())
    return [v for key, v in values if type(v) is int and 0 < v < 2**53 and belongs(key, group)]


def is_usual_factor(factor: float, sizes: list[Size]) -> bool:
    """Whether it is too round to be chance, so that a single number can show it."""
    values = (*_USUAL_SIZES, *(size.value for size in sizes))
    powers = (value**power for value in values for power in _POWERS)
    return any(math.isclose(factor, known, rel_tol=1e-3) for known in (-1, *powers))


def is_usual_offset(offset: float, sizes: list[Size]) -> bool:
    return any(_logarithms(offset, sizes, 1e-3))


def times(factor: float) -> str:
    """Four digits, or as many as tell it from 1."""
    digits = max(4, 2 - math.floor(math.log10(abs(factor - 1) or 1)))
    return f"{factor:#.{digits}g}".rstrip(".") + "×"


def about_factor(factor: float, sizes: list[Size], question: str | None = None) -> str:
    """The end of a sentence that states the factor. `question` is for what no rank sums."""
    if math.isclose(factor, -1, rel_tol=0.01):
        return ": a flipped sign?"
    for power, words in _POWERS.items():
        for size in sizes:
            if math.isclose(factor, size.value**power, rel_tol=0.01):
                equals = f", which equals {words}{size.name} ({size.value:g})"
                return f"{equals}: {question or _question(power)}"
    if question:
        return f": {question}"
    for power, words in _POWERS.items():
        for value in _USUAL_SIZES:
            if math.isclose(factor, value**power, rel_tol=0.005):
                which = f", which is {words}{value}" if words else ""
                return f"{which}, as with {value} ranks or micro-batches: {_question(power)}"
    return ""


def _question(power: float) -> str:
    return _QUESTIONS.get(power, "a norm reduced over replicas?")


def about_offset(offset: float, sizes: list[Size]) -> str:
    for size in _logarithms(offset, sizes, 0.01):
        named = f", the logarithm of {size.name}" if size.name else ""
        return f", which is ln({size.value:g}){named}: a softmax summed over too many or few ranks?"
    return ""


def _logarithms(offset: float, sizes: list[Size], within: float) -> Iterator[Size]:
    for size in (*sizes, *(Size("", value) for value in _USUAL_SIZES)):
        if math.isclose(abs(offset), abs(math.log(size.value)), rel_tol=within):
            yield size


def moved_by(offset: float) -> str:
    return f"{'plus' if offset > 0 else 'minus'} {abs(offset):.4g}"
