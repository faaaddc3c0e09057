"""`parameter_probes/rank<R>.jsonl`."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from sys import intern
from typing import Annotated, Literal, cast

from msgspec import Meta, Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.layouts import Layout, Shape, plain_placement
from parity_cli.model.probes import (
    PACKED_SKETCH,
    SKETCH_LENGTH,
    Form,
    Probe,
    ProbeKey,
    ProbeRows,
    ProbeSet,
    Recorded,
    Summary,
)
from parity_cli.model.recording import Size
from parity_cli.model.source import Location
from parity_cli.model.tensors import dtype_name
from parity_cli.readers.case import PROBE_FOLDER, find_below
from parity_cli.readers.json_text import read_rows
from parity_cli.readers.recording import read_recording, recording_damage

_FILE_NAME = r"rank(.*)\.jsonl(?:\.gz)?"
_MAX_ELEMENTS = 2**100  # keeps arithmetic on a damaged shape within a float
Step = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class ReplicaRecord(Struct, gc=False):
    replicas_equal: bool | None = None
    ranks: tuple[int, ...] = ()
    rel_l2: float | None = None


_NO_REPLICA = ReplicaRecord()


class SummaryRecord(Struct, kw_only=True, gc=False):
    """A summary of one whole logical tensor."""

    dtype: str | None = None
    global_shape: Shape | None = None
    finite: bool | None = None
    l2: float | None = None
    sum: float | None = None
    min: float | None = None
    max: float | None = None
    values: list[float | None] | None = None
    sha256: str | None = None
    layout: Layout | None = None
    replica: ReplicaRecord | None = None
    # The rest is written by parity's Recorder: see `Recorded`.
    checksum: str | None = None
    sketch: bytes | None = None  # little-endian float64
    zeros: int = 0
    infinities: int = 0
    precision_bits: int | None = None
    diagonal: float | None = None
    indexing: str | None = None
    scale: Size = 1
    micro_batches: Size = 1
    flattened_calls: int = 0
    draws: int = 0


class ProbeRecord(SummaryRecord, kw_only=True, gc=False):
    """One line of a probe file: a tensor's summary, or one for each optimizer state."""

    step: Step
    stage: str
    name: str
    rank: int | None = None
    order: int | None = None
    comparison: Literal["numeric_global", "exact_hash"] | None = None
    optimizer_state: dict[str, SummaryRecord] | None = None


Blocks = Iterable[tuple[Sequence[int], list[ProbeRecord]]]  # lines, and their rows


def probe_files(side: Location) -> list[Location]:
    """The files of the side's own probe folder, or failing that of any folder below it."""
    if not side.is_dir():
        return [side]
    folder = side if side.name == PROBE_FOLDER else side / PROBE_FOLDER
    own = [file for file in folder.children() if re.fullmatch(_FILE_NAME, file.name)]
    return own or find_below(side, PROBE_FOLDER, _FILE_NAME)


def gather(
    files: Iterable[tuple[Location, Blocks]], problems: list[EvidenceError]
) -> tuple[ProbeRows, set[int], int]:
    """The rows of all ranks by key, those ranks, and the number of rows that were replaced."""
    probes: ProbeRows = {}
    further_ranks: dict[ProbeKey, list[Probe]] = {}
    replaced = 0
    ranks: set[int] = set()
    for file, blocks in files:
        by_rank, repeats = _read_file(file, blocks, problems)
        replaced += repeats
        ranks.update(by_rank)
        for rows in by_rank.values():
            if not probes:
                probes = rows
                continue
            for key, probe in rows.items():
                if probes.setdefault(key, probe) is not probe:
                    further_ranks.setdefault(key, []).extend(probe)
    for key, further in further_ranks.items():
        probes[key] = tuple(sorted([*probes[key], *further], key=lambda probe: probe.rank))
    return probes, ranks, replaced


def read_probes(side: Location) -> ProbeSet:
    problems: list[EvidenceError] = []
    files = probe_files(side)
    parsed = ((file, read_rows(file, ProbeRecord, problems)) for file in files)
    probes, ranks, replaced = gather(parsed, problems)
    if not probes and not problems:
        problem = "holds no probe rows" if files else f"has no {PROBE_FOLDER}/rank*.jsonl"
        next_step = "record the run again with probes, or restore the file"
        problems.append(EvidenceError(next(iter(files), side), problem, next_step, code="missing"))
    damage = recording_damage(side)
    recording = None
    with suppress(EvidenceError):  # `damage` has it
        recording = read_recording(side)
    if recording and not problems and len(probes) < recording.probe_rows:
        problem = f"holds {len(probes):,} of the {recording.probe_rows:,} rows that were recorded"
        problems.append(EvidenceError(files[0], problem, "copy the whole file again"))
    return ProbeSet(
        label=str(side),
        probes=probes,
        ranks=frozenset(ranks),
        replaced=replaced,
        problems=damage + problems,
        recording=recording,
    )


def _read_file(
    file: Location, blocks: Blocks, problems: list[EvidenceError]
) -> tuple[dict[int, ProbeRows], int]:
    """Each rank's last row of each key, and the number of earlier rows that these replaced."""
    label = str(file)
    named = re.match(r"rank(\d{1,9})\.", file.name)
    file_rank = int(named[1]) if named else 0
    by_rank: dict[int, ProbeRows] = defaultdict(dict)
    replaced = 0
    rerun_at: dict[int, int] = {}  # by rank: the step of its last row, if that is a repeat
    for lines, records in blocks:
        for line, record in zip(lines, records, strict=True):
            states = record.optimizer_state
            content = (
                _summary(record)
                if states is None
                else {intern(state): _summary(summary) for state, summary in states.items()}
            )
            rank = file_rank if record.rank is None else record.rank
            key = (record.step, intern(record.stage), intern(record.name))
            exact_hash = record.comparison == "exact_hash"
            row = (Probe(content, exact_hash, rank, label, line, record.order),)
            if by_rank[rank].setdefault(key, row) is not row:
                by_rank[rank][key], rerun_at[rank] = row, record.step
                replaced += 1
            elif rerun_at:
                rerun_at.pop(rank, None)
    for rank, own in by_rank.items():
        if (step := rerun_at.get(rank)) is not None and step < (last := max(own)[0]):
            problem = f"a rerun ends at step {step}, and the rows up to {last} are an earlier run's"
            next_step = "let the rerun finish, or remove the earlier run's rows"
            problems.append(EvidenceError(file, problem, next_step, code="incomplete"))
    return by_rank, replaced


def _summary(record: SummaryRecord) -> Summary:
    form = _form(record.layout, record.global_shape, record.dtype)
    l2, total, least, most = record.l2, record.sum, record.min, record.max
    # NaN or Inf in any number survives this product, and finite numbers cannot overflow it.
    witness = 0.0 * (l2 or 0.0) * (total or 0.0) * (least or 0.0) * (most or 0.0)
    finite = record.finite if witness == 0.0 else False
    values = defect = None
    if (listed := record.values) is not None:
        numbers = cast("list[float]", listed)
        try:
            values = array("d", numbers)
        except TypeError:
            numbers, defect = list(filter(None, listed)), "its `values` hold null"
        if not math.isfinite(sum(numbers)) and not all(map(math.isfinite, numbers)):
            finite = False
        if len(listed) != form.elements:
            values, defect = None, f"its {len(listed):,} `values` do not fill its shape"
    recorded = _recorded(record) if record.checksum or record.sketch is not None else None
    if recorded and recorded.sketch is None and listed is None and finite:
        defect = f"its `sketch` is not {SKETCH_LENGTH} finite numbers"
    if form.shape is None:
        defect = "it has no `global_shape`"
    elif finite is None:
        defect = "it has no `finite` flag"
    elif l2 is not None and l2 < 0.0:
        defect = "its `l2` is negative"
    replicas = None if record.replica is None else record.replica.replicas_equal
    sha256 = record.sha256 or None
    return Summary(form, finite, l2, total, least, most, values, sha256, replicas, defect, recorded)


def _recorded(record: SummaryRecord) -> Recorded:
    sketch = record.sketch
    if sketch is None or len(sketch) != PACKED_SKETCH.size:
        sketch = None
    # The sum is finite unless an exponent is at its highest.
    elif 0x7F in (exponents := sketch[7::8]) or 0xFF in exponents:
        sketch = sketch if math.isfinite(sum(PACKED_SKETCH.unpack(sketch))) else None
    replica = record.replica or _NO_REPLICA
    return Recorded(
        record.checksum,
        sketch,
        record.zeros,
        record.infinities,
        record.precision_bits,
        record.indexing and intern(record.indexing),
        record.scale,
        record.micro_batches,
        record.flattened_calls,
        replica.ranks,
        replica.rel_l2,
        record.diagonal,
        record.draws,
    )


@lru_cache(maxsize=4096)
def _form(layout: Layout | None, shape: Shape | None, dtype: str | None) -> Form:
    sharding = None
    if layout is not None:
        shape = shape if layout.global_shape is None else layout.global_shape
        dtype = dtype or layout.dtype
        placements = map(plain_placement, layout.placements or ())
        axes = zip_longest(layout.mesh_dim_names or (), layout.mesh_shape or (), placements)
        sharding = tuple(axis for axis in axes if axis[2] not in (None, "Replicate()"))
    elements = None if shape is None else min(math.prod(shape), _MAX_ELEMENTS)
    return Form(shape, elements, dtype and dtype_name(dtype), sharding)
