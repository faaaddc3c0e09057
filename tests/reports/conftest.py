import json

import pytest


@pytest.fixture
def logs(tmp_path):
    """Loss logs by the verdict that each gets against the PASS one."""

    def write(name, losses, tail=""):
        path = tmp_path / name / "metrics.jsonl"
        path.parent.mkdir()
        rows = (json.dumps({"step": step, "loss": loss}) for step, loss in enumerate(losses, 1))
        path.write_text("\n".join(rows) + "\n" + tail)
        return path

    return {
        "PASS": write("good", [3.0, 2.5, 2.0]),
        "FAIL": write("bad", [3.0, 2.75, 2.0]),
        "BLOCKED": write("cut", [3.0, 2.5], '{"step": 3, "lo'),
    }
