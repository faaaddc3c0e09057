import pytest

import parity_cli
from tests.maps.layouts import HEADS, KV_HEADS, save

CONFIG = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}


@pytest.fixture
def judge(tmp_path):
    """The report on two dicts of arrays, saved as two model folders."""

    def compare(baseline, candidate, config=CONFIG, **options):
        sides = save(tmp_path / "a", baseline, **config), save(tmp_path / "b", candidate)
        return parity_cli.compare_checkpoints(*sides, **{"map": "auto", "policy": {}, **options})

    return compare
