"""`parity calibrate`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parity_cli.cli.flags import (
    CURVE_READING,
    IGNORE,
    POLICY,
    SELECTION,
    STEPS,
    TENSORS,
    Baseline,
    api_options,
    example,
    takes,
)
from parity_cli.model.wording import count
from parity_cli.reports.destinations import is_standard_output, require_writable
from parity_cli.reports.text import printable

if TYPE_CHECKING:
    from parity_cli.noise.record import Calibration

_READING = ("steps", "values", "base", "equal_nan", "threads", "scheduler")
Controls = Annotated[
    list[str],
    typer.Argument(metavar="CONTROL...", help="Reruns that differ from it by rounding alone."),
]
Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="FILE", help="The noise file; - is standard output."),
]


@takes(POLICY, IGNORE, SELECTION, CURVE_READING, [f for f in STEPS + TENSORS if f.name in _READING])
def _calibrate(
    baseline: Baseline, controls: Controls, output: Output = "noise.json", **flags: Any
) -> int:
    """Turn control runs into a noise file, from which --noise takes its limits."""
    from parity_cli.api.calibrate import calibrate

    require_writable("--output", output, baseline, *controls, *filter(None, [flags["policy"]]))
    piped = is_standard_output(output)
    calibration = calibrate(baseline, controls, output, **api_options(flags))
    with suppress(BrokenPipeError):
        for line in _summary(calibration, None if piped else output):
            typer.echo(printable(line), err=piped)
    return 0


def _summary(calibration: "Calibration", output: str | None) -> Iterator[str]:
    from statistics import median

    controls = count(calibration.usable_controls, "control")
    yield f"Measured the noise of {calibration.baseline} with {controls}."
    for curve in calibration.curves:
        largest = max(gap for _, _, gap in curve.points)
        yield f"  {curve.name}: {count(len(curve.points), 'step')}, largest gap {largest:.2g}"
    for check, number in Counter(noise.check for noise in calibration.tensors).items():
        typical = median(noise.relative for noise in calibration.tensors if noise.check == check)
        yield f"  {check}: {count(number, 'tensor')}, median relative L2 error {typical:.2g}"
    for remark in calibration.remarks:
        yield f"  note: {remark}"
    if output is not None:
        yield f"Wrote {output}. Next: parity compare BASELINE CANDIDATE --noise {output}"


def register(app: typer.Typer) -> None:
    epilog = example("parity calibrate runs/baseline runs/control-{1,2,3} -o noise.json")
    app.command("calibrate", epilog=epilog)(_calibrate)
