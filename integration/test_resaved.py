"""A model from the hub against itself, loaded and saved again."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from parity_cli import compare, compare_configs


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_saving_again_changes_nothing_that_counts(pretrained, tmp_path, repository):
    original = pretrained(repository)
    AutoModelForCausalLM.from_pretrained(original, dtype="auto").save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(original).save_pretrained(tmp_path)
    assert compare(original, tmp_path).findings == []

    for name, key in (
        ("config.json", "tie_word_embeddings"),
        ("generation_config.json", "do_sample"),
    ):
        settings = json.loads((tmp_path / name).read_text())
        (tmp_path / name).write_text(json.dumps(settings | {key: not settings.get(key)}))
        assert key in [found.name for found in compare_configs(original, tmp_path).findings]
