"""Padded positions, at which attention kernels are free to return anything."""

from torch import Tensor

from parity_cli.capture.export.subject import Case
from parity_cli.capture.replay.layouts import PLAIN, Layout


def padding_in(case: Case) -> Tensor | None:
    """True where the keyword `attention_mask`, of batch by length, is zero."""
    mask = case.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    return mask == 0 if set(mask.flatten().tolist()) == {0, 1} else None


def unpadded(
    padding: Tensor | None, like: Tensor, tensor: Tensor, filler: Tensor, layout: Layout = PLAIN
) -> Tensor:
    """`tensor` with `filler` at the padded positions. `like` is laid out as the baseline's."""
    if padding is None:
        return tensor
    if like.shape[:2] == padding.shape:
        padded = padding.reshape(*padding.shape, *[1] * (like.dim() - 2))
    elif like.dim() == 4 and like.shape[::2] == padding.shape:
        padded = padding[:, None, :, None]
    elif like.dim() == 2 and len(like) == padding.numel():
        padded = padding.reshape(-1, 1)
    else:
        return tensor
    padded = layout.lay(padded.to(tensor.device).expand(like.shape), tensor.shape)
    return filler.to(tensor).where(padded, tensor)
