"""torchtitan's loss text: `step loss` on each line."""

import re

from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Tabular
from parity_cli.readers.curves.header import NUMBER

_ROW = re.compile(rf"\d{{1,11}}\s+(?:{NUMBER.pattern})", re.IGNORECASE)


def _read(reading: Tabular) -> CurveSet:
    from parity_cli.readers.curves.bare_columns import bare_rows

    stem = reading.source.name.partition(".")[0]
    key = stem if _names_another_scalar(stem) else "loss"
    for lines, rows in bare_rows(reading, (2,), "a step and a loss"):
        steps, losses = zip(*rows, strict=True)
        cells = [cell.replace(",", ".") for cell in losses]
        reading.table.add_columns({"step": steps, key: cells}, lines)
    return reading.finish(replace(curve, named=key == stem) for curve in reading.curves())


def _names_another_scalar(stem: str) -> bool:
    """As `val_loss` and `grad_norm` do. A `test_loss` is more likely a loss that is under test."""
    words = set(names.words(stem))
    evaluated = "loss" in words and not words.isdisjoint(names.EVALUATION - {"test", "dev"})
    return evaluated or any(names.role_rank(role, stem) == 0 for role in ("grad_norm", "lr"))


FORMAT = CurveFormat("torchtitan loss text", lambda sample: sample.mostly(_ROW), _read)
