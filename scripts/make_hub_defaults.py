"""Write down what transformers takes for a key that a model's or a generation config lacks.

Run `python -m scripts.make_hub_defaults` after an upgrade of transformers.
"""

import dataclasses
import json
from pathlib import Path

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

TARGET = Path(__file__).parents[1] / "parity_cli/readers/configs/hub_defaults.json"
# Releases before 5 wrote these into config.json, and since then some classes have dropped them.
RETIRED = {
    "add_cross_attention": False,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "tf_legacy_loss": False,
    "tie_encoder_decoder": False,
    "torchscript": False,
    "use_bfloat16": False,
}


def declared(kind: type) -> dict[str, object]:
    """Not those of an instance, which hold what was derived from other defaults."""
    values = {field.name: field.default for field in dataclasses.fields(kind)}
    return {key: value for key, value in values.items() if value is None or _is_plain(value)}


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, int | float | str) for item in items)


def main() -> None:
    generation = GenerationConfig._get_default_generation_params()
    common = generation | RETIRED | declared(PreTrainedConfig)
    tables = {"*": {key: value for key, value in common.items() if value is not None}}
    for name, kind in sorted(CONFIG_MAPPING.items()):
        own = declared(kind) | {"default_theta": kind.default_theta}
        if "rope_parameters" not in own or not isinstance(kind.default_theta, float | int):
            del own["default_theta"]
        tables[name] = {key: value for key, value in own.items() if value != tables["*"].get(key)}
    lines = (
        f'"{name}":{json.dumps(table, separators=(",", ":"))}' for name, table in tables.items()
    )
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
