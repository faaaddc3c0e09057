"""Which tensor files of two sides stand against each other. It goes by names, so it is cheap."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.checks.job import Job, Side
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.steps import with_step_moved
from parity_cli.readers.case import PHASE_FOLDERS, STARTING_FOLDERS, is_case
from parity_cli.readers.tensors import TensorFiles, TensorItem, find_tensor_files, step_in_name

NESTED = "a nested checkpoint, which --values compares"
_RESULT = lazy_regex("final|last|latest|best", re.IGNORECASE)
TRAINING_STATE = lazy_regex(r"(.*/)?(optim|sched|scaler|rng_state|random_states)[^/]*")
_NO_WEIGHTS = lazy_regex(
    r"(^|[/_.-])(ema|taps?|traces?|goldens?|train(er|ing)?_state|data_?loader|sampler)(?![a-z])"
    r"|\.np[yz]$"
)
_ARRAYS = (".npz", ".npy")
_FORMAT_SUFFIX = lazy_regex(r"\.(safetensors|pt|pth|bin|ckpt|npz|msgpack)(\.index\.json)?$")


class Match(Struct, frozen=True):
    """One item of each side, or of only one."""

    name: str  # the baseline's path; empty for the weights, or a side that is a file
    baseline: TensorItem | None
    candidate: TensorItem | None
    weights: bool = False
    # One side's further copies of these weights, each against the other side's weights.
    copies: tuple["Match", ...] = ()


class Matching(Struct):
    matches: list[Match] = []
    not_checked: dict[str, str] = {}  # path -> reason
    unread: list[str] = []  # weights that nothing else stands for

    def select(self, *, weights: bool) -> list[Match]:
        return [match for match in self.matches if match.weights == weights]

    def include(self, path: str, inner: "Matching", offset: int = 0) -> None:
        """Add what was matched in a nested checkpoint, all of which is saved state."""

        def moved(item: TensorItem | None, folder: str = path) -> TensorItem | None:
            return item and replace(item, name=f"{folder}/{item.name}".removesuffix("/."))

        theirs = with_step_moved(path, -offset)

        def inside(match: Match) -> Match:
            name, copies = f"{path}/{match.name}".rstrip("/"), tuple(map(inside, match.copies))
            return Match(name, moved(match.baseline), moved(match.candidate, theirs), True, copies)

        self.matches += map(inside, inner.matches)
        self.unread += [f"{path}/{name}" for name in inner.unread]
        self.not_checked |= {f"{path}/{name}": why for name, why in inner.not_checked.items()}


def presence_of(matches: Sequence[Match]) -> tuple[bool, bool]:
    return any(m.baseline for m in matches), any(m.candidate for m in matches)


def nested_paths(job: Job) -> list[str]:
    baseline, candidate = (s.load(find_tensor_files).nested for s in (job.baseline, job.candidate))
    return list(baseline | candidate)


def match_sides(job: Job, *, for_weights: bool = True) -> Matching:
    """Without `for_weights`, the command is content with any tensors."""
    found = _unclaimed(job, job.baseline), _unclaimed(job, job.candidate)
    found = _latest_against_single(*found, offset=job.terms.timeline.offset)
    is_file = not job.baseline.location.is_dir(), not job.candidate.location.is_dir()
    if any(is_file):
        matching = _match_file(job, found, is_file)
        matching.not_checked |= _not_checked(found, nested="the other side is a single file")
    else:
        nested = wants_nested(job, for_weights=for_weights)
        matching = _match_folders(*found, nested=nested, offset=job.terms.timeline.offset)
    if job.options.weights_only:
        _keep_weights(matching)
    ignored = {m.name for m in matching.matches if m.name and _is_ignored(job, m)}
    ignored |= {path for path in matching.unread if is_ignored_path(job, path)}
    matching.unread = [path for path in dict.fromkeys(matching.unread) if path not in ignored]
    matching.not_checked |= dict.fromkeys(sorted(ignored), "ignored")
    matching.matches = [match for match in matching.matches if match.name not in ignored]
    return matching


def latest_of(root: TensorFiles) -> TensorFiles:
    """The root's latest checkpoint, with all else in the root listed as not checked."""
    found = find_tensor_files(root.nested[root.latest or ""])
    rest = [path for path in (*root.nested, *root.parts, *root.others) if path != root.latest]
    reason = f"outside {root.latest}, the latest checkpoint"
    found.not_checked |= root.not_checked | dict.fromkeys(rest, reason)
    return found


def _latest_against_single(
    ours: TensorFiles, theirs: TensorFiles, *, offset: int
) -> tuple[TensorFiles, TensorFiles]:
    """Two roots pair their checkpoints by name, unless each has one, and no step parts them."""
    if ours.latest and theirs.latest:
        steps = {step_in_name(ours.latest), step_in_name(with_step_moved(theirs.latest, offset))}
        are_single = len(ours.nested) == len(theirs.nested) == 1 and len(steps - {None}) < 2
        are_bare = not (ours.items or theirs.items)
        if are_single and are_bare and ours.latest != theirs.latest:
            return latest_of(ours), latest_of(theirs)
    elif ours.latest and _is_single(theirs):
        return latest_of(ours), theirs
    elif theirs.latest and _is_single(ours):
        return ours, latest_of(theirs)
    return ours, theirs


def _is_single(side: TensorFiles) -> bool:
    return side.weights is not None or (len(side.items) == 1 and not side.nested)


def _keep_weights(matching: Matching) -> None:
    """Any file may hold a further part of the model, unless its name says otherwise."""
    matches = [match for match in matching.matches if not TRAINING_STATE.fullmatch(match.name)]
    kept = [match for match in matches if not _NO_WEIGHTS.search(match.name)]
    kept = kept if any(match.weights for match in kept) else matches
    rest = [match.name for match in matching.matches if match not in kept]
    matching.not_checked |= dict.fromkeys(rest, "not weights, with --weights-only")
    matching.matches = [replace(match, weights=True) for match in kept]


def _unclaimed(job: Job, side: Side) -> TensorFiles:
    found, taken = side.load(find_tensor_files), job.taken
    others = {name: item for name, item in found.others.items() if item.location not in taken}
    return replace(found, others=others)


def wants_nested(job: Job, *, for_weights: bool = True) -> bool:
    """Without --values too, where they are the only weights and no curves speak for the runs."""
    if job.options.values:
        return True
    found = [side.load(find_tensor_files) for side in (job.baseline, job.candidate)]
    nested = [path for side in found for path in side.nested]
    if not nested or is_case(job.baseline.location) or is_case(job.candidate.location):
        return False
    if not for_weights:
        return all(side.nested and not side.items for side in found)
    parts_suffice = not any(map(_RESULT.search, nested))
    has_own = any(side.weights or (side.parts and parts_suffice) for side in found)
    return not (has_own or rests_on_curves(job))


def rests_on_curves(job: Job) -> bool:
    """Whether the verdict has curves to rest on, and nobody asked for the weights."""
    only = job.options.only
    asked_for = job.alone or job.options.values or job.options.weights_only or "checkpoints" in only
    if asked_for or "checkpoints" in job.terms.policy.required:
        return False
    compared = "curves" not in job.options.skip and (not only or "curves" in only)
    from parity_cli.readers.runs import has_curves

    return compared and job.baseline.load(has_curves) and job.candidate.load(has_curves)


def _not_checked(found: Sequence[TensorFiles], *, nested: str | None) -> dict[str, str]:
    """`nested` is why the nested checkpoints are left out, if they are."""
    left_out = {path: reason for side in found for path, reason in side.not_checked.items()}
    return left_out | {path: nested for side in found for path in side.nested if nested}


def is_ignored_path(job: Job, path: str) -> bool:
    """By itself, or by a folder above it."""
    return any(map(job.terms.ignores, accumulate(path.split("/"), "{}/{}".format)))


def _is_ignored(job: Job, match: Match) -> bool:
    files = (item.name for item in (match.baseline, match.candidate) if item)
    return is_ignored_path(job, match.name) or any(map(job.terms.ignores, files))


def _with_copies(match: Match, baseline: TensorFiles, candidate: TensorFiles) -> Match:
    """Copies that both sides have are compared with each other instead."""

    def copies(item: TensorItem | None, side: TensorFiles, other: TensorFiles) -> list[TensorItem]:
        shared = side.spare.keys() & other.spare.keys()
        if item is None or item.name in shared:
            return []
        folder = item.name.rpartition("/")[0]
        first = side.parts.get(folder) if folder else side.weights
        held = [first, *(c for c in side.spare.values() if c.name.rpartition("/")[0] == folder)]
        return [c for c in held if c and item in held and c != item and c.name not in shared]

    ours, theirs = match.baseline, match.candidate
    found = [Match(c.name, c, theirs) for c in copies(ours, baseline, candidate)]
    found += [Match(c.name, ours, c) for c in copies(theirs, candidate, baseline)]
    return replace(match, copies=tuple(found)) if found else match


def _match_file(job: Job, found: Sequence[TensorFiles], is_file: Sequence[bool]) -> Matching:
    """A named file stands against the other file, or a folder's namesake, weights or only item."""
    names = [
        side.weights.name for side, f in zip(found, is_file, strict=True) if f and side.weights
    ]
    if not names:
        return Matching()
    chosen, matching = [], Matching()
    for side in found:
        items = [*side.items, *side.spare.values()]
        only = items[0] if len(items) == 1 else None
        item = next((item for item in items if item.name in names), side.weights or only)
        chosen.append(item)
        left = [other.name for other in items if other is not item]
        matching.not_checked |= dict.fromkeys(left, "the other side is a single file")
    wanted = (*job.options.only, *(["tensors"] if job.options.gates else []))
    weights = not all(item.name.endswith(_ARRAYS) for item in chosen if item)
    if ("tensors" in wanted) != ("checkpoints" in wanted):
        weights = "checkpoints" in wanted
    matching.matches.append(_with_copies(Match("", chosen[0], chosen[1], weights), *found))
    return matching


def _match_folders(
    baseline: TensorFiles, candidate: TensorFiles, *, nested: bool, offset: int = 0
) -> Matching:
    if offset:
        others = {
            with_step_moved(path, offset, baseline.others): item
            for path, item in candidate.others.items()
        }
        inner = {
            with_step_moved(path, offset, baseline.nested): item
            for path, item in candidate.nested.items()
        }
        candidate = replace(candidate, others=others, nested=inner)
    matching = _match_own(baseline, candidate)
    matching.matches = [_with_copies(match, baseline, candidate) for match in matching.matches]
    matching.unread = [*baseline.unread, *candidate.unread, *baseline.suspects, *candidate.suspects]
    reason = None if nested else NESTED
    matching.not_checked |= _not_checked((baseline, candidate), nested=reason)
    for path in baseline.nested | candidate.nested if nested else ():
        folders = baseline.nested.get(path), candidate.nested.get(path)
        if None in folders and path.partition("/")[0] in (*PHASE_FOLDERS, *STARTING_FOLDERS):
            matching.not_checked[path] = "a checkpoint that only one side started from"
            continue
        found = (find_tensor_files(folder) if folder else TensorFiles() for folder in folders)
        matching.include(path, _match_folders(*found, nested=True), offset)
    return matching


def _match_own(baseline: TensorFiles, candidate: TensorFiles) -> Matching:
    matching = Matching()
    for name, item in (baseline.spare | candidate.spare).items():
        if name in baseline.spare and name in candidate.spare:
            matching.matches.append(Match(name, baseline.spare[name], item, weights=True))
        else:
            matching.not_checked[name] = "the weights again, on one side only"
    b, c = baseline.items, candidate.items
    has_weights = bool(baseline.weights or candidate.weights)
    if len(b) == len(c) == 1 and (has_weights or not _numbered_apart(b[0].name, c[0].name)):
        weights = has_weights or bool(baseline.parts or candidate.parts)
        matching.matches.insert(0, Match("" if has_weights else b[0].name, b[0], c[0], weights))
        return matching
    if has_weights:
        matching.matches.insert(0, Match("", baseline.weights, candidate.weights, weights=True))
    matching.matches += [
        Match(path, baseline.parts.get(path), candidate.parts.get(path), weights=True)
        for path in baseline.parts | candidate.parts
    ]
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
            spare[_FORMAT_SUFFIX.sub("", name)].append(name)
    matches = []
    for name, item in baseline.items():
        namesakes = [name] if name in candidate else spare[_FORMAT_SUFFIX.sub("", name)]
        matches.append(Match(name, item, candidate[namesakes.pop()] if namesakes else None))
    return matches + [Match(n, None, candidate[n]) for names in spare.values() for n in names]
