"""A LoRA adapter of PEFT, as the model that merging it into its base would give."""

import math
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.names import without_containers
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.model.wording import count, some
from parity_cli.numerics.computed import Merged
from parity_cli.numerics.loading import reshape
from parity_cli.numerics.views import permute
from parity_cli.readers.json_text import as_record, read_json

MERGED = "merged adapter"  # in the metadata of the model that an adapter stands for
_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_FACTOR = lazy_regex(r"(.*)\.lora_(embedding_)?([AB])(\.default)?(\.weight)?", re.DOTALL)
_WRAPPERS = lazy_regex(r"\.(base_layer|modules_to_save(\.default)?)(?=\.|$)")
# Settings under which a merge is more than the sum of the base and one product.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class _Lora(Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None


def is_adapter(content: TensorSet) -> bool:
    """An adapter's factors come without the weights that they change."""
    if re.search(r"(^|[/\\])adapter_model\.\w+$", content.label):
        return True
    factors = (_FACTOR.fullmatch(name) for name in content.tensors if ".lora_" in name)
    module = next((factor[1] for factor in factors if factor), None)
    return module is not None and f"{module}.base_layer.weight" not in content.tensors


def _config(adapter: TensorSet) -> _Lora:
    if adapter.folder is None or not (file := adapter.folder / _CONFIG).is_file():
        problem = f"is an adapter with no {_CONFIG} beside it, which holds its alpha"
        raise EvidenceError(adapter.label, problem, f"copy {_CONFIG} there", code="missing")
    config = read_json(file, dict[str, Any])
    kinds = [] if (kind := config.get("peft_type", "LORA")) == "LORA" else [f"peft_type {kind}"]
    kinds += [variant for variant in _VARIANTS if config.get(variant)]
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
        kinds.append(f"init_lora_weights {start}")
    if kinds:
        raise _unsupported(file, some(kinds))
    lora = as_record(config, _Lora, file)
    for pattern in (*(lora.rank_pattern or ()), *(lora.alpha_pattern or ())):
        try:
            re.compile(rf"(.*\.)?({pattern})")
        except re.error as error:
            raise EvidenceError(file, f"{pattern!r} is no pattern: {error}", "mend it") from error
    return lora


def _unsupported(file: object, kind: str) -> EvidenceError:
    problem = f"is an adapter with {kind}, which parity cannot merge"
    advice = "merge it with PEFT's merge_and_unload(), and compare the model that it saves"
    return EvidenceError(file, problem, advice, code="unsupported")


def _setting(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """The first pattern that matches the end of the module's name, as PEFT chooses it."""
    found = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def merged_into(base: TensorSet, adapter: TensorSet) -> TensorSet:
    """Raises EvidenceError for an adapter of another kind, or of another base."""
    config, tensors, aliases = _config(adapter), {**base.tensors}, {**base.aliases}
    if adapter.unreadable or adapter.problems:
        raise [*adapter.problems, *adapter.unreadable.values()][0]
    # A published base may lack the prefix that the model gives its weights when it loads them.
    known = {without_containers(name): name for name in (*base.names, *base.aliases)}
    factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    for full_name, tensor in adapter.tensors.items():
        name = full_name.removeprefix(_PREFIX)
        if factor := _FACTOR.fullmatch(name):
            factors.setdefault((factor[1], bool(factor[2])), {})[factor[3]] = tensor
        elif "lora_" in name:
            raise _unsupported(adapter.label, name)
        elif ".original_module." not in name:
            name = _WRAPPERS.sub("", name)
            name = known.get(without_containers(name), name)
            tensors[name] = tensor
            if ".base_layer." not in full_name:  # a module that is saved whole is a copy
                aliases.pop(name, None)
    for (module, is_embedding), pair in factors.items():
        name = known.get(without_containers(f"{module}.weight"), f"{module}.weight")
        if name in aliases:  # PEFT adds to the tensor that both names share
            tensors.pop(name, None)
            name = aliases[name]
        if name in base.unreadable:
            continue
        rank = _setting(config.rank_pattern, module, config.r)
        alpha = _setting(config.alpha_pattern, module, config.lora_alpha)
        if misfit := _misfit(tensors.get(name), pair, rank, is_embedding or config.fan_in_fan_out):
            problem = f"does not fit the base {base.label} at {module}: {misfit}"
            advice = f"give --base the model that it was trained on, and keep its own {_CONFIG}"
            raise EvidenceError(adapter.label, problem, advice, code="wrong_base")
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        tensors[name] = _merged(tensors[name], pair, scale, is_embedding or config.fan_in_fan_out)
    if not factors:
        raise _unsupported(adapter.label, "no LoRA factors")
    note = f"{adapter.label} stands for the base with {count(len(factors), 'LoRA update')} merged"
    notes, base = [*base.notes, note], replace(base, metadata={**base.metadata, MERGED: "LoRA"})
    return replace(
        base, label=adapter.label, step=adapter.step, tensors=tensors, aliases=aliases, notes=notes
    )


def _matrices(pair: dict[str, StoredTensor], transposed: bool) -> tuple[StoredTensor, StoredTensor]:
    """A convolution's factors are matrices too, with its kernel along the columns of A."""
    b, a = (reshape(t, (t.shape[0], t.elements // t.shape[0])) for t in (pair["B"], pair["A"]))
    return (permute(a, (1, 0)), permute(b, (1, 0))) if transposed else (b, a)


def _misfit(
    weight: StoredTensor | None, pair: dict[str, StoredTensor], rank: int, transposed: bool
) -> str | None:
    if weight is None:
        return "the base has no such weight"
    if len(pair) < 2 or any(len(t.shape) < 2 or not t.elements for t in pair.values()):
        return "a factor is missing"
    left, right = _matrices(pair, transposed)
    if not left.shape[1] == right.shape[0] == rank:
        return f"its factors have rank {right.shape[0]}, and its config says {rank}"
    if weight.shape[:1] != left.shape[:1] or weight.elements != left.shape[0] * right.shape[1]:
        return f"its update is {[left.shape[0], right.shape[1]]}, the weight {list(weight.shape)}"
    return None


def _merged(
    weight: StoredTensor, pair: dict[str, StoredTensor], scale: float, transposed: bool
) -> StoredTensor:
    left, right = _matrices(pair, transposed)
    matrix = reshape(weight, (left.shape[0], right.shape[1]))
    return Merged(matrix, left, right, scale).as_tensor(weight.shape)
