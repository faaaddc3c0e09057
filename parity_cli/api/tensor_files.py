"""Which tensor files of two sides stand against each other, and comparing them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from parity_cli.api.job import Job, Outcome, Side
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.report import NotChecked
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers.tensors import TensorFiles, TensorItem, find_tensor_files, read_tensors

if TYPE_CHECKING:
    from parity_cli.checks.tensors.limits import Gate

_TRAINING_STATE = re.compile(r"(.*/)?(optim|sched|scaler|rng_state|random_states)[^/]*")
_ARRAYS = (".npz", ".npy")


@dataclass(frozen=True)
class Match:
    """One item of each side, or of only one."""

    name: str  # the baseline's path; empty for the weights, or a side that is a file
    baseline: TensorItem | None
    candidate: TensorItem | None
    weights: bool = False


@dataclass
class Matching:
    matches: list[Match] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # path -> reason

    def select(self, *, weights: bool) -> list[Match]:
        return [match for match in self.matches if match.weights == weights]


def presence_of(matches: Sequence[Match]) -> tuple[bool, bool]:
    return any(m.baseline for m in matches), any(m.candidate for m in matches)


def match_sides(job: Job) -> Matching:
    found = job.baseline.load(find_tensor_files), job.candidate.load(find_tensor_files)
    is_file = not job.baseline.location.is_dir(), not job.candidate.location.is_dir()
    matching = _match_file(job, found, is_file) if any(is_file) else match_folders(*found)
    for side in found:
        matching.not_checked |= side.not_checked
        if not job.options.values:
            matching.not_checked |= dict.fromkeys(side.nested, "a nested checkpoint")
    ignored = [m for m in matching.matches if m.name and job.terms.ignores(m.name)]
    matching.not_checked |= {match.name: "ignored" for match in ignored}
    matching.matches = [match for match in matching.matches if match not in ignored]
    return matching


def _items(found: TensorFiles) -> list[TensorItem]:
    return [*filter(None, [found.weights]), *found.others.values()]


def _match_file(job: Job, found: Sequence[TensorFiles], is_file: Sequence[bool]) -> Matching:
    """A named file stands against the other file, or a folder's namesake, weights or only item."""
    names = [
        side.weights.name for side, f in zip(found, is_file, strict=True) if f and side.weights
    ]
    if not names:
        return Matching()
    chosen, matching = [], Matching()
    for side in found:
        items = [*_items(side), *side.spare.values()]
        only = items[0] if len(items) == 1 else None
        item = next((item for item in items if item.name in names), side.weights or only)
        chosen.append(item)
        left = [other.name for other in items if other is not item]
        matching.not_checked |= dict.fromkeys(left, "the other side is a single file")
    wanted = (*job.options.only, *(["tensors"] if job.options.gates else []))
    weights = not all(item.name.endswith(_ARRAYS) for item in chosen if item)
    if ("tensors" in wanted) != ("checkpoints" in wanted):
        weights = "checkpoints" in wanted
    matching.matches.append(Match("", chosen[0], chosen[1], weights))
    return matching


def match_folders(baseline: TensorFiles, candidate: TensorFiles) -> Matching:
    matching = Matching()
    for name, item in (baseline.spare | candidate.spare).items():
        if name in baseline.spare and name in candidate.spare:
            matching.matches.append(Match(name, baseline.spare[name], item, weights=True))
        else:
            matching.not_checked[name] = "the weights again, on one side only"
    b, c = _items(baseline), _items(candidate)
    has_weights = bool(baseline.weights or candidate.weights)
    if len(b) == len(c) == 1 and (has_weights or not _numbered_apart(b[0].name, c[0].name)):
        matching.matches.insert(0, Match("" if has_weights else b[0].name, b[0], c[0], has_weights))
        return matching
    if has_weights:
        matching.matches.insert(0, Match("", baseline.weights, candidate.weights, weights=True))
    matching.matches += _match_by_name(baseline.others, candidate.others)
    return matching


def _numbered_apart(*names: str) -> bool:
    """Whether the names tell of different steps or ranks."""
    first, second = (re.findall(r"(?:step|rank|iter|epoch)\D?(\d+)", name) for name in names)
    return first != second


def _match_by_name(
    baseline: dict[str, TensorItem], candidate: dict[str, TensorItem]
) -> list[Match]:
    """By the whole name, or else across formats: step1.npz and step1.safetensors."""
    spare = defaultdict(list)
    for name in candidate:
        if name not in baseline:
            spare[name.rpartition(".")[0]].append(name)
    matches = []
    for name, item in baseline.items():
        namesakes = [name] if name in candidate else spare[name.rpartition(".")[0]]
        matches.append(Match(name, item, candidate[namesakes.pop()] if namesakes else None))
    return matches + [Match(n, None, candidate[n]) for names in spare.values() for n in names]


def read_item(_: Location, item: TensorItem) -> TensorSet:
    """For `Side.load`."""
    return item.read()


def run_alone(job: Job, check: str, gate: "Gate | None" = None) -> Outcome:
    """A check that was asked for by name takes every tensor file, or says why there is none."""
    matching = match_sides(job)
    for side in (job.baseline, job.candidate):
        if not _items(side.load(find_tensor_files)):
            side.load(read_tensors)  # raises, with the reason
    return compare_matches(job, check, matching.matches, matching.not_checked, gate)


def compare_matches(
    job: Job,
    check: str,
    matches: Sequence[Match],
    not_checked: dict[str, str],
    gate: "Gate | None" = None,
) -> Outcome:
    from parity_cli.api.tensor_engine import compare_sets
    from parity_cli.checks.tensors.evidence import SetPair

    sets, findings, notes = [], [], []
    for match in matches:
        if match.baseline is None or match.candidate is None:
            findings.append(_one_sided(job, match))
            continue
        baseline = _read(job.baseline, match.baseline, findings)
        candidate = _read(job.candidate, match.candidate, findings)
        if baseline is not None and candidate is not None:
            sets.append(
                SetPair(baseline, candidate, match.name, _is_saved_state(job, check, match))
            )
        if match.name and match.baseline.name != match.candidate.name:
            notes.append(f"{match.baseline.name} was paired with {match.candidate.name}")
    return compare_sets(
        sets,
        job.terms,
        job.options,
        check=check,
        alone=job.alone,
        gate=gate,
        findings=findings,
        not_checked=[NotChecked(*entry) for entry in not_checked.items()],
        notes=notes,
    )


def _is_saved_state(job: Job, check: str, match: Match) -> bool:
    in_folder = match.weights and job.baseline.location.is_dir()
    lone = check == "checkpoints" and (match.weights or not match.name)
    return in_folder or lone or _TRAINING_STATE.fullmatch(match.name) is not None


def _read(side: Side, item: TensorItem, findings: list[Finding]) -> TensorSet | None:
    try:
        return side.load(read_item, item)
    except EvidenceError as error:
        findings.append(unreadable(error))
        return None


def _one_sided(job: Job, match: Match) -> Finding:
    role, side = ("candidate", job.candidate) if match.baseline else ("baseline", job.baseline)
    if match.name:
        message = f"the {role} {side.location} has no {match.name}, but the other side has"
        advice = f"add it, or leave it out with --ignore {match.name!r}"
    else:
        held = [item.name for item in _items(side.load(find_tensor_files))]
        message = f"the {role} {side.location} has no weights" + (
            f", only {some(held)}" if held else ""
        )
        advice = "name the file or the checkpoint itself"
    return blocked("missing", message, advice, file=str(side.location / match.name))


def describe_items(side: Side, items: dict[str, TensorItem]) -> dict[str, object]:
    """The keys of `parity inspect`. `items` maps the prefix of each one's names to it."""
    tensors, values, files = {}, {}, {}
    notes: list[str] = []
    problems: list[EvidenceError] = []
    for prefix, item in items.items():
        try:
            content = side.load(read_item, item)
        except EvidenceError as error:
            problems.append(error)
            continue
        for name, tensor in content.tensors.items():
            tensors[prefix + name] = {"shape": list(tensor.shape), "dtype": tensor.dtype}
        values |= {prefix + name: type(value).__name__ for name, value in content.values.items()}
        count = len(content.tensors)
        files[item.name] = {"format": content.format, "tensors": count, "step": content.step}
        notes += content.notes
        problems += [*content.problems, *content.unreadable.values()]
    found = {"tensors": tensors, "values": values, "tensor_files": files}
    return {key: part for key, part in found.items() if part} | {
        "notes": notes,
        "problems": problems,
    }
