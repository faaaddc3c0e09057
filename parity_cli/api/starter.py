"""`parity init`: a commented policy for the evidence at hand, which changes no verdict."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from parity_cli.checks.job import Job, Side
from parity_cli.checks.registry import CHECKS
from parity_cli.model.checks import CHECK_NAMES
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.source import Location
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.loading import read_policy
from parity_cli.terms.options import Options
from parity_cli.terms.policy import Policy
from parity_cli.terms.terms import Terms

DEFAULT_POLICY = "parity.toml"
_SEARCH_DEPTH = 3
_MOST_SEARCHED = 200
_MOST_FOUND = 8
_NEVER_RUNS = ("node_modules", "__pycache__", "venv")


def init(*runs: Argument, output: str | os.PathLike[str] = DEFAULT_POLICY) -> Path:
    """Write a starter policy for these runs, or for those under the working directory.

    It never replaces a file, nor hides a policy that `pyproject.toml` holds.
    """
    target = Path(output)
    _require_no_policy_beside(target)
    text = starter_policy(*runs)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        problem = "it exists already" if os.path.lexists(target) else error.strerror
        advice = "Choose another path with --output."
        raise UsageError(f"Cannot write {str(target)!r}: {problem}. {advice}") from error
    return target


def starter_policy(*runs: Argument) -> str:
    from parity_cli.reports.templates import fill

    places = [locate(run, "run") for run in runs] or islice(_folders(locate(".")), _MOST_SEARCHED)
    holding = ((str(place), checks) for place in places if (checks := _checks_of(place)))
    found = dict(islice(holding, _MOST_FOUND))
    wanted = [name for name in CHECK_NAMES if any(name in checks for checks in found.values())]
    required = [name for name in wanted if name != "performance"]
    return fill(
        "starter.toml.jinja",
        found=found,
        wanted=wanted or CHECK_NAMES,
        required=required or ["curves"],
    )


def _require_no_policy_beside(target: Path) -> None:
    project = target.parent / "pyproject.toml"
    hides_it = target.name == DEFAULT_POLICY and project.is_file()
    if hides_it and read_policy(project, may_be_absent=True)[0] != Policy():
        raise UsageError(
            f"{project} holds a policy in [tool.parity], which {target} would hide. "
            "Edit that one, or choose another path with --output."
        )


def _folders(top: Location) -> Iterator[Location]:
    """`top` and the folders below it, the nearest first."""
    level = [top]
    for _ in range(_SEARCH_DEPTH):
        yield from level
        level = [child for folder in level for child in _subfolders(folder)]


def _subfolders(folder: Location) -> list[Location]:
    try:
        children = folder.children()
    except EvidenceError:
        return []
    named = (c for c in children if not c.name.startswith(".") and c.name not in _NEVER_RUNS)
    return [child for child in named if child.is_dir()]


def _checks_of(place: Location) -> list[str]:
    side = Side(place)
    job = Job(baseline=side, candidate=side, options=Options(), terms=Terms(), alone=False)

    def present(check: str) -> bool:
        try:
            return any(CHECKS[check].evidence.presence(job))
        except EvidenceError:
            return False

    return list(filter(present, CHECK_NAMES))
