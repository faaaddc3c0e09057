"""Finding parameters that hand-written model parallelism keeps as plain tensors."""

from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.capture.recorder.measure import start_part_survey
from parity_cli.capture.recorder.ranks import Ranks
from parity_cli.capture.recorder.regions import Region
from parity_cli.capture.recorder.shards import is_distributed
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.terms.rules import matches


def find_plain_shards(
    watched: list[Watched], ranks: Ranks, declared: list[str] | None
) -> frozenset[str]:
    """Names under which ranks that hold the same samples keep different parts of a tensor.

    Unless they are declared, these are the parameters that start out different on such ranks,
    with their biases, which may start as zeros. DTensors and Megatron's layers tell their own
    layout, so in a model that has any, a plain tensor that differs is a replica that has drifted.
    """
    if len(ranks.data_ranks) * len(ranks.context_ranks) == ranks.size:
        return frozenset()
    names = [name for found in watched if not found.model_parallel for name in found.names]
    if declared is not None:
        return frozenset(name for name in names if any(matches(name, glob) for glob in declared))
    checksums: dict[str, tuple[Region, int]] = {}
    if not any(found.model_parallel or is_distributed(found.tensor) for found in watched):
        for found in watched:
            held = found.weights()
            survey = start_part_survey(Reading(held.values), held.region)()
            checksums |= dict.fromkeys(found.names, (held.region, survey.checksum))
    seen: dict[tuple[int, str, object], int] = {}
    modules = set()
    for position, theirs in ranks.gather((ranks.data_ranks.index(ranks.rank), checksums)):
        for name, (region, checksum) in theirs.items():
            if seen.setdefault((position, name, region.flat), checksum) != checksum:
                modules.add(name.rpartition(".")[0])
    modules = ranks.from_first(modules)
    return frozenset(name for name in names if name.rpartition(".")[0] in modules)
