"""Finding the tensor evidence of a side. It goes by names and first bytes, so it is cheap."""

import re

from msgspec import Struct, structs

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers.case import CHECKPOINT_FOLDERS, PHASE_FOLDERS, is_case
from parity_cli.readers.tensors.formats import (
    FORMATS,
    HF_SHARDS,
    NPY,
    TensorFormat,
    has_tensor_name,
    is_tensor_file,
    read_file,
    read_group,
)
from parity_cli.readers.tensors.latest import last_step_of_manager, named_as_latest
from parity_cli.readers.tensors.shards import as_lone_file
from parity_cli.readers.tensors.tied import with_tied_head
from parity_cli.readers.tensors.unread import (
    LISTED_WEIGHTS,
    OPAQUE,
    UNREAD,
    has_unread_name,
    is_export,
    why_unread,
)

NPY_FOLDER = "*.npy"
_MAX_DEPTH = 6
# In order of preference, where a folder holds its weights more than once.
_WEIGHT_NAMES = [
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"(?!optim).*\.index\.json",
    r"(?!optim).*-\*-of-\d+\.\w+",
    re.escape(HF_SHARDS),
    r"(adapter_model|diffusion_pytorch_model|consolidated|weights)\.safetensors",
    r"(adapter_model|diffusion_pytorch_model|pytorch_model_fsdp)\.bin",
    r"(model|weights|checkpoint|ckpt|state_dict)\.(?!np[yz]$|\d)\w+",
    r"pytorch_model_fsdp_0",
    r"(diffusion_)?flax_model\.msgpack",
]
_CHECKPOINT_FOLDER = lazy_regex(r"(tmp-)?(checkpoint|ckpt|global_step|iter_\d).*")
# Weights in such a folder are those of another time. In any other, they are a part of this model.
_SAVED_APART = lazy_regex(
    r"(^|[/_.-])(checkpoint|ckpt|snapshot|step|iter(ation)?|epoch|best|last|latest|final)s?(?![a-z])"
    r"|(^|/)\d+(/|$)",
    re.IGNORECASE,
)
_TOKENIZER_FILE = lazy_regex(
    r".*tokenizer.*\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)"
    r"|merges\.txt|spiece\.model|sentencepiece.*\.model|chat_template\.\w+"
)
_EXPORT = lazy_regex(r".*\.(gguf|onnx)", re.IGNORECASE)
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".txt", ".log", ".csv", ".md", ".py")


class TensorItem(Struct, frozen=True):
    """Files that are read together, as one TensorSet. Hashable."""

    name: str  # its path in the side
    location: Location
    format: TensorFormat | None = None  # of a group; a single file is known by its content
    members: tuple[str, ...] = ()

    def read(self) -> TensorSet:
        place = self.location
        if self.format:
            content = read_group(self.format, place, self.members)
        else:
            content = as_lone_file(read_file(place), place)
        content = structs.replace(content, folder=place if place.is_dir() else place.parent)
        return with_tied_head(content, place.parent) if _is_whole_model(place.name) else content


class TensorFiles(Struct):
    """What one side holds. Keys are paths in the side."""

    weights: TensorItem | None = None
    # The weights of a component or a rank, such as `unet/` or `rank0/`, by their folder.
    parts: dict[str, TensorItem] = {}
    others: dict[str, TensorItem] = {}  # these pair by name
    # The model's weights again, in a less preferred format. The other side need not have them.
    spare: dict[str, TensorItem] = {}
    nested: dict[str, Location] = {}  # folders of further checkpoints
    not_checked: dict[str, str] = {}  # path -> reason; without `nested`
    folders: list[str] = []  # those that are no further checkpoints
    latest: str | None = None  # the nested checkpoint for which a folder without weights stands

    @property
    def items(self) -> list[TensorItem]:
        """The side's own evidence."""
        return [*filter(None, [self.weights]), *self.parts.values(), *self.others.values()]

    @property
    def unread(self) -> list[str]:
        """Weights in other formats, but for exports of the readable ones, and earlier saves."""
        unread = (path for path, reason in self.not_checked.items() if reason == UNREAD)
        return [path for path in unread if not self.is_beside_the_point(path)]

    @property
    def suspects(self) -> list[str]:
        """Where a side has no tensors, any unknown binary file may be its weights."""
        if self.items or self.nested:
            return []
        return [path for path, reason in self.not_checked.items() if reason == OPAQUE]

    def is_beside_the_point(self, path: str) -> bool:
        folders = [*self.parts, *([""] if self.weights else [])]
        is_earlier = self.weights is not None and _SAVED_APART.search(path.rpartition("/")[0])
        return bool(is_earlier) or is_export(path, folders)


def find_tensor_files(side: Location) -> TensorFiles:
    """A side that is itself a tensor file counts as the weights."""
    if not side.is_dir():
        return TensorFiles(TensorItem(side.name, side) if is_tensor_file(side) else None)
    found = TensorFiles()
    items, folders = _scan(side, "", found.not_checked)
    found.weights = _take_weights(items, found)
    found.others = items
    tag = None if found.weights else named_as_latest(side)
    for folder in folders:
        _descend(folder, folder.name, found, inside_checkpoint=is_case(side) or folder.name == tag)
    if not found.weights:
        _find_latest(side, tag, found)
    _gather_npy(side, found.others)
    _place_exports(found)
    return found


def _find_latest(side: Location, tag: str | None, found: TensorFiles) -> None:
    if tag is None:
        found.latest = last_step_of_manager(found.nested)
    elif tag in found.nested:
        found.latest = tag
    elif _CHECKPOINT_FOLDER.fullmatch(tag) and not any(p.startswith(tag) for p in found.nested):
        found.weights = TensorItem(tag, side / tag)  # reading it reports that it is lost


def read_tensors(location: Location) -> TensorSet:
    """A file of any format, or a folder's weights, or else the one item that it holds."""
    if not location.is_dir():
        return TensorItem(location.name, location).read()
    found = find_tensor_files(location)
    if found.latest:
        return read_tensors(found.nested[found.latest])
    items = [found.weights] if found.weights else found.items
    if len(items) == 1:
        return items[0].read()
    choices = [*found.parts, *found.others, *found.nested]
    raise EvidenceError(
        location,
        f"holds no weights of its own, but {some(choices)}" if choices else "holds no tensor files",
        "name the file or the checkpoint to read",
        code="ambiguous" if choices else "missing",
    )


def _scan(
    folder: Location, prefix: str, not_checked: dict[str, str]
) -> tuple[dict[str, TensorItem], list[Location]]:
    """The items directly in a folder, by file name, and its other subfolders."""
    entries = {
        child.name: child for child in folder.children() if _is_entry(child, prefix, not_checked)
    }
    items: dict[str, TensorItem] = {}
    for known in FORMATS:
        if any(re.fullmatch(known.marks, name) for name in entries):
            for name, members in known.reader.gather(folder, list(entries)).items():
                path = (prefix + name).removesuffix("/.")
                items[name] = TensorItem(path, entries.get(name, folder), known, tuple(members))
            gathered = {member for item in items.values() for member in item.members}
            entries = {name: child for name, child in entries.items() if name not in gathered}
    folders = [child for child in entries.values() if child.is_dir()]
    items |= {n: TensorItem(prefix + n, file) for n, file in entries.items() if not file.is_dir()}
    return dict(sorted(items.items())), folders


def _is_entry(child: Location, prefix: str, not_checked: dict[str, str]) -> bool:
    """Whether it is a tensor file, or a folder that may hold some."""
    name = child.name
    if name.startswith(".") or name == "training_args.bin":
        return any(re.fullmatch(known.marks, name) for known in FORMATS)
    if _TOKENIZER_FILE.fullmatch(name):
        not_checked[prefix + name] = "a tokenizer file"
    elif has_tensor_name(name) or name in LISTED_WEIGHTS or not name.endswith(_TEXT_SUFFIXES):
        try:
            if child.is_dir() or is_tensor_file(child):
                return True
        except EvidenceError as error:
            if error.code != "missing":
                raise
            not_checked[prefix + name] = UNREAD if has_unread_name(name) else "a broken link"
        if prefix + name not in not_checked and (reason := why_unread(child)):
            not_checked[prefix + name] = reason
    return False


def _weights_among(items: dict[str, TensorItem]) -> list[str]:
    patterns = [r"\.", *_WEIGHT_NAMES]
    ranked = [name for pattern in patterns for name in items if re.fullmatch(pattern, name)]
    return [name for name in dict.fromkeys(ranked) if not _EXPORT.fullmatch(name)]


def _take_weights(items: dict[str, TensorItem], found: TensorFiles) -> TensorItem | None:
    """Remove the weights from a folder's items. Their copies become spare."""
    ranked = _weights_among(items)
    for name in ranked[1:]:
        if _is_whole_model(name, ranked[0]):
            copy = items.pop(name)
            found.spare[copy.name] = copy
    return items.pop(ranked[0]) if ranked else None


def _is_whole_model(*names: str) -> bool:
    """Whether these are names under which a model hub offers the same weights."""
    whole = r"(model|pytorch_model|consolidated)(-\*-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    others = ("flax_model.msgpack", HF_SHARDS)
    return all(re.fullmatch(whole, name) or name in others for name in names)


def _descend(folder: Location, path: str, found: TensorFiles, *, inside_checkpoint: bool) -> None:
    """A subfolder's files join the side's own, unless they are another checkpoint's."""
    if path.count("/") >= _MAX_DEPTH:
        found.not_checked[path] = "too deep in the folder to be searched"
        return
    inside_checkpoint = (
        inside_checkpoint
        or folder.name in (*CHECKPOINT_FOLDERS, *PHASE_FOLDERS)
        or _CHECKPOINT_FOLDER.fullmatch(folder.name) is not None
        or is_case(folder)
    )
    skipped: dict[str, str] = {}
    items, folders = _scan(folder, f"{path}/", skipped)
    if list(items) == [HF_SHARDS] and folder.name == "sharded" and _has_weights(found, path):
        found.not_checked[path] = "the pieces from which the weights were consolidated"
        return
    if (items and inside_checkpoint) or (_weights_among(items) and _SAVED_APART.search(path)):
        found.nested[path] = folder
        return
    if not (inside_checkpoint or _SAVED_APART.search(path)):
        found.folders.append(path)
    if weights := _take_weights(items, found):
        found.parts[path] = weights
    found.others |= {item.name: item for item in items.values()}
    found.not_checked |= skipped
    for inner in folders:
        _descend(inner, f"{path}/{inner.name}", found, inside_checkpoint=inside_checkpoint)


def _has_weights(found: TensorFiles, subfolder: str) -> bool:
    parent = subfolder.rpartition("/")[0]
    return parent in found.parts if parent else found.weights is not None


def _place_exports(found: TensorFiles) -> None:
    """A GGUF or ONNX file is the weights of its folder, unless that has others."""
    exports = list(filter(_EXPORT.fullmatch, found.others))
    folders = [path.rpartition("/")[0] for path in exports]
    beside = set(filter(found.is_beside_the_point, exports))
    for path, folder in zip(exports, folders, strict=True):
        if path in beside:
            del found.others[path]
            found.not_checked[path] = "an export beside the weights; name it to compare it"
        elif folders.count(folder) == 1 and folder:
            found.parts[folder] = found.others.pop(path)
        elif folders.count(folder) == 1:
            found.weights = found.others.pop(path)


def _gather_npy(side: Location, items: dict[str, TensorItem]) -> None:
    """Loose .npy files are one item, which can stand against an archive of the same names."""
    if paths := tuple(path for path in items if path.endswith(".npy")):
        for path in paths:
            del items[path]
        items[NPY_FOLDER] = TensorItem(NPY_FOLDER, side, NPY, paths)
