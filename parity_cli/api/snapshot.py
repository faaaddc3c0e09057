"""`parity snapshot`: a run's curves as a small baseline to commit."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from parity_cli.checks.curves.load import whole_run
from parity_cli.checks.job import Side
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.run_curves import PERFORMANCE_ROLES, RunCurves
from parity_cli.model.strict_json import dumps
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.reports.destinations import write_output
from parity_cli.terms.options import Options
from parity_cli.terms.rules import matches

if TYPE_CHECKING:
    from parity_cli.readers.snapshot import Snapshot

# Scalars that differ in every rerun, and would fill each diff of the file.
_OF_THE_MACHINE = re.compile(
    r"\b((run|wall)?time(stamp)?|timing|elapsed|eta|throughput|per (s|sec|second)|tps|mfu"
    r"|t?flops|mem|memory)\b"
)


def snapshot(
    source: Argument, output: str | os.PathLike[str] | None = None, **options: Any
) -> Snapshot:
    """Store a run's curves in `output`, which can then be either side of a comparison.

    Takes `metric`, `run`, `pattern`, `steps` and `ignore`. Timing and memory are left out unless
    `metric` names them. A damaged run raises EvidenceError: a baseline must not hide damage.
    """
    from parity_cli.checks.curves.selection import with_chosen_roles
    from parity_cli.readers.snapshot import as_snapshot

    chosen = Options(**options)
    side = Side(locate(source, "run"))
    run = _narrowed(whole_run(side, chosen, "baseline", None), chosen)
    if problems := side.location.failures():
        raise problems[0]
    keys = _kept_keys(run, chosen)
    if not keys:
        next_step = "check --steps and --ignore; `parity inspect` lists the run's scalars"
        raise EvidenceError(side.location, "has no curve to store", next_step, code="empty")
    stored = as_snapshot(replace(run, scalars=with_chosen_roles(run.scalars, chosen.metric)), keys)
    if output is not None:
        _write(output, dumps(stored), read=(str(side.location), run.scalars.label))
    return stored


def _narrowed(run: RunCurves, options: Options) -> RunCurves:
    span = options.step_range
    clipped = {key: span.clip(curve) for key, curve in run.scalars.curves.items()}
    curves = {key: curve for key, curve in clipped.items() if len(curve.steps)}
    rows = run.rows and span.clip_rows(run.rows)
    return RunCurves(replace(run.scalars, curves=curves), rows)


def _kept_keys(run: RunCurves, options: Options) -> list[str]:
    from parity_cli.checks.curves.selection import require_key, several_runs
    from parity_cli.readers.curves.names import plain

    scalars = run.scalars
    if scalars.runs and not options.metric:
        raise several_runs(scalars)
    named = {require_key(scalars, metric) for metric in options.metric}
    roles = {key: role for role, key in scalars.roles.items()}

    def kept(key: str) -> bool:
        if any(matches(name, g) for g in options.ignore for name in (key, roles.get(key, key))):
            return False
        if key in roles:
            return roles[key] not in PERFORMANCE_ROLES
        return not _OF_THE_MACHINE.search(plain(key))

    return [key for key in scalars.curves if key in named or kept(key)]


def _write(output: str | os.PathLike[str], content: bytes, read: tuple[str, ...]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, read):
        raise UsageError(f"{Path(output)} is the run itself. Choose another path.")
    write_output(os.fspath(output), content)
