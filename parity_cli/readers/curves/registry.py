"""The formats of curves."""

from importlib import import_module

from parity_cli.readers.curves.format import CurveFormat, Sample

# The first that holds a file reads it. In a folder, the order decides between finds of one kind.
_MODULES = (
    "events",
    "wandb_run",
    "mlflow_sqlite",
    "trainer_state",
    "megatron_golden",
    "json_table",
    "jsonl",
    "delimited",
    "mlflow",
    "loss_text",
    "console",
)
FORMATS: tuple[CurveFormat, ...] = tuple(
    import_module(f"{__package__}.formats.{module}").FORMAT for module in _MODULES
)


def format_of(sample: Sample) -> CurveFormat | None:
    by_name = (known for known in FORMATS if known.named(sample))
    return next((known for known in FORMATS if known.holds(sample)), None) or next(by_name, None)
