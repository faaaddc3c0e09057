"""Lending the baseline's weights to the candidate."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from parity_cli.capture.modules import buffers_of, parameters_of
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.wording import count, some
from parity_cli.numerics.loading import load
from parity_cli.readers.tensors import from_array
from parity_cli.terms.maps.choosing import map_tensors
from parity_cli.terms.maps.facts import facts_among, joined
from parity_cli.terms.maps.rules import Facts
from parity_cli.terms.naming import Naming

Named = dict[str, Tensor]


@contextmanager
def with_weights_of(
    baseline: nn.Module, candidate: nn.Module, naming: Naming
) -> Iterator[list[str]]:
    """The candidate gets its own weights back afterwards. It yields notes."""
    held = [parameters_of(model) | buffers_of(model) for model in (baseline, candidate)]
    *names, notes = naming.pair(*held)
    ours, theirs = ({new: held[at][own] for new, own in names[at].items()} for at in (0, 1))
    if naming.map is None:
        filled = {x: ours[k] for k, x in theirs.items() if k in ours and ours[k].shape == x.shape}
    else:
        facts = joined(_facts(baseline), _facts(candidate))
        try:
            filled = _by_map(ours, theirs, naming.map, facts, notes)
        except EvidenceError as error:
            raise UsageError(error.with_next_step) from error
    if missing := [k for k, p in parameters_of(candidate).items() if p not in filled]:
        raise UsageError(
            f"--copy-weights found no weight of the baseline for {some(missing, 3)}. "
            "Give a --map or a --rename that fits, or load the candidate's weights yourself."
        )
    own = {tensor: tensor.data for tensor in filled}
    try:
        for tensor, value in filled.items():
            tensor.data = value.detach().to(tensor)
        yield [*notes, f"the candidate ran with {count(len(filled), 'tensor')} of the baseline"]
    finally:
        for tensor, value in own.items():
            tensor.data = value


def _facts(model: nn.Module) -> Facts:
    """The numbers of heads, from the model's settings or its modules' attributes."""
    holders = [getattr(model, name, None) for name in ("config", "params", "args")]
    settings = [getattr(holder, "__dict__", {}) for holder in (*holders, *model.modules())]
    return next((facts for facts in map(facts_among, settings) if "heads" in facts), {})


def _by_map(
    ours: Named, theirs: Named, choice: str, facts: Facts, notes: list[str]
) -> dict[Tensor, Tensor]:
    """Seen through a link, the positions of two tensors say which value goes where."""
    stored = [{name: from_array(x.detach()) for name, x in side.items()} for side in (ours, theirs)]
    mapped = map_tensors(stored[0], stored[1], choice, facts)
    notes += mapped.notes
    values: dict[Tensor, Tensor] = {}
    written: dict[Tensor, int] = {}
    for link in mapped.links:
        if link.baseline.shape != link.candidate.shape:
            continue
        source, target = ours[link.stored_name("baseline")], theirs[link.stored_name("candidate")]
        places = []
        for role, tensor in (("baseline", source), ("candidate", target)):
            positions = from_array(np.arange(tensor.numel()).reshape(tensor.shape))
            view = link.view_of(role, positions)  # type: ignore[arg-type]
            places.append(torch.tensor(load(view)).flatten().to(tensor.device))
        if target not in values:
            values[target] = target.new_zeros(target.shape)
        values[target].view(-1)[places[1]] = source.detach().flatten()[places[0]].to(target)
        written[target] = written.get(target, 0) + len(places[1])
    return {target: value for target, value in values.items() if written[target] >= value.numel()}
