"""Whatever a test holds, as the sets of tensors that the engine compares."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from parity_cli.checks.tensors.engine import in_memory
from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.names import first_occurrence
from parity_cli.model.report import NotChecked
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import from_array, read_tensors
from parity_cli.testing.goldens import Goldens
from parity_cli.testing.leaves import flatten, is_plain
from parity_cli.testing.traces import StepTrace


def as_sets(baseline: object, candidate: object, files: list[Location]) -> SetPair:
    """Each side is a tensor, a nest of them, taps, a trace, goldens or a tensor file's path.

    The files that the sets will read are added to `files`.
    """
    ours, theirs = _as_set(baseline, "baseline", files), _as_set(candidate, "candidate", files)
    return SetPair(_with_numbers_as_in(theirs, ours), _with_numbers_as_in(ours, theirs))


def _as_set(value: object, role: str, files: list[Location]) -> TensorSet:
    if isinstance(value, Goldens):
        files.append(value.watched())
        return value.content
    if isinstance(value, str | os.PathLike):
        return _read(value, role, files)
    if isinstance(value, StepTrace):
        step = value.metadata.get("step")
        held = in_memory(value.tensors, role, step=step if isinstance(step, int) else None)
        return replace(held, metadata=value.metadata)
    content = in_memory({}, role)
    for name, leaf in flatten(value).items():
        _add(content, name, leaf)
    return content


def _add(content: TensorSet, name: str, leaf: object) -> None:
    """An object such as a key-value cache blocks the verdict, unless its name is ignored."""
    if is_plain(leaf):
        content.values[name] = leaf
        return
    try:
        content.tensors[name] = from_array(leaf, repr(name))
    except UsageError:
        content.unreadable[name] = EvidenceError(
            f"the {content.label}",
            f"{name} is a {type(leaf).__name__} that holds no numbers that parity reads",
            f"convert it to tensors, or leave it out with ignore={name!r}",
            code="uninterpreted",
        )


def one_tensor(name: str, value: object, role: str) -> TensorSet:
    return TensorSet(label=role, format="memory", tensors={name: from_array(value, repr(name))})


def _read(path: str | os.PathLike[str], role: str, files: list[Location]) -> TensorSet:
    try:
        files.append(locate(path, role))
        return read_tensors(files[-1])
    except EvidenceError as error:
        return unreadable_set(error)


def unreadable_set(error: EvidenceError) -> TensorSet:
    return TensorSet(label=error.file, format="unreadable", tensors={}, problems=[error])


def _with_numbers_as_in(other: TensorSet, content: TensorSet) -> TensorSet:
    """Taps and files hold a Python number as a tensor, so it must be one to stand against them."""
    numbers = {
        name: from_array(value, repr(name))
        for name, value in content.values.items()
        if name in other.tensors and isinstance(value, int | float)
    }
    values = {name: value for name, value in content.values.items() if name not in numbers}
    return replace(content, tensors=content.tensors | numbers, values=values)


def names_in(sets: SetPair) -> list[str]:
    return list(dict.fromkeys([*sets.baseline.names, *sets.candidate.names]))


def narrowed(
    sets: SetPair, names: Sequence[str]
) -> tuple[SetPair, list[Finding], list[NotChecked]]:
    """Only `names` and their repeats; what is wrong with those that a side lacks; and the rest."""
    ours, theirs = set(sets.baseline.names), set(sets.candidate.names)
    wanted = [name for name in names_in(sets) if name in names or first_occurrence(name) in names]
    findings = [
        _absent(name, name in ours, name in theirs)
        for name in dict.fromkeys([*names, *wanted])
        if not (name in ours and name in theirs)
    ]
    kept = ours & theirs & set(wanted)
    others = [name for name in names_in(sets) if name not in wanted]
    left_out = [NotChecked(some(others), "not among the names asked for")] if others else []
    return SetPair(_only(kept, sets.baseline), _only(kept, sets.candidate)), findings, left_out


def _absent(name: str, in_baseline: bool, in_candidate: bool) -> Finding:
    if in_baseline:
        return fail(
            "missing_tensor", f"{name} is in the baseline but not in the candidate", name=name
        )
    if in_candidate:
        return fail(
            "extra_tensor", f"{name} is in the candidate but not in the baseline", name=name
        )
    return blocked("missing", f"{name} is on neither side", "check its spelling", name=name)


def _only(names: set[str], content: TensorSet) -> TensorSet:
    tables = {key: getattr(content, key) for key in ("tensors", "values", "unreadable")}
    kept = {key: {n: x for n, x in table.items() if n in names} for key, table in tables.items()}
    return replace(content, metadata={}, **kept)
