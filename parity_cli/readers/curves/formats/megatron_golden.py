"""Megatron-LM's golden values: `{metric: {start_step, step_interval, values}}`."""

import re
from typing import Any

import msgspec

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.wording import count, some
from parity_cli.readers.curves.format import CurveFormat, Sample, Tabular
from parity_cli.readers.json_text import read_json

_MARKS = (r'"start_step"\s*:', r'"values"\s*:\s*[{\[]')
_DECIMALS = 5
_NOT_LOGGED = "nan"  # the string; a bare NaN is a value
_STEP_DIGITS = 15


class _Metric(msgspec.Struct):
    values: dict[str, Any] | list[Any]
    start_step: int = 0
    step_interval: int = 1


def _read(reading: Tabular) -> CurveSet:
    curves, others = [], []
    for key, entry in read_json(reading.source, dict[str, Any]).items():
        if not (isinstance(entry, dict) and "values" in entry):
            others.append(key)
            continue
        try:
            curves.append(_curve(key, msgspec.convert(entry, _Metric, strict=False), reading))
        except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
            reading.damage(f"{key} is not a valid metric: {error}")
    if others:
        reading.notes.append(f"not curves, so not read: {some(others)}")
    return reading.finish(curves)


def _curve(key: str, metric: _Metric, reading: Tabular) -> Curve:
    import numpy as np

    from parity_cli.readers.curves.assembly import make_curve
    from parity_cli.readers.curves.precision import rounded_or_inferred
    from parity_cli.readers.curves.table import to_number

    if isinstance(metric.values, dict):
        points = list(metric.values.items())
    else:
        start, interval = metric.start_step, metric.step_interval
        points = [(str(start + i * interval), cell) for i, cell in enumerate(metric.values)]
    logged = [(step, cell) for step, cell in points if cell != _NOT_LOGGED]
    if absent := len(points) - len(logged):
        reading.notes.append(f'{key}: "nan" marks {count(absent, "step")} as not logged')
    steps, values = [], []
    for step, cell in logged:
        value = to_number(cell)
        if value is None or not step.isdecimal() or len(step) > _STEP_DIGITS:
            reading.damage(f"{key}: step {step[:40]!r} with {str(cell)[:40]!r} is not a point")
        else:
            steps.append(int(step))
            values.append(value)
    return make_curve(key, steps, values, rounded_or_inferred(np.array(values), _DECIMALS))


def _holds(sample: Sample) -> bool:
    return all(re.search(mark, sample.json) for mark in _MARKS)


FORMAT = CurveFormat("Megatron-LM golden values", _holds, _read)
