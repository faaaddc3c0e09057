"""Breaking ties as the baseline did, so that rounding cannot send a token to another expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TIE = 2e-5  # of the row's largest score
_MASKED = -1e4  # such a score must not widen what counts as a tie
_MOST_OPTIONS = 4096
# The names of each function's arguments after the scores.
_ARGUMENTS = {
    "topk": ("k", "dim", "largest", "sorted"),
    "sort": ("dim", "descending"),
    "argsort": ("dim", "descending"),
    "argmax": ("dim", "keepdim"),
    "max": ("dim", "keepdim"),
}


class Choices:
    """Notes each choice among scores, or follows those of an `earlier` pass where scores tie."""

    def __init__(self, earlier: "Choices | None" = None) -> None:
        self._earlier = earlier
        self._preferences: list[Tensor] = []  # for each score, from 0 to 1
        self.followed = 0  # rows

    def made(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if name not in _ARGUMENTS or not args or not isinstance(scores := args[0], Tensor):
            return result
        given = dict(zip(_ARGUMENTS[name], args[1:], strict=False)) | kwargs
        axis = given.get("dim", None if "max" in name else -1)
        if not (isinstance(axis, int) and scores.is_floating_point() and scores.numel()):
            return result
        if not scores.dim() or axis % scores.dim() != scores.dim() - 1 or "out" in given:
            return result
        if scores.shape[-1] > _MOST_OPTIONS:
            return result
        rows = scores.detach().reshape(-1, scores.shape[-1]).double()
        indices = result if isinstance(result, Tensor) else result[1]
        if self._earlier is None:
            best_first = given.get("descending", False) if "sort" in name else given.get("largest")
            self._preferences.append(_preference(rows, indices, name, best_first is not False))
            return result
        known = [
            found.to(rows) for found in self._earlier._preferences if found.shape == rows.shape
        ]
        if not known:
            return result
        finite = rows.nan_to_num(0, 0, 0).masked_fill(rows <= _MASKED, 0)
        preference = max(known, key=lambda found: float((found * finite).sum()))
        width = max(_TIE, 4 * torch.finfo(scores.dtype).eps) * finite.abs().amax(-1, keepdim=True)
        nudged = rows + (width + 1e-30) * preference
        chosen = function(nudged.reshape(scores.shape), *args[1:], **kwargs)
        new = chosen if isinstance(chosen, Tensor) else chosen[1]
        ours, theirs = (found.reshape(len(rows), -1) for found in (indices, new))
        if torch.equal(ours, theirs):
            return result
        if not given.get("sorted", True):
            ours, theirs = ours.sort().values, theirs.sort().values
        self.followed += int((ours != theirs).any(-1).sum())
        if isinstance(result, Tensor):
            return new
        values = scores.gather(-1, new.reshape(*scores.shape[:-1], -1)).reshape(new.shape)
        return type(result)((values, new))


def _preference(rows: Tensor, indices: Tensor, name: str, best_first: bool) -> Tensor:
    indices = indices.reshape(len(rows), -1)
    count = indices.shape[1]
    ranks = torch.arange(count, 0, -1).to(rows).expand(indices.shape) / count
    if name == "topk":  # which may leave its choices unsorted
        order = rows.gather(-1, indices).sort(dim=-1, descending=best_first, stable=True).indices
        indices = indices.gather(-1, order)
    found = torch.zeros_like(rows).scatter(-1, indices, ranks)
    return found if best_first else 1 - found
