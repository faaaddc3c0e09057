"""`--weights-only`: a checkpoint's parameters and buffers, under the names that the model uses."""

import re
from collections.abc import Collection
from itertools import product

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.names import unwrapped
from parity_cli.model.report import NotChecked
from parity_cli.model.saved_state import TRAINING_COPY
from parity_cli.model.sides import SIDES
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some

# Keys under which a training state keeps the model.
_CONTAINER = re.compile(
    r"(model|model_?state(_?dict)?|state_?dict|module|net(work)?|weights|params|target"
    r"|(train_?)?state|app|items)"
)
_MASTERS = re.compile(r"(fp32_)?masters?(_(weights|params))?|fp32_(weights|params)|main_params")
_INSIDE = r"((app|(train_?)?state|items)\.)?"
_OPTIMIZER = re.compile(
    rf"{_INSIDE}(optimizers?(_\w+)?|opt_state|\w*opt\w*\.(\d+\.)?(state|param_groups))\."
    r"|state\.\d+\.|param_groups\."
)
_AVERAGE = re.compile(rf"{_INSIDE}(ema(_\w+)?|\w+_ema)\.")
_BOOKKEEPING = re.compile(
    rf"{_INSIDE}(\w*(sched(uler)?s?|scaler|rngs?|random_states?|data_?loader|sampler|loss)(_\w+)?"
    r"|train_state(?!\.(params|batch_stats|model)\.)|(global_)?step|epoch|iter(ation|_num)?"
    r"|args|cfg|config|h(yper_)?param\w+|callbacks|loops|metrics|best_\w+|key)([./ ]|$)"
)
_PARAMETER = (".weight", ".bias", ".kernel")


def only_weights(sets: SetPair) -> tuple[SetPair, list[NotChecked], list[str]]:
    """The pair without all else, what was left out, and notes."""
    contents = sets.baseline, sets.candidate
    chosen = [_weights(content) for content in contents]
    spellings = [_spellings(*side) for side in zip(contents, chosen, strict=True)]
    best = max(product(*spellings), key=lambda pair: _shared(pair[0][1], pair[1][1]))
    narrowed, left_out, notes = [], [], []
    for role, content, (prefix, names) in zip(SIDES, contents, best, strict=True):
        narrowed.append(with_names(content, names))
        rest = [name for name in content.names if name not in names]
        left_out += [*map(_group, rest), *content.state.settings]
        if prefix:
            notes.append(f"the {role}'s weights are those under {prefix!r}")
        if any(name.endswith(TRAINING_COPY) for name in rest):
            notes.append(f"the {role}'s weights are its master weights")
    groups = list(dict.fromkeys(left_out))
    skipped = [NotChecked(some(groups, 20), "not weights, with --weights-only")] if groups else []
    return replace(sets, baseline=narrowed[0], candidate=narrowed[1]), skipped, notes


def _group(name: str) -> str:
    if name.endswith(")"):
        return "* (" + re.sub(r"[\d.]+\)", "N)", name.rpartition("(")[2])
    return re.sub(r"([./]).*", r"\1*", name, flags=re.DOTALL)


def _shared(ours: dict[str, str], theirs: dict[str, str]) -> int:
    return len(set(map(unwrapped, ours.values())) & set(map(unwrapped, theirs.values())))


def _weights(content: TensorSet) -> list[str]:
    """Only what is known to be something else is left out."""
    state, names = content.state, [*content.tensors, *content.unreadable, *content.aliases]
    if state.weights is not None:
        return [name for name in names if name in state.weights or name in content.aliases]
    if not (content.values or state.tables or any(map(_OPTIMIZER.match, names))):
        return names
    names = [name for name in names if not (_OPTIMIZER.match(name) or _AVERAGE.match(name))]
    # A module may have any name, such as `scaler`, so one with a parameter is kept whole.
    modules = {name.partition(".")[0] for name in names if name.endswith(_PARAMETER)}
    own = {key for key in modules if not _CONTAINER.fullmatch(key)}
    names = [n for n in names if n.partition(".")[0] in own or not _is_bookkeeping(n)]
    if not any(map(_CONTAINER.fullmatch, state.tables)):
        return names
    # Beside the model's own table, only those of further modules and of masters are weights.
    tables = {key for key in state.tables if _CONTAINER.fullmatch(key) or _MASTERS.fullmatch(key)}
    tables |= modules | {"batch_stats"}
    return [name for name in names if name.partition(".")[0] in tables]


def _is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.match(name) is not None and not name.endswith(_PARAMETER)


def _spellings(content: TensorSet, names: list[str]) -> list[tuple[str, dict[str, str]]]:
    """Each prefix that may be a container and not a module, with the names that dropping it gives.

    The likeliest comes first, for where the other side cannot decide.
    """
    spellings = [("", dict(zip(names, names, strict=True)))]
    for prefix, _ in spellings:
        inside = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        keys = dict.fromkeys(name.partition(".")[0] for name in inside if "." in name)
        for key in filter(_CONTAINER.fullmatch, keys) if prefix.count(".") < 3 else ():
            longer = f"{prefix}{key}."
            new = {name: name.removeprefix(longer) for name in names}
            if len(set(new.values())) == len(new):
                spellings.append((longer, _preferring_masters(new)))

    def is_container(prefix: str) -> bool:
        *outer, last = prefix.rstrip(".").split(".")
        is_nested = last in content.state.tables and not outer
        return bool(prefix) and (is_nested or last not in ("model", "net", "network", "target"))

    if content.state.weights is not None:
        return spellings
    return sorted(spellings, key=lambda entry: -len(entry[0]) * is_container(entry[0]))


def _preferring_masters(names: dict[str, str]) -> dict[str, str]:
    """A table of master weights, under the model's names, takes the place of those."""
    own = set(names.values())
    masters = {}
    for name in names:
        table, _, parameter = name.partition(".")
        if _MASTERS.fullmatch(table) and parameter in own:
            masters[parameter] = name
    kept = {name: new for name, new in names.items() if new not in masters}
    return kept | {name: parameter for parameter, name in masters.items()}


def with_names(content: TensorSet, names: dict[str, str]) -> TensorSet:
    """Only these tensors, each under its new name."""

    def kept(old: Collection[str]) -> set[str]:
        return {names[name] for name in old if name in names}

    state = content.state
    state = replace(
        state,
        settings={},
        per_rank=kept(state.per_rank),
        unjoined=kept(state.unjoined),
        replicas=[r._replace(name=names[r.name]) for r in state.replicas if r.name in names],
        padded={names[name]: rows for name, rows in state.padded.items() if name in names},
    )
    return replace(
        content,
        tensors={names[n]: tensor for n, tensor in content.tensors.items() if n in names},
        values={},
        unreadable={names[n]: error for n, error in content.unreadable.items() if n in names},
        aliases={
            names[n]: names[to] for n, to in content.aliases.items() if {n, to} <= names.keys()
        },
        metadata={n: v for n, v in content.values.items() if n.startswith("args.")}
        | content.metadata,
        state=state,
    )
