"""Choosing a run, and the reader for its format."""

import re

from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import LOSS
from parity_cli.model.source import Location
from parity_cli.model.wording import some
from parity_cli.readers.curves.assembly import matching_runs, several_runs
from parity_cli.readers.curves.discovery import METRICS_FILES, Source, find_curves, other_files
from parity_cli.readers.curves.format import Kind, Sample
from parity_cli.readers.curves.formats import console
from parity_cli.readers.curves.header import NUMBER
from parity_cli.readers.curves.names import RUN_SEPARATOR
from parity_cli.readers.curves.registry import FORMATS, format_of
from parity_cli.readers.curves.same_run import losses_differ
from parity_cli.readers.curves.tabular import Tabular
from parity_cli.readers.curves.wanted import Wanted

_RANK = re.compile(r"rank[-_]?(\d{1,9})")


def read_chosen_run(
    location: Location, run: str | None, pattern: str | None, wanted: Wanted = None
) -> CurveSet:
    regex = None if pattern is None else console.compile_pattern(pattern)
    if not location.is_dir():
        return _read_file(location, run, regex, wanted)
    if regex and (matched := _read_matching_log(location, run, regex)):
        return matched
    sources = find_curves(location)
    if not sources:
        raise _nothing_found(location)
    return _read_preferred(location, sources, run, wanted)


def _read_file(
    file: Location, run: str | None, regex: re.Pattern[str] | None = None, wanted: Wanted = None
) -> CurveSet:
    sample = Sample(file)
    if regex and not sample.binary and (matched := _by_pattern(file, run, regex)):
        return matched
    # One pattern serves both sides, and the other side may be in a known format.
    known = format_of(sample) if file.size() else None
    if known is None and regex:
        problem, advice = "no line matches --pattern", "try the pattern on one line of the log"
        raise EvidenceError(file, problem, advice, code="unknown_format")
    if known is None:
        from parity_cli.readers.curves.logs.finding import read_any_figures

        log = Tabular(file, console.FORMAT.name, run)
        if file.size() and not sample.binary and (figures := read_any_figures(log)):
            return figures
        raise _unknown_format(sample)
    found = known.read(Tabular(file, known.name, run, wanted=wanted))
    return _noted(found, f"no line matches --pattern; read as {found.format}") if regex else found


def _by_pattern(file: Location, run: str | None, regex: re.Pattern[str]) -> CurveSet | None:
    return console.read_by_pattern(Tabular(file, "log read by --pattern", run), regex)


def _read_matching_log(
    folder: Location, run: str | None, regex: re.Pattern[str]
) -> CurveSet | None:
    logs = {
        source.name: found
        for source in other_files(folder)
        if (found := _by_pattern(source.location, None, regex))
    }
    named = matching_runs(list(logs), run) if run else []
    chosen = named or list(logs)
    if len(chosen) > 1:
        raise several_runs(folder, chosen)
    if chosen and run and not named:  # it may name a rank within the log
        return _by_pattern(folder / chosen[0], run, regex)
    return replace(logs[chosen[0]], run=chosen[0] if named else None) if chosen else None


def _read_preferred(
    folder: Location, sources: list[Source], run: str | None, wanted: Wanted
) -> CurveSet:
    """The first kind of source wins. Several of that kind, or of other runs, need --run."""
    every, asked = sources, run
    if run is not None and (named := matching_runs([source.name for source in every], run)):
        sources, run = [source for source in sources if source.name in named], None
    preferred = [source for source in sources if source.preference == sources[0].preference]
    if len(preferred) > 1 and run is None and sources[0].kind is Kind.OTHER_FILE:
        merits = list(map(_merit, preferred))
        preferred = [s for s, merit in zip(preferred, merits, strict=True) if merit == max(merits)]
    if asked is None and (by_rank := _by_rank(preferred)):
        return _read_ranks(folder, by_rank, wanted)
    if len(preferred) > 1:
        raise several_runs(folder, [source.name for source in preferred], run)
    source = preferred[0]
    found = _read_source(source, run, wanted)
    if asked is not None and run is None:
        found = replace(found, run=source.name)
    elif run is not None and found.run is None and source.folder != folder:
        raise several_runs(folder, [s.name for s in every], run)
    lesser = (s for s in sources if s.preference > source.preference)
    if rivals := [s.name for s in lesser if _is_another_run(s, source, found)]:
        raise several_runs(folder, [source.name, *rivals])
    if source.kind is Kind.CHECKPOINT_STATE:
        found = _noted(found, f"read {source.name}; steps after that checkpoint are not in it")
    elif others := [s.name for s in every if s is not source and _is_worth_naming(s, found)]:
        found = _noted(found, f"read {source.name}, and not {some(others)}; --run chooses")
    if source.folder != folder and (logs := _logs_passed_over(folder, every)):
        found = _noted(
            found, f"read {source.name}, and not {some(logs)}; name a file to compare it"
        )
    return found


def _logs_passed_over(folder: Location, sources: list[Source]) -> list[str]:
    searched = {source.name for source in sources}
    return [s.name for s in other_files(folder) if s.folder == folder and s.name not in searched]


def _by_rank(sources: list[Source]) -> dict[str, Source]:
    """Several sources whose paths differ only in the number of a rank."""
    ranks = {f"rank{int(at[1])}": s for s in sources if (at := _RANK.search(s.name))}
    alike = len({_RANK.sub("", source.name) for source in sources}) == 1
    return ranks if alike and len(ranks) == len(sources) > 1 else {}


def _read_ranks(folder: Location, sources: dict[str, Source], wanted: Wanted) -> CurveSet:
    ranks = {rank: _read_source(source, None, wanted) for rank, source in sources.items()}
    if any(own.runs or own.input_hashes for own in ranks.values()):
        raise several_runs(folder, [source.name for source in sources.values()])
    curves = {
        (name := rank + RUN_SEPARATOR + key): replace(curve, key=name)
        for rank, own in ranks.items()
        for key, curve in own.curves.items()
    }
    return CurveSet(
        str(folder),
        next(iter(ranks.values())).format,
        curves,
        problems=[problem for own in ranks.values() for problem in own.problems],
        runs=list(ranks),
        ranks=ranks,
    )


def _is_another_run(other: Source, source: Source, found: CurveSet) -> bool:
    if other.folder == source.folder:
        return False
    try:
        return losses_differ(found, _read_source(other, None, ()))
    except EvidenceError:  # it is named in a note, and has no part in the verdict
        return False


def _is_worth_naming(other: Source, found: CurveSet) -> bool:
    """A checkpoint's state only repeats the run, unless it was saved after the last step read."""
    last = max(int(curve.steps[-1]) for curve in found.curves.values())
    return other.saved_at is None or other.saved_at > last


def _merit(source: Source) -> tuple[bool, bool]:
    """Whether it may hold a loss, and in a form that need not be inferred."""
    try:
        found = _read_source(source, None, ())
    except EvidenceError as error:
        return error.code != "no_curves", True
    return bool(found.keys_for(LOSS)), found.format != console.FORMAT.name


def _read_source(source: Source, run: str | None, wanted: Wanted) -> CurveSet:
    if source.format and source.location.is_dir():
        return source.format.read(Tabular(source.location, source.format.name, run, wanted=wanted))
    return _read_file(source.location, run, wanted=wanted)


def _noted(found: CurveSet, note: str) -> CurveSet:
    return replace(found, notes=[*found.notes, note])


def _nothing_found(folder: Location) -> EvidenceError:
    held = some([child.name for child in folder.children()]) or "nothing"
    return EvidenceError(
        folder,
        f"holds no curves (it holds {held})",
        f"name the file itself; in a directory parity looks for trainer_state.json, "
        f"{', '.join(METRICS_FILES)}, TensorBoard events, .wandb files, MLflow metrics and logs",
        code="missing",
    )


def _unknown_format(sample: Sample) -> EvidenceError:
    if not sample.file.size():
        seen = "the file is empty"
    elif sample.binary:
        seen = f"it is binary, and starts with {sample.start[:12]!r}"
    else:
        text = sample.text.strip()
        what = "text, and starts with" if "\n" in text else "a single line,"
        seen = f"it is {what} {text[:80]!r}" if text else "the file is blank"
        if text and all(map(NUMBER.fullmatch, re.split(r"[\s;,]+", text.partition("\n")[0]))):
            seen += "; columns of numbers need a header row, such as step,loss"
    return EvidenceError(
        sample.file,
        f"holds no curves in a known format: {seen}",
        f"give one of these: {', '.join(known.name for known in FORMATS)}. For any other log, "
        r"name its fields with --pattern 'step (?P<step>\d+) loss (?P<loss>\S+)'",
        code="unknown_format",
    )
