"""TensorBoard event files, alone or as the folder of one run."""

from parity_cli.model.curves import CurveSet
from parity_cli.model.names import in_natural_order
from parity_cli.model.source import Location
from parity_cli.readers.curves.format import CurveFormat, Found, Kind, Sample, Tabular

_EVENT_FIELDS = b"\x09\x10\x1a\x2a"  # wall time, step, file version, summary
_MARKERS = (".profile-empty", ".sagemaker-uploaded")


def _holds(sample: Sample) -> bool:
    """A short record's length and checksum, then a field of an Event."""
    start = sample.start
    short = len(start) > 12 and any(start[:3]) and not any(start[3:8])
    return short and start[12] in _EVENT_FIELDS and start[8:10] != b'{"'  # safetensors


def _is_named(file: Location) -> bool:
    return "tfevents" in file.name and not file.name.endswith(_MARKERS)


def _find(folder: Location, children: dict[str, Location]) -> list[Found]:
    return [Found(Kind.TRACKER, "")] if any(map(_is_named, children.values())) else []


def _read(reading: Tabular) -> CurveSet:
    from parity_cli.readers.curves.event_sessions import read_event_files

    reading.whole = True
    folder, files = reading.source.parent, [reading.source]
    if reading.source.is_dir():
        folder = reading.source
        files = [child for child in folder.children() if _is_named(child) and not child.is_dir()]
    # Their names start with the time.
    curves = read_event_files(sorted(files, key=lambda f: in_natural_order(f.name)), reading)
    if folder.name == "validation" and any(curve.key == "epoch_loss" for curve in curves):
        reading.notes.append("these are Keras's validation curves, so none is the training loss")
        return reading.finish(curves, lambda key: f"validation/{key}")
    return reading.finish(curves)


FORMAT = CurveFormat(
    "TensorBoard events", _holds, _read, _find, lambda s: _is_named(s.file) and s.binary
)
