"""Which tensor files of two sides stand against each other. It goes by names, so it is cheap."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from parity_cli.api.job import Job
from parity_cli.readers.tensors import TensorFiles, TensorItem, find_tensor_files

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


def items_of(found: TensorFiles) -> list[TensorItem]:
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
        items = [*items_of(side), *side.spare.values()]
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
    b, c = items_of(baseline), items_of(candidate)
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
