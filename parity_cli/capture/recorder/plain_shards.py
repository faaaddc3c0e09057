"""Finding parameters that hand-written model parallelism keeps as plain tensors."""

from parity_cli.capture.recorder.measure import start_survey
from parity_cli.capture.recorder.parameters import Watched
from parity_cli.capture.recorder.ranks import Ranks
from parity_cli.capture.recorder.shards import box_of, is_distributed, local
from parity_cli.terms.rules import matches


def find_plain_shards(
    watched: list[Watched], ranks: Ranks, declared: list[str] | None
) -> frozenset[str]:
    """Names under which ranks that hold the same samples keep different parts of a tensor.

    Unless they are declared, these are the parameters that start out different on such ranks,
    with their biases, which may start as zeros. DTensors tell their own layout, so in a model
    that has any, a plain tensor that differs is a replica that has drifted.
    """
    if len(ranks.data_ranks) == ranks.size:
        return frozenset()
    names = [name for found in watched for name in found.names]
    if declared is not None:
        return frozenset(name for name in names if any(matches(name, glob) for glob in declared))
    checksums: dict[str, int] = {}
    if not any(is_distributed(found.tensor) for found in watched):
        for found in watched:
            survey = start_survey(local(found.tensor), box_of(found.tensor).starts())()
            checksums |= dict.fromkeys(found.names, survey.checksum)
    seen: dict[tuple[int, str], int] = {}
    modules = set()
    for position, held in ranks.gather((ranks.data_ranks.index(ranks.rank), checksums)):
        for name, checksum in held.items():
            if seen.setdefault((position, name), checksum) != checksum:
                modules.add(name.rpartition(".")[0])
    modules = ranks.from_first(modules)
    return frozenset(name for name in names if name.rpartition(".")[0] in modules)
