"""Map files, as `--map` reads and applies them."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.numerics.loading import load
from parity_cli.readers.tensors import from_array
from parity_cli.terms.maps.choosing import map_tensors
from tests.maps.layouts import llama, phi

_WEIGHTS = llama(layers=1, hidden=16, inner=8)
_SIDES = [{n: from_array(w) for n, w in side.items()} for side in (_WEIGHTS, phi(_WEIGHTS))]
_SEEDS = [
    b'version = 1\nuse = ["fused-projections"]\nderived = ["*.freqs"]\n',
    b"""facts = { heads = 4, kv_heads = 2 }
spelling = [{ pattern = '_(proj)', to = '.\\1' }]
[[rules]]
from = ["{path}.q.{rest}", "{path}.k.{rest}", "{path}.v.{rest}"]
to = "{path}.qkv.{rest}"
rope = ["heads", 2, 0]
groups = 2
""",
    b"""rules = [
{ from = "layers.{n}.mlp.up_proj.weight", to = "layers.{2n+0}.mlp.down_proj.weight", axes = [1,0] },
{ from = "norm.weight", to = "lm_head.weight[3]", order = [[8, 8], [0, 8]], axis = -1 },
{ from = "lm_head.weight", to = "embed_tokens.weight", regroup = [[1, 2, 2, 4]], padded = true },
]""",
]


def seeds():
    return _SEEDS


def parse(data):
    with TemporaryDirectory() as folder, suppress(EvidenceError, UsageError):
        (file := Path(folder, "map.toml")).write_bytes(data)
        found = map_tensors(*_SIDES, str(file))
        found.as_text()
        for link in found.links:
            load(link.baseline), load(link.candidate)
