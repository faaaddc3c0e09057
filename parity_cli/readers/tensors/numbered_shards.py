"""Files such as `model-00001-of-00004.safetensors` that came without their index."""

import re
from collections.abc import Callable, Sequence

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.ranges import attempt_each

_NUMBER = re.compile(r"-\d{1,9}(-of-\d{1,9}\.\w+)$")


def gather(_: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in filter(_NUMBER.search, entries):
        groups.setdefault(_NUMBER.sub(r"-*\1", name), []).append(name)
    return groups


def read_group(
    folder: Location, names: Sequence[str], read_part: Callable[[Location], TensorSet]
) -> TensorSet:
    contents = Contents(folder)
    files = [folder / name for name in names]
    for shard in attempt_each(read_part, files, folder):
        if isinstance(shard, TensorSet):
            contents.include(shard)
        else:
            contents.problems.append(shard)
    expected = int(re.findall(r"-of-(\d+)", names[0])[-1])
    if len(names) < expected:  # some writers count from 0, and so have one more
        problem = f"has {len(names)} of the {expected} shards named like {names[0]}"
        contents.problems.append(EvidenceError(folder, problem, "copy every shard", code="missing"))
    return contents.finish("shards")
