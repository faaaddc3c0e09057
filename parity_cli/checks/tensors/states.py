"""Making two checkpoints comparable: what depends on a layout is set aside where those differ."""

from collections.abc import Collection

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.pairing import Pairing
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import blocked
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.names import unwrapped
from parity_cli.model.report import NotChecked
from parity_cli.model.saved_state import TRAINING_COPY, SavedState
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.model.wording import count, some
from parity_cli.numerics.views import narrow
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

# What trainers keep for each rank, under whatever format.
_PER_RANK = lazy_regex(
    r"(^|\.)((\w+_)?(rng(_?states?)?|random_?states?)|ntokens_seen|dp_rank_\d+|(data_?loader\.)?world_size)"
    r"([./ ]|$)"
)


def comparable(sets: SetPair, terms: Terms, options: Options, pairing: Pairing) -> SetPair:
    """What it leaves out or finds is added to `pairing`."""
    if options.weights_only:
        from parity_cli.checks.tensors.weights_only import only_weights

        sets, left_out, notes = only_weights(sets)
        pairing.not_checked += left_out
        pairing.notes += notes
    elif (sets.baseline.state.weights is None) != (sets.candidate.state.weights is None):
        pairing.notes.append("all saved state was compared; --weights-only compares just the model")
    ours, theirs = sets.baseline, sets.candidate
    is_plain = ours.state == theirs.state == SavedState()
    if is_plain and not (sets.saved_state and options.topology == "cross"):
        return sets
    sides = _without_layout_state(ours, theirs, options, pairing)
    sides = _without_unjoined(*sides, terms, pairing)
    ours, theirs = _with_copies_paired(*sides, pairing), _with_copies_paired(*sides[::-1], pairing)
    ours, theirs = _unpadded(ours, theirs, pairing), _unpadded(theirs, ours, pairing)
    if ours.state.open_ended and theirs.state.open_ended:
        reason = "neither side's files count their ranks, so both may have lost the last"
        pairing.not_checked.append(NotChecked("that no shard is missing", reason))
    return replace(
        sets, baseline=_if_cut_short(ours, theirs), candidate=_if_cut_short(theirs, ours)
    )


def layouts_differ(ours: SavedState, theirs: SavedState, options: Options) -> bool:
    return options.topology == "cross" if options.topology else ours.layout != theirs.layout


def _without(content: TensorSet, names: Collection[str]) -> TensorSet:
    if not names:
        return content
    return replace(
        content,
        tensors={name: leaf for name, leaf in content.tensors.items() if name not in names},
        values={name: leaf for name, leaf in content.values.items() if name not in names},
        unreadable={name: leaf for name, leaf in content.unreadable.items() if name not in names},
    )


def _changes(ours: dict[str, object], theirs: dict[str, object]) -> str:
    changed = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    shown = (key if key == "chunks" else f"{key} {ours[key]} and {theirs[key]}" for key in changed)
    return f" ({', '.join(shown)})" if changed else ""


def _without_layout_state(
    ours: TensorSet, theirs: TensorSet, options: Options, pairing: Pairing
) -> tuple[TensorSet, TensorSet]:
    if not layouts_differ(ours.state, theirs.state, options):
        return ours, theirs
    names = {
        name: None
        for side in (ours, theirs)
        for name in side.names
        if name in side.state.per_rank or (_PER_RANK.search(name) and not _is_weight(name, side))
    }
    changes = _changes(ours.state.layout, theirs.state.layout)
    if changes and (names or ours.state.weights is not None):
        pairing.notes.append(f"the layouts differ{changes}")
    if names:
        reason = "each rank's own, or the layout's, and the layouts differ"
        pairing.not_checked.append(NotChecked(some(list(names), 3), reason))
    return _without(ours, names), _without(theirs, names)


def _is_weight(name: str, side: TensorSet) -> bool:
    is_float = name in side.tensors and "float" in side.tensors[name].dtype
    return name in (side.state.weights or ()) or is_float


def _without_unjoined(
    ours: TensorSet, theirs: TensorSet, terms: Terms, pairing: Pairing
) -> tuple[TensorSet, TensorSet]:
    """Parts that could not be made whole stand only against parts that were cut alike."""
    names = {
        name for name in ours.state.unjoined | theirs.state.unjoined if not terms.ignores(name)
    }
    if not names or ours.state.cut_by == theirs.state.cut_by:
        return ours, theirs
    holder = ours if names & ours.state.unjoined else theirs
    message = (
        f"{holder.label} holds parts that parity cannot make whole, and the other side is cut "
        f"differently{_changes(ours.state.cut_by, theirs.state.cut_by)}: {some(sorted(names), 3)}"
    )
    advice = "compare checkpoints of one layout, or save them whole"
    if names.isdisjoint((ours.state.weights or set()) | (theirs.state.weights or set())):
        advice += "; --weights-only gives a verdict that says nothing of these"
    pairing.findings.append(blocked("unsupported", message, advice, file=holder.label))
    # What the other side holds whole is among these parts, so it has no partner either.
    ours, theirs = _without(ours, names), _without(theirs, names)
    lone = set(ours.names) ^ set(theirs.names)
    return _without(ours, lone), _without(theirs, lone)


def _with_copies_paired(side: TensorSet, other: TensorSet, pairing: Pairing) -> TensorSet:
    """A training copy stands against the other's; failing that, against weights of its dtype."""
    tensors, lone = dict(side.tensors), []
    for name, copy in other.tensors.items():
        if name.endswith(TRAINING_COPY) and name not in side.tensors:
            weight = side.tensors.get(name.removesuffix(TRAINING_COPY))
            if weight and (weight.dtype, weight.shape) == (copy.dtype, copy.shape):
                tensors[name] = weight
    for name, copy in side.tensors.items():
        if name.endswith(TRAINING_COPY) and name not in other.tensors:
            weight = other.tensors.get(name.removesuffix(TRAINING_COPY))
            if not weight or (weight.dtype, weight.shape) != (copy.dtype, copy.shape):
                lone.append(name)
                del tensors[name]
    if lone:
        reason = "the other side has no such copy beside its weights"
        pairing.not_checked.append(NotChecked(some(lone, 3), reason))
    return replace(side, tensors=tensors)


def _unpadded(side: TensorSet, other: TensorSet, pairing: Pairing) -> TensorSet:
    """Without the rows that only this side has, where either side's settings call them padding."""
    tensors = dict(side.tensors)
    for name in (side.state.padded | other.state.padded).keys() & tensors & other.tensors.keys():
        own, theirs = tensors[name], other.tensors[name]
        if not (own.shape and theirs.shape) or (rows := theirs.shape[0]) >= own.shape[0]:
            continue
        if name in side.state.padded:
            is_padding = rows >= side.state.padded[name].least
        else:
            is_padding = own.shape[0] == other.state.padded[name].stored
        if is_padding:
            tensors[name] = narrow(own, 0, 0, rows)
            last = f"the last {count(own.shape[0] - rows, 'row')} of {name}"
            pairing.not_checked.append(NotChecked(last, "they pad the vocabulary"))
    return replace(side, tensors=tensors)


def _if_cut_short(side: TensorSet, other: TensorSet) -> TensorSet:
    """Where the files do not count their ranks, the other side may show that the last are lost."""
    if not side.state.open_ended:
        return side
    whole = {unwrapped(name): tensor for name, tensor in other.tensors.items()}
    own = {unwrapped(name): name for name in side.names}
    short = [
        name
        for bare, name in own.items()
        if bare in whole and name in side.tensors and _ends_early(side.tensors[name], whole[bare])
    ]
    if not short and not own.keys() < whole.keys():
        return side
    error = EvidenceError(
        side.label,
        "holds less than the other side, as it would without its last shards",
        "copy the files of every rank; if none is missing, the models differ",
        code="missing_rank",
    )
    side = _without(side, short)
    unreadable = side.unreadable | dict.fromkeys(short, error)
    return replace(side, unreadable=unreadable, problems=[*side.problems, error])


def _ends_early(tensor: StoredTensor, whole: StoredTensor) -> bool:
    """Whether it is the first chunks of the whole, as torch would cut that over more ranks."""
    if len(tensor.shape) != len(whole.shape) or tensor.shape == whole.shape or not tensor.pieces:
        return False
    for axis, (size, full) in enumerate(zip(tensor.shape, whole.shape, strict=True)):
        chunk = max(piece.shape[axis] for piece in tensor.pieces)
        ranks = -(-full // chunk)
        if size != full and (size > full or size % chunk or -(-full // ranks) != chunk):
            return False
    return True
