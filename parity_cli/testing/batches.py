"""Recording streams of batches, and comparing two as they are drawn."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from parity_cli.checks.batches.compare import Fields, compare_streams, differing_paths
from parity_cli.checks.job import Outcome
from parity_cli.model.batches import (
    BATCHES_FILE,
    BATCHES_FORMAT,
    BATCHES_VERSION,
    Batch,
    BatchStream,
    Field,
    Footer,
    Header,
)
from parity_cli.model.errors import UsageError
from parity_cli.model.report import Report
from parity_cli.model.wording import clipped
from parity_cli.numerics.dtypes import decode
from parity_cli.numerics.loading import load
from parity_cli.readers.tensors import from_array
from parity_cli.terms.terms import Terms
from parity_cli.testing.comparisons import compare_values
from parity_cli.testing.judging import Judge
from parity_cli.testing.leaves import flatten, is_plain

Item = TypeVar("Item")

_PREVIEW_VALUES = 6
_PREVIEW_CHARACTERS = 40


def _fields(leaves: dict[str, Any], terms: Terms | None = None) -> Fields:
    """What `terms` ignores is not read, so it may be any object."""
    return {
        path: _field("" if terms and terms.ignores(path) else leaf, path)
        for path, leaf in leaves.items()
    }


def _field(leaf: object, path: str) -> Field:
    if is_plain(leaf):
        text = repr(leaf + 0.0 if isinstance(leaf, float) else leaf)
        digest = hashlib.sha256(text.encode()).hexdigest()
        return Field(type(leaf).__name__, digest, preview=clipped(text, _PREVIEW_CHARACTERS))
    tensor = from_array(leaf, repr(path))
    values = np.ascontiguousarray(decode(load(tensor), tensor.dtype)).reshape(-1)
    shown = [*map(str, values[:_PREVIEW_VALUES]), *["…"] * (len(values) > _PREVIEW_VALUES)]
    if values.dtype.kind in "fc":
        with np.errstate(invalid="ignore"):
            values = values.view(values.real.dtype) + 0  # turns −0 into +0
        values[np.isnan(values)] = np.nan
    digest = hashlib.sha256(values.data).hexdigest()
    return Field(tensor.dtype, digest, tensor.shape, f"[{', '.join(shown)}]")


class BatchRecorder:
    """Writes each batch's digests as it passes. A stream that is not closed reads as incomplete.

    `path` is a `.jsonl` file, or a directory to hold `batches.jsonl`. Steps count from 1, as the
    Recorder's do.
    """

    def __init__(self, path: str | os.PathLike[str], first_step: int = 1) -> None:
        given = Path(path)
        self.path = given if given.suffix == ".jsonl" else given / BATCHES_FILE
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._first_step = first_step
        self._count = 0
        self._stream = self.path.open("wb")
        self._write(Header(BATCHES_FORMAT, BATCHES_VERSION))

    def add(self, batch: Item) -> Item:
        self._write(Batch(self._first_step + self._count, _fields(flatten(batch, keep_types=True))))
        self._count += 1
        return batch

    def close(self) -> None:
        if not self._stream.closed:
            with self._stream:
                self._write(Footer(self._count))

    def _write(self, line: Header | Batch | Footer) -> None:
        self._stream.write(msgspec.json.encode(line) + b"\n")
        self._stream.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.close()
        self._stream.close()


def record_batches(
    path: str | os.PathLike[str],
    batches: Iterable[object],
    steps: int | None = None,
    first_step: int = 1,
) -> Path:
    """Record a loader, or its first `steps` batches, for `parity compare-batches`."""
    with BatchRecorder(path, first_step) as recorder:
        for batch in islice(batches, steps):
            recorder.add(batch)
    return recorder.path


def compare_batch_stream(
    baseline: Iterable[object],
    candidate: Iterable[object],
    steps: int | None = None,
    *,
    first_step: int = 0,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Draw both loaders up to the first difference, their end, or `steps` batches and no more.

    Steps count from 0, as `enumerate` does. Both ending before `steps` is BLOCKED.
    """
    if steps is not None and steps < 1:
        raise UsageError(f"steps must be at least 1, not {steps}.")
    if baseline is candidate and isinstance(baseline, Iterator):
        raise UsageError("Both sides are one iterator, whose batches would be drawn in turns.")
    judge = Judge.of({"ignore": ignore})
    ours = _Drawn("baseline", baseline, steps, first_step)
    theirs = _Drawn("candidate", candidate, steps, first_step)
    last_step = None if steps is None else first_step + steps - 1
    for step in count(first_step):
        drawn = ours.draw(judge.terms), theirs.draw(judge.terms)
        if not all(drawn):
            streams = ours.counted_to_its_end(), theirs.counted_to_its_end()
            break
        if differing_paths(ours.batches[step], theirs.batches[step], judge.terms):
            streams, last_step = (ours.stream(), theirs.stream()), None
            break
    result, parts_at = compare_streams(*streams, judge.terms, last_step)
    for found in result.findings:
        if found.code == "batch_differs" and found.name:
            found.details.update(_first_element(ours.latest[found.name], theirs.latest[found.name]))
    return judge.report(Outcome(result, None, parts_at))


def _first_element(baseline: object, candidate: object) -> dict[str, str]:
    """Digests only tell that two tensors differ. The batches at hand also tell where."""
    for found in compare_values((baseline,), (candidate,), equal_nan=True).findings:
        if element := found.details.get("first") or found.details.get("worst"):
            return {"first": element}
    return {}


class _Drawn:
    """What one loader has given so far."""

    def __init__(self, role: str, loader: Iterable[object], most: int | None, first: int) -> None:
        if isinstance(loader, str | os.PathLike):
            raise UsageError(f"The {role} is a path. parity_cli.compare_batches compares files.")
        self.batches: dict[int, Fields] = {}
        self.latest: dict[str, Any] = {}
        self._role, self._loader, self._most, self._first = role, loader, most, first
        self._rest: Iterator[object] = islice(loader, most)
        self._ended = False

    def draw(self, terms: Terms) -> bool:
        for batch in self._rest:
            self.latest = flatten(batch, keep_types=True)
            self.batches[self._first + len(self.batches)] = _fields(self.latest, terms)
            return True
        self._ended = True
        return False

    def counted_to_its_end(self) -> BatchStream:
        """A loader of unknown length may have no end, so it is drawn only up to a given one."""
        length = len(self.batches) if self._ended else None
        if length is None and self._most is not None:
            length = len(self.batches) + sum(1 for _ in self._rest)
        elif length is None and isinstance(self._loader, Sized):
            with suppress(TypeError):  # a DataLoader over a data set with no length
                length = len(self._loader)
        for position in range(len(self.batches), length or 0):
            self.batches[self._first + position] = {}
        return self.stream(goes_on=length is None)

    def stream(self, *, goes_on: bool = False) -> BatchStream:
        return BatchStream(label=self._role, batches=self.batches, goes_on=goes_on)
