"""From a nested document to flat dotted keys."""

from collections.abc import Iterator
from typing import Any

from parity_cli.readers import limits
from parity_cli.readers.damage import two_values


def flatten(document: dict[str, Any], file: object) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, item in _without_wandb_wrappers(document).items():
        for path, value in _leaves(str(key), item, file, 1):
            if repr(values.setdefault(path, value)) != repr(value):
                raise two_values(file, path)
    return values


def _without_wandb_wrappers(document: dict[str, Any]) -> dict[str, Any]:
    """W&B stores every setting as `{value: …}`, in older versions with a `desc`."""
    settings = {key: item for key, item in document.items() if key != "wandb_version"}
    if not all(
        isinstance(item, dict) and item.keys() in ({"value"}, {"value", "desc"})
        for item in settings.values()
    ):
        return document
    return document | {key: item["value"] for key, item in settings.items()}


def _leaves(path: str, value: Any, file: object, depth: int) -> Iterator[tuple[str, Any]]:
    limits.NESTING.enforce(depth, file)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item, file, depth + 1)
    elif isinstance(value, list | tuple):
        if not any(isinstance(item, dict | list | tuple | set) for item in value):
            yield path, [_scalar(item) for item in value]
            return
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item, file, depth + 1)
    else:
        yield path, _scalar(value)


def _scalar(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float | str | dict) else str(value)
