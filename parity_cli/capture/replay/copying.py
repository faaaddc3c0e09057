"""Lending the baseline's weights to the candidate."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from parity_cli.capture.modules import buffers_of, parameters_of
from parity_cli.model.errors import UsageError
from parity_cli.model.wording import count, some
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms


@contextmanager
def with_weights_of(
    baseline: nn.Module, candidate: nn.Module, terms: Terms, options: Options
) -> Iterator[list[str]]:
    """The candidate gets its own weights back afterwards. It yields notes."""
    ours, theirs = (parameters_of(model) | buffers_of(model) for model in (baseline, candidate))
    values, notes = _by_name(ours, theirs, terms)
    filled = {theirs[name]: value for name, value in values.items()}
    if missing := [k for k, p in parameters_of(candidate).items() if p not in filled]:
        raise UsageError(
            f"--copy-weights found nothing of the same name and shape for {some(missing, 3)}. "
            "Give --map or --rename, or load the candidate's weights yourself."
        )
    own = {tensor: tensor.data for tensor in filled}
    try:
        for tensor, value in filled.items():
            tensor.data = value.detach().to(tensor)
        yield [*notes, f"the candidate ran with {count(len(filled), 'tensor')} of the baseline"]
    finally:
        for tensor, value in own.items():
            tensor.data = value


def _by_name(
    ours: dict[str, Tensor], theirs: dict[str, Tensor], terms: Terms
) -> tuple[dict[str, Tensor], list[str]]:
    first, second, notes = terms.naming.pair(ours, theirs)
    found = {second[name]: ours[first[name]] for name in first if name in second}
    return {
        name: value for name, value in found.items() if value.shape == theirs[name].shape
    }, notes
