"""Why a differing key leaves the mathematics as it was.

A well-known name is not enough: the values must be of the kind that the name is known for.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from parity_cli.checks.configs.values import ABSENT
from parity_cli.model.configs import Config
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.terms.config_keys import belongs, is_well_known

IMPLEMENTATION = "implementation"
_RELEASE = lazy_regex(r"v?\d+\.\d+[\w.+-]*")
_TIME_OF_DAY = lazy_regex(r"\d\d?[:-]\d\d[:-]\d\d\b.*\d{4}|\d{4}\D?\d\d\D?\d\d\D{1,2}\d\d\D?\d\d")
_EPOCH_SECONDS = 1e9
_SAVING_CADENCE = lazy_regex("save_(steps|strategy)$")
_WEIGHTS = lazy_regex(r"model|weights|ckpt|checkpoint|pretrained|init")
_NOT_THE_MODEL = lazy_regex(r"teacher|ref|reward|base|token|vocab|data|config|tower|vae")
_DATA = lazy_regex(r"data|train|corpus|token|vocab|merges|input")
_NOT_TRAINING_DATA = lazy_regex(r"model|weight|ckpt|checkpoint|pretrained|config|val|test")
_WRITTEN = lazy_regex(
    r"(^|[._])(logs?|metrics?|results?|out(put)?s?|plots?|figures?|profiler?|traces?|reports?"
    r"|events?|save|dump|summary|artifacts?|te?mp|predictions?|tb|export|history)[._]"
)
# A bare `name` or `output` with such a value chooses a part of the model or of its training.
_MATHEMATICS = lazy_regex(
    r"adamw?|sgd|lion|muon|adafactor|rmsprop|cosine|linear|(log_?)?(softmax|probs?)|sigmoid|tanh"
    r"|relu|logits?|mean|sum|cls|last|pooled|features|embeddings?|regression|classification"
)
_ARCHITECTURE = lazy_regex(
    r"(?i)([\w.-]+/)?(meta-|distil|tiny|code)?(gpt|llama|qwen|mi[sx]tral|gemma|phi|pythia|opt|olmo"
    r"|smollm|falcon|bloom|(ro|de|al)?berta?|bart|t5|vit|deit|swin|resnet|resnext|vgg|convnext"
    r"|(efficient|mobile|dense)net|whisper|yolov|[a-z]+(?=[\d.]*-[\d.]+[bm]\b))[\d.]*[a-z]?"
    r"([-_](\d[\d.x]*[bm]|\d\d\d?|[\d.]+(?=-)|v\d\.\d|[bslh]\d*|patch\d+|tiny|mini|small|base|medium"
    r"|large|xx?l|instruct|chat|it|hf|(un)?cased))*"
)
_KERNEL = lazy_regex(r"^fused_?|_?(fused|foreach|for.loop)$")
_OF_RESULTS = lazy_regex(r"(?i)ckpts?|checkpoints?|runs?|out(put)?s?|exp(eriment)?s?|results|logs")
_OF_MODELS = lazy_regex(
    r"(?i)models?|pretrain.*|hub|hf|weights|(.*[-_])?(base|instruct|chat|sft)"
    r"|(.*step|iter|checkpoint|ckpt)[-_]?\d\d+"
)


@dataclass(frozen=True)
class Settled:
    """What the other evidence has shown, so that a config need not."""

    weights: bool = False  # the models' own weights were compared, and have their own verdict
    data: bool = False  # the runs trained on the same batches
    training: bool = False  # the losses are exactly equal
    agreed: bool = False  # the losses or the probes are within their limits
    same_release: bool = False  # one release of transformers wrote both sides


def _given(*values: Any) -> list[Any]:
    return [value for value in values if value is not ABSENT and value is not None]


def _is_name(value: Any) -> bool:
    return not isinstance(value, bool | float)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bool)


def _is_label(value: Any) -> bool:
    return type(value) is str and not _MATHEMATICS.fullmatch(value.lower())


def _is_clock(value: Any) -> bool:
    if isinstance(value, str) and not re.fullmatch(r"\d+(\.\d*)?", value):
        return _TIME_OF_DAY.search(value[:64]) is not None
    seconds = float(value) if isinstance(value, str) else value
    return isinstance(seconds, int | float) and seconds >= _EPOCH_SECONDS


# The groups that may always differ, and the values by which each is known.
_ALWAYS: dict[str, Callable[[Any], object]] = {
    "output path": _is_text,
    "run name": _is_name,
    "clock": _is_clock,
    "logging": lambda _: True,
    "saving": lambda _: True,
    "process": lambda value: type(value) in (int, str),
    "credential": _is_name,
    "revision": _is_name,
    "version": lambda value: isinstance(value, str) and _RELEASE.fullmatch(value),
}
# Equal ones count as compared, since the word may well stand for a setting.
_IF_CHANGED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "bare name": ("run name", _is_label),
    "bare output": ("output path", _is_label),
    IMPLEMENTATION: (IMPLEMENTATION, lambda _: True),
}


def harmless_group(key: str, ours: Any, theirs: Any, *, resume: bool) -> str | None:
    """The group of well-known keys that excuses this difference, by the key and values alone."""
    given = _given(ours, theirs)
    if re.search(r"log_(freq\w*|steps)$", key) and any(isinstance(v, bool) for v in given):
        return None  # a logarithm
    for group, fits in _ALWAYS.items():
        if belongs(key, group) and all(map(fits, given)):
            return group
    if belongs(key, "bare name") and all(_ARCHITECTURE.fullmatch(str(v)[:100]) for v in given):
        return None  # it selects the model
    for group, (reason, fits) in _IF_CHANGED.items() if ours != theirs else ():
        if belongs(key, group) and all(map(fits, given)):
            return reason
    if ours != theirs and belongs(key, "optimizer kernel") and _same_but_kernel(ours, theirs):
        return IMPLEMENTATION
    if belongs(key, "checkpoint folder") and all(map(_is_text, given)):
        return "checkpoint folder"
    starts = belongs(key, "starting weights") and all(map(_is_text, given))
    return "resume" if resume and (starts or belongs(key, "resume")) else None


def _same_but_kernel(*names: Any) -> bool:
    """As `adamw_torch` and `adamw_torch_fused` are. A pickled enum has its value in a list."""
    plain = [name[0] if isinstance(name, list) and len(name) == 1 else name for name in names]
    return all(type(n) is str for n in plain) and len({_KERNEL.sub("", n) for n in plain}) == 1


class Excuses:
    """As `harmless_group`, given the rest of the configs and of the evidence."""

    def __init__(self, *configs: Config, settled: Settled, resume: bool) -> None:
        self._sides = [_Surroundings(config.values) for config in configs]
        self._settled, self._resume = settled, resume

    def of(self, key: str, ours: Any, theirs: Any) -> str | None:
        if not is_well_known(key):
            return None
        group = harmless_group(key, ours, theirs, resume=self._resume)
        if ours == theirs:
            return group
        if group == "checkpoint folder" and not self._resume:
            group = group if self._is_written(key) else None
        if group:
            return None if any(side.makes_it_count(key) for side in self._sides) else group
        if belongs(key, "starting weights") and all(map(_is_text, _given(ours, theirs))):
            return "settled by the weights" if self._settled.weights else None
        if not belongs(key, "input path"):
            return None
        if _paths(ours) == _paths(theirs):
            return "same path"
        if _WRITTEN.search(key) and not (_DATA.search(key) or _NOT_THE_MODEL.search(key)):
            here, there = (side.places_in_output(key) for side in self._sides)
            if here & there:
                return "output path"
        return "moved input" if may_have_moved(key, ours, theirs) and self._confirms(key) else None

    def may_be_written(self, key: str) -> bool:
        """Whether it is a checkpoint folder whose paths do not read as those of two models."""
        if not belongs(key, "checkpoint folder"):
            return False
        texts = all(_is_text(v) for side in self._sides for v in _given(side.values.get(key)))
        above = (part for side in self._sides for part in side.parts_of(key)[-3:-1])
        models = self._differs_in_model(key) or any(map(_OF_MODELS.fullmatch, above))
        return texts and not models

    def _differs_in_model(self, key: str) -> bool:
        ours, theirs = (set(side.parts_of(key)) for side in self._sides)
        return any(
            _OF_MODELS.fullmatch(p) or _ARCHITECTURE.fullmatch(p[:100]) for p in ours ^ theirs
        )

    def _is_written(self, key: str) -> bool:
        """`checkpoint_dir` may as well name the model to fine-tune, which the loss would show."""
        (ours, theirs), shown = self._sides, self._settled
        if shown.training or shown.weights or (shown.agreed and not self._differs_in_model(key)):
            return True
        if ours.places_in_output(key) & theirs.places_in_output(key):
            return True
        named_after_run = bool(ours.without_name(key) & theirs.without_name(key))
        only_place = ours.saves_only_in(key) and theirs.saves_only_in(key)
        return self.may_be_written(key) and (named_after_run or only_place)

    def _confirms(self, key: str) -> bool:
        shown = self._settled
        by_weights = shown.weights and _WEIGHTS.search(key) and not _NOT_THE_MODEL.search(key)
        by_batches = shown.data and _DATA.search(key) and not _NOT_TRAINING_DATA.search(key)
        return bool(shown.training or by_weights or by_batches)


def may_have_moved(key: str, ours: Any, theirs: Any) -> bool:
    """Only other evidence can confirm it: `c4/train.bin` is not `wiki/train.bin`."""
    names = [[getattr(path, "name", path) for path in _paths(value)] for value in (ours, theirs)]
    return belongs(key, "input path") and names[0] == names[1]


def _paths(value: Any) -> list[Any]:
    return [
        PurePosixPath(path.replace("\\", "/")) if isinstance(path, str) and path else path
        for path in (value if isinstance(value, list) else [value])
    ]


class _Surroundings(Struct, dict=True):
    """What the other keys of a config say about one of them."""

    values: dict[str, Any]

    @cached_property
    def _world(self) -> int:
        sizes = (size for key, size in self.values.items() if belongs(key, "processes"))
        return max((size for size in sizes if type(size) is int), default=1)

    @cached_property
    def _outputs(self) -> set[PurePosixPath]:
        keys = (
            key for key in self.values if belongs(key, "output path") or belongs(key, "bare output")
        )
        kept = (self._path(key) for key in keys if not re.search("cache|tmp", key))
        return set(filter(None, kept))

    @cached_property
    def _run_names(self) -> set[str]:
        logs = (self._path(key) for key in self.values if belongs(key, "logging"))
        folders = [*self._outputs, *(path for path in logs if path and len(path.parts) > 1)]
        return {part for folder in folders for part in folder.parts} | {
            value
            for name, value in self.values.items()
            if re.search("(name|id|exp(eriment)?)$", name) and type(value) is str
            if belongs(name, "run name") or belongs(name, "bare name")
        }

    def _path(self, key: str) -> PurePosixPath | None:
        value = self.values.get(key)
        return _paths(value)[0] if isinstance(value, str) and value else None

    def makes_it_count(self, key: str) -> bool:
        value = self.values.get(key)
        if key.lower().rpartition(".")[2] == "rank" and type(value) is int:
            return value >= self._world  # no such process exists, so it is the rank of a matrix
        # The final model is then chosen among those that were saved.
        best, is_cadence = _SAVING_CADENCE.subn("load_best_model_at_end", key)
        return bool(is_cadence) and self.values.get(best) is True

    def places_in_output(self, key: str) -> set[PurePosixPath]:
        """The path as seen from each of the run's output folders that holds it."""
        path = self._path(key)
        if path is None:
            return set()
        return {path.relative_to(f) for f in (path, *path.parents) if f in self._outputs}

    def parts_of(self, key: str) -> tuple[str, ...]:
        path = self._path(key)
        return path.parts if path else ()

    def saves_only_in(self, key: str) -> bool:
        """The config names no other place to save in, and shows that the run saves."""
        saves = any(belongs(name, "saving") for name in self.values)
        return not self._outputs and (saves or any(map(_OF_RESULTS.fullmatch, self.parts_of(key))))

    def without_name(self, key: str) -> set[tuple[str, ...]]:
        """The path with a blank for each of the run's names that it holds."""
        parts = self.parts_of(key)
        names = self._run_names.intersection(parts)
        return {tuple("" if part == name else part for part in parts) for name in names}
