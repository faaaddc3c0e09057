"""What both of Megatron's formats share: its settings, how it cuts each parameter, and names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from parity_cli.model.saved_state import TRAINING_COPY, Padding
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.numerics import views
from parity_cli.readers import limits
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.frameworks.ranks import (
    Leaves,
    add_copy,
    add_per_rank,
    add_replica,
    add_unjoined,
    as_tensor,
    joined,
)

MODEL, MASTER = "", "param"  # kinds of a parameter's tensors; any other is optimizer state
EXPERT = re.compile(r"\.experts\.")
OUTPUT = re.compile(r"(.*\.)?output_layer\.weight")
EMBEDDING = re.compile(r"(.*\.)?word_embeddings\.weight")

_BY_TOKEN = re.compile(r"(.*\.)?(word_embeddings|output_layer)\.(weight|bias)")
_FIRST_OF_MLP = re.compile(r"(.*\.)(linear_fc1|dense_h_to_4h)\.(weight|bias)(\d*)")
_SECOND_OF_MLP = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_ROW_PARALLEL = r"linear_proj|linear_fc2|dense_4h_to_h|attention\.dense"
# A pattern on the end of a name -> the axis that tensor parallelism cuts, or None for a copy.
_AXES = [
    (re.compile(rf"(^|\.)({pattern})\d*$"), axis)
    for pattern, axis in (
        (r"\w*norm\w*(\.\w+)?|(position|tokentype)_embeddings\.weight|router\.\w+", None),
        (rf"({_ROW_PARALLEL})\.bias|gate_weight|inv_freq", None),
        (rf"({_ROW_PARALLEL})\.weight", 1),
        (
            r"(word_embeddings|output_layer|linear_(qkv|q|kv|fc1|q_proj|(q|kv)_up_proj)|eh_proj"
            r"|query_key_value|query|key_value|dense_h_to_4h)\.(weight|bias)",
            0,
        ),
    )
]
_SETTING_OF_GROUP = re.compile(r"(.*param_groups\.\d+)\.(.+)")
_OPTIMIZER = re.compile(r"optimizer\.(\d+\.)?(optimizer\.)?")
_DESCRIPTIONS = re.compile(r"content_metadata\..*|.*\.(param_state_sharding_type|per_bucket_.*)")
_PER_RANK = re.compile(r"rng_state|rerun_state_machine|num_floating_point_operations_so_far")


class Rank(NamedTuple):
    tp: int = 0
    pp: int = 0
    ep: int = 0

    def __str__(self) -> str:
        return f"rank {self.tp}.{self.pp}.{self.ep}"


class Held(NamedTuple):
    """One rank's part of a tensor."""

    rank: Rank
    leaf: object
    file: object


def axis_of(name: str) -> int | None:
    """Raises KeyError for a parameter of a layer that is not known here."""
    for pattern, axis in _AXES:
        if pattern.search(name):
            return axis
    raise KeyError(name)


class Model:
    """Gathers the parameters and the state of one checkpoint."""

    def __init__(self, contents: Contents, args: dict[str, Any], format: str) -> None:
        self.contents, self.args, self._format = contents, args, format
        self.tp = self.size("tensor_model_parallel_size")
        self.pp = self.size("pipeline_model_parallel_size")
        self.ep = self.size("expert_model_parallel_size")
        self.expert_tp = self.size("expert_tensor_parallel_size", self.tp)
        self.whole: dict[str, Leaves] = defaultdict(dict)  # by kind, then by parameter
        self._groups: dict[tuple[object, str], Leaves] = defaultdict(dict)

    def size(self, key: str, default: int = 1) -> int:
        size = self.args.get(key)
        if type(size) is not int or size < 1:
            return default
        if "parallel" in key:
            limits.RANKS.enforce(size, self.contents.location)
        return size

    @property
    def is_tied(self) -> bool:
        return self.args.get("untie_embeddings_and_output_weights") is False

    def ranks_across(self, name: str) -> int:
        return self.expert_tp if EXPERT.search(name) else self.tp

    def is_gated(self, name: str, shapes: Leaves) -> bool:
        """A gated MLP's first layer is twice as wide as its second, and is [gate; up]."""
        if not (found := _FIRST_OF_MLP.fullmatch(name)):
            return False
        layers = (found[2], _SECOND_OF_MLP[found[2]])
        weights = (shapes.get(f"{found[1]}{layer}.weight{found[4]}") for layer in layers)
        match [getattr(weight, "shape", None) for weight in weights]:
            case [(rows, _), (_, columns)]:
                return bool(rows == 2 * columns)
        return bool(self.args.get("swiglu"))

    def join(self, kind: str, name: str, held: Sequence[Held], shapes: Leaves) -> None:
        """Make one tensor of the ranks' parts. `shapes` has the parameters of any one rank."""
        contents, size = self.contents, self.ranks_across(name)
        shown = name if kind == MODEL else f"optimizer.state.{name}.{kind}"
        try:
            axis = axis_of(name) if size > 1 else None
        except KeyError:
            for part in held:
                add_unjoined(contents, own := f"{shown} ({part.rank})", part.leaf)
                self.weights.update([own] if kind == MODEL else ())
            return
        parts: dict[int, object] = {}
        for rank, leaf, file in held:
            at = 0 if axis is None else rank.tp % size
            add_replica(contents, shown, parts.setdefault(at, leaf), leaf, file)
        if axis is None:
            self.whole[kind][name] = parts[0]
            return
        with contents.guarding(shown):
            tensors = [as_tensor(parts.get(at), name, contents.location) for at in range(size)]
            if self.is_gated(name, shapes) and all(tensor.shape for tensor in tensors):
                tensors = [_half(tensor, half) for half in (0, 1) for tensor in tensors]
            self.whole[kind][name] = joined(tensors, axis, name, contents.location)
        self.weights.update([name] if kind == MODEL else ())

    @property
    def weights(self) -> set[str]:
        state = self.contents.state
        state.weights = set() if state.weights is None else state.weights
        return state.weights

    def add_other(self, name: str, leaf: object, file: object, owner: object = None) -> None:
        """Anything but a parameter's tensors. `owner` is the rank, where each saves its own."""
        if _DESCRIPTIONS.fullmatch(name):
            return
        if "._extra_state" in name:
            if leaf is not None and getattr(leaf, "elements", None) != 0:
                add_per_rank(self.contents, f"{name} ({owner})" if owner else name, leaf)
        elif _PER_RANK.match(name) or "/shard_" in name:
            add_per_rank(self.contents, f"{name} ({owner})" if owner else name, leaf)
        elif found := _SETTING_OF_GROUP.fullmatch(name):
            self._groups[owner, found[1]][found[2]] = leaf
        else:
            name = _OPTIMIZER.sub("optimizer.", name, 1) if _OPTIMIZER.match(name) else name
            add_copy(self.contents, name, leaf, file)

    def finish(self) -> TensorSet:
        contents = self.contents
        masters, parameters = self.whole.pop(MASTER, {}), self.whole.pop(MODEL, {})
        self.weights.update(parameters | masters)
        for name, leaf in (parameters | masters).items():
            self._add(name, name, leaf)
            if name in masters and name in parameters:
                self._add(name + TRAINING_COPY, name, parameters[name])
        for kind, leaves in self.whole.items():
            for name, leaf in leaves.items():
                self._add(f"optimizer.state.{name}.{kind}", name, leaf)
        embeddings = list(filter(EMBEDDING.fullmatch, parameters))
        if self.is_tied and embeddings == ["embedding.word_embeddings.weight"]:
            contents.aliases["output_layer.weight"] = embeddings[0]
        self._add_groups()
        state = contents.state
        state.cut_by |= {"format": self._format, "TP": self.tp, "PP": self.pp, "EP": self.ep}
        state.cut_by |= {"expert TP": self.expert_tp}
        state.layout |= state.cut_by | {"world size": self.size("world_size")}
        state.layout |= {"CP": self.size("context_parallel_size")}
        state.layout |= {"padded vocabulary": self.args.get("padded_vocab_size")}
        state.settings = {"args": self.args} if self.args else {}
        contents.metadata |= {f"args.{key}": value for key, value in self.args.items()}
        return contents.finish(f"Megatron {self._format}")

    def _add(self, shown: str, name: str, leaf: object) -> None:
        """The rows that pad the vocabulary depend on the layout, so they are named apart."""
        contents, stored = self.contents, self.args.get("padded_vocab_size")
        by_token = _BY_TOKEN.fullmatch(name) and type(stored) is int
        if by_token and isinstance(leaf, StoredTensor) and leaf.shape[:1] == (stored,):
            stored = leaf.shape[0]
            least, most = self._vocabulary(stored)
            contents.state.padded[shown] = Padding(least, stored)
            if most < stored:
                padding = views.narrow(leaf, 0, most, stored - most)
                add_per_rank(contents, f"{shown} (padding)", padding)
                leaf = views.narrow(leaf, 0, 0, most)
        contents.add(shown, leaf)

    def _vocabulary(self, stored: int) -> tuple[int, int]:
        """The least and the most that its true size can be."""
        multiple = self.size("make_vocab_size_divisible_by", 128) * self.tp
        least = max(stored - multiple + 1, 1)
        size = self.size("vocab_size", 0)
        tokenizer = self.args.get("tokenizer_type")
        if size and tokenizer == "NullTokenizer":
            size += 1  # its end-of-document token
        size += self.size("vocab_extra_ids", 0)
        # A tokenizer with a vocabulary file overrides the setting.
        trusted = tokenizer in (None, "NullTokenizer", "TikTokenizer")
        return (size, size) if trusted and least <= size <= stored else (least, stored)

    def _add_groups(self) -> None:
        """Ranks and experts repeat the optimizer's groups, so each distinct one is named once."""
        distinct = {}
        for group in self._groups.values():
            own = {k: v for k, v in group.items() if not re.match("params|is_expert_parallel", k)}
            if group.get("params") != "[]":
                multipliers = [own.get(key) for key in ("wd_mult", "lr_mult", "weight_decay")]
                distinct[repr([multipliers, sorted(own.items())])] = own
        for at, key in enumerate(sorted(distinct)):
            for setting, leaf in distinct[key].items():
                self.contents.add(f"optimizer.param_groups.{at}.{setting}", leaf)


def _half(tensor: StoredTensor, half: int) -> StoredTensor:
    rows = tensor.shape[0] // 2
    return views.narrow(tensor, 0, half * rows, tensor.shape[0] - rows if half else rows)
