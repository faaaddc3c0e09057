"""Joining the ranks' parts into one probe row for each whole tensor, in execution order."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity_cli.capture.recorder.activations import Call
from parity_cli.capture.recorder.parameters import Piece, PieceKey
from parity_cli.capture.recorder.regions import Region
from parity_cli.capture.recorder.reports import RankReport, Reduce
from parity_cli.model import probes
from parity_cli.model.names import MODEL_OUTPUT
from parity_cli.numerics.checksum import MODULUS
from parity_cli.numerics.sketch import estimate, packed
from parity_cli.numerics.survey import Survey, total

Row = dict[str, Any]
_GRADIENT_STAGES = (probes.ACTIVATION_GRAD, probes.GRAD_BEFORE_CLIP, probes.GRAD_AFTER_CLIP)


def probe_rows(
    step: int, reports: Sequence[RankReport], reduce: Reduce, *, skipped: bool
) -> list[Row]:
    """The gradients of a step that was skipped for overflow are left out."""
    rows = dict(_tensor_rows(reports))
    for key in dict.fromkeys(key for report in reports for key in report.outputs.calls):
        rows[key] = _activation_summary(key, reports)
        if key[0] == probes.ACTIVATION_GRAD:
            shares = len(reports[0].data_ranks) * len(reports[0].context_ranks)
            rows[key]["scale"] = shares if reduce == "mean" else 1
    keys = [key for key in rows if not (skipped and key[0] in _GRADIENT_STAGES)]
    return [
        {"step": step, "stage": stage, "name": name, "order": order, "rank": 0}
        | {"comparison": "numeric_global"}
        | rows[stage, name]
        for order, (stage, name) in enumerate(_in_execution_order(keys, reports))
    ]


def _summary(survey: Survey, shape: Sequence[int], dtype: str) -> Row:
    return {
        "dtype": dtype,
        "global_shape": list(shape),
        "finite": math.isfinite(survey.squares) and not survey.infinities,
        "sum": survey.sum,
        "l2": survey.l2,
        "min": survey.min if survey.elements else None,
        "max": survey.max if survey.elements else None,
        "elements": survey.elements,
        "zeros": survey.zeros,
        "infinities": survey.infinities,
        "precision_bits": survey.precision_bits,
        "checksum": f"{survey.checksum:016x}" if survey.checksum else None,
        "sketch": base64.b64encode(packed(survey.sketch)).decode(),
    }


def _tensor_rows(reports: Sequence[RankReport]) -> Iterator[tuple[tuple[str, str], Row]]:
    held: dict[PieceKey, list[tuple[RankReport, Piece]]] = {}
    for report in reports:
        for key, piece in report.tensors.pieces.items():
            held.setdefault(key, []).append((report, piece))
    states: dict[tuple[str, str], Row] = {}
    for (stage, name, state), holders in held.items():
        summary = _tensor_summary(name, holders)
        if stage in probes.BUFFER_STAGES:
            del summary["replica"]  # running statistics are each replica's own
        if state is None:
            yield (stage, name), summary
        else:
            states.setdefault((stage, name), {})[state] = summary
    yield from ((key, {"optimizer_state": found}) for key, found in states.items())


def _tensor_summary(name: str, holders: list[tuple[RankReport, Piece]]) -> Row:
    first = holders[0][1]
    private = name in holders[0][0].private and first.region.whole != ()
    shards: dict[tuple[Region, object], list[tuple[int, Piece]]] = {}
    for report, piece in holders:
        owner = report.data_ranks if private else None
        shards.setdefault((piece.region, owner), []).append((report.rank, piece))
    pieces = [replicas[0][1] for replicas in shards.values()]
    surveys = [p.survey.keyed(index) if private else p.survey for index, p in enumerate(pieces)]
    row = _summary(total(surveys), first.region.whole, first.layout["dtype"])
    row |= {"layout": first.layout, "replica": _replica_record(list(shards.values()))}
    diagonals = [piece.diagonal for piece in pieces if piece.diagonal is not None]
    if len(diagonals) == len(pieces) and row["finite"] and not private:
        row["diagonal"] = math.fsum(diagonals)
    if private:
        row["indexing"] = f"shards:{len(pieces)}"
    elif first.values is not None and row["elements"] == math.prod(first.region.whole):
        values = np.zeros(row["elements"])
        for piece in pieces:
            if piece.values is not None and piece.region.whole == first.region.whole:
                values[piece.region.indices()] = piece.values
        if not row["infinities"]:
            del row["sketch"]
            row["values"] = values.tolist()
    return row


def _replica_record(shards: list[list[tuple[int, Piece]]]) -> Row:
    drift: dict[int, float] = {}
    for (_, first), *others in shards:
        ours = first.survey
        for rank, theirs in ((rank, piece.survey) for rank, piece in others):
            if theirs.checksum != ours.checksum:
                sketches = packed(ours.sketch), packed(theirs.sketch)
                distance = estimate(*sketches, ours.l2, theirs.l2).distance
                drift[rank] = distance / (ours.l2 or theirs.l2 or 1.0)
    record = {"logical_shards": len(shards), "replicas_equal": not drift}
    return record | ({"ranks": sorted(drift), "rel_l2": max(drift.values())} if drift else {})


def _fingerprint(call: Call) -> str:
    survey = call.survey
    return repr((call.shape, survey.checksum or (survey.sum, survey.squares)))


def _put_together(peers: list[list[Call]]) -> list[Call] | None:
    """The whole outputs, from the ranks with the same samples. None unless those with the same
    part are equal, and the parts make up the whole."""
    parts: dict[tuple[object, ...], list[Call]] = {}
    for calls in peers:
        first = parts.setdefault(tuple(call.part for call in calls), calls)
        if list(map(_fingerprint, first)) != list(map(_fingerprint, calls)):
            return None
    if len({tuple((call.key, call.shape) for call in calls) for calls in parts.values()}) > 1:
        return None
    wholes = []
    for pieces in zip(*parts.values(), strict=True):
        survey = total([call.survey for call in {call.part: call for call in pieces}.values()])
        if pieces[0].part is not None and survey.elements != math.prod(pieces[0].shape):
            return None
        wholes.append(replace(pieces[0], survey=survey))
    return wholes


def _activation_summary(key: tuple[str, str], reports: Sequence[RankReport]) -> Row:
    """Two rows can be compared if their `indexing` and shape are equal."""
    peers: dict[int, list[list[Call]]] = {}  # by the samples they hold
    for report in reports:
        if key in report.outputs.calls:
            peers.setdefault(report.data_position, []).append(report.outputs.calls[key])
    wholes = {position: _put_together(group) for position, group in peers.items()}
    sharded = None in wholes.values()
    calls = [
        replace(call, survey=call.survey.keyed(peer)) if sharded else call
        for position, group in peers.items()
        for peer, own in enumerate(group if sharded else [wholes[position] or []])
        for call in own
    ]
    indexing, shape, survey = _joined_calls(calls, forward=key[0] == probes.ACTIVATION)
    row = _summary(survey, shape, calls[0].dtype)
    shards = f"shards:{max(map(len, peers.values()))}:" if sharded else ""
    passes = sum(call.times for call in next(iter(peers.values()))[0])
    if draws := sum(call.draws for call in calls):
        row["draws"] = draws
    if any(call.flattened for call in calls):
        row["flattened_calls"] = sum(call.times for call in calls)
    return row | {"indexing": shards + indexing, "micro_batches": passes}


def _joined_calls(calls: list[Call], *, forward: bool) -> tuple[str, Sequence[int], Survey]:
    first = calls[0]
    axes = {call.sample_axis for call in calls}
    if axes == {None} and forward and len(set(map(_fingerprint, calls))) == 1:
        return "constant", first.shape, first.survey  # such as position embeddings
    digest = f"{sum(call.key for call in calls) % MODULUS:016x}"
    survey = total(
        [
            call.survey.keyed(call.key or position) if call.sample_axis is None else call.survey
            for position, call in enumerate(calls)
        ]
    )
    if None in axes or len(axes) > 1:
        return f"calls:{digest}", [survey.elements], survey
    alike = all(call.shape[1:] == first.shape[1:] for call in calls)
    shape = [sum(call.shape[0] for call in calls), *first.shape[1:]]
    return f"samples:{first.sample_axis}:{digest}", shape if alike else [survey.elements], survey


def _in_execution_order(
    keys: list[tuple[str, str]], reports: Sequence[RankReport]
) -> list[tuple[str, str]]:
    """The backward pass retraces the forward pass, and is done with a module's parameters
    where the forward pass entered that module. Lower ranks hold earlier pipeline stages."""
    forward: dict[str, int] = {}
    entered: dict[str, int] = {}
    for report in reports:
        for name in report.outputs.order:
            position = forward.setdefault(name, len(forward))
            for path in _lineage("" if name == MODEL_OUTPUT else probes.module_of(name)):
                entered.setdefault(path, position)
    stages = list(probes.PROBE_STAGES)
    listed = dict.fromkeys(name for report in reports for name in report.tensors.names)
    in_model = {name: position for position, name in enumerate(listed)}
    tied = {name: names for report in reports for names in report.tensors.tied for name in names}

    def entry(name: str) -> int:
        return next((entered[path] for path in _lineage(name) if path in entered), 0)

    def moment(item: tuple[int, tuple[str, str]]) -> tuple[int, float, int]:
        position, (stage, name) = item
        position = in_model.get(name, position)  # whichever rank or group was read first
        if stage == probes.ACTIVATION:
            return stages.index(stage), forward[name], 0
        if stage == probes.ACTIVATION_GRAD:
            return stages.index(stage), -forward.get(name, 0), 0
        if stage == probes.GRAD_BEFORE_CLIP:
            start = min(map(entry, tied.get(name, [name])))  # a tied one waits for every use
            return stages.index(probes.ACTIVATION_GRAD), 0.5 - start, -position
        return stages.index(stage), 0, position

    return [key for _, key in sorted(enumerate(keys), key=moment)]


def _lineage(path: str) -> Iterator[str]:
    """The path, and each one above it."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
