"""Finding the files of log-probabilities, and choosing their keys."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.wording import some
from parity_cli.readers.tensors import is_tensor_file, read_tensors
from parity_cli.terms.options import Options

if TYPE_CHECKING:
    from parity_cli.model.logprobs import Scored
    from parity_cli.readers.logprobs.fields import Fields

_FILE = re.compile(r"(logprobs.*?)\.(jsonl?|ndjson|safetensors|np[yz]|pth?|bin)(\.gz)?")
_FOLDER = "logprobs"  # its tensor files are for the tensors check
_ROWS = lazy_regex(r"([^.].*?)\.(jsonl|ndjson)(\.gz)?")
_LIKE_THEM = lazy_regex(r"(?i)log_?probs")


def _find(location: Location) -> dict[str, list[Location]]:
    """By name without the format's suffix, so that any format pairs with any other."""
    found: dict[str, list[Location]] = {}
    for file in location.children() if location.is_dir() else [location]:
        if (named := _FILE.fullmatch(file.name)) and file.is_file() and not _holds_logits(file):
            found.setdefault(named[1], []).append(file)
        elif file.name == _FOLDER and file.is_dir():
            for inner in file.children():
                if (named := _ROWS.fullmatch(inner.name)) and inner.is_file():
                    found.setdefault(f"{_FOLDER}/{named[1]}", []).append(inner)
    return found


def _holds_logits(file: Location) -> bool:
    """Values over a whole vocabulary are for the tensors check."""
    try:
        tensors = read_tensors(file).tensors.values() if is_tensor_file(file) else ()
    except EvidenceError:
        return False
    return any(tensor.shape[2:] not in ((), (1,)) for tensor in tensors)


def presence(job: Job) -> tuple[bool, bool]:
    if job.options.gates or job.terms.tensors.preset:  # these mean the files as plain tensors
        sides = (side.load(_find).values() for side in job.sides)
        if all(is_tensor_file(file) for found in sides for files in found for file in files):
            return False, False
    return bool(job.baseline.load(_find)), bool(job.candidate.load(_find))


def why_absent(job: Job) -> str | None:
    folders = (side.location for side in job.sides if side.location.is_dir())
    names = {f.name for folder in folders for f in folder.children() if _LIKE_THEM.search(f.name)}
    return f"{some(sorted(names), 3)} was not read as log-probabilities" if names else None


def run(job: Job) -> Outcome:
    from parity_cli.checks.logprobs.judging import compare_sequences
    from parity_cli.readers.logprobs.fields import Fields

    folders = all(side.location.is_dir() for side in job.sides)
    # Beside other checks, --metric is for the curves.
    chooses = job.alone or not folders or set(job.options.only) == {"logprobs"}
    keys = _keys(job.options) if chooses else (None, None)
    pairs = _paired_files(job)
    parts = []
    for name, files in pairs.items():
        ours, theirs = (Fields(file, key) for file, key in zip(files, keys, strict=True))
        streams = _read(files[0], ours), _read(files[1], theirs)
        parts.append((name if len(pairs) > 1 else "", streams, (ours, theirs)))
    result, evidence = compare_sequences(parts, job.terms, job.options.max_kl)
    took = tuple(file for files in pairs.values() for file in files)
    return Outcome(result, evidence, unmet=() if chooses else ("metric",), took=took)


def _keys(options: Options) -> tuple[str | None, str | None]:
    if len(options.metric) > 1 or not all(key for m in options.metric for key in m.split("=", 1)):
        raise UsageError("Log-probabilities take one --metric: a key, or BASE=CAND.")
    keys = options.metric[0].split("=", 1) if options.metric else []
    return (keys[0], keys[-1]) if keys else (None, None)


def _paired_files(job: Job) -> dict[str, tuple[Location, Location]]:
    ours, theirs = (
        side.load(_find) if side.location.is_dir() else {"": [side.location]} for side in job.sides
    )
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    return {
        name: (_one(job.baseline, name, ours), _one(job.candidate, name, theirs))
        for name in (ours | theirs or ["logprobs"])
    }


def _one(side: Side, name: str, found: dict[str, list[Location]]) -> Location:
    files = found.get(name, [])
    if len(files) == 1:
        return files[0]
    advice = "name the two files themselves"
    if files or (found and not name):
        problem = "holds several files of log-probabilities that could be meant"
        raise EvidenceError(side.location, problem, advice, code="ambiguous")
    raise EvidenceError(side.location, f"has no {name or 'logprobs'} file", advice, code="missing")


def _read(file: Location, fields: Fields) -> Iterator[Scored]:
    if is_tensor_file(file):
        from parity_cli.readers.logprobs.arrays import read_array_sequences

        yield from read_array_sequences(read_tensors(file), fields)
    else:
        from parity_cli.readers.logprobs.rows import read_json_sequences

        yield from read_json_sequences(file, fields)


def describe(side: Side, options: Options) -> dict[str, Any]:
    described = {}
    for file in (file for files in side.load(_find).values() for file in files):
        from parity_cli.readers.logprobs.fields import Fields

        fields = Fields(file, _keys(options)[0])
        sizes = [
            len(s.values) if s.mask is None else int(s.mask.sum()) for s in _read(file, fields)
        ]
        described[file.name] = {"key": fields.key, "sequences": len(sizes), "tokens": sum(sizes)}
    return {"logprobs": described} if described else {}
