"""Which of the checkpoints in a folder is the current one."""

import re
from collections.abc import Mapping

from parity_cli.model.source import Location

_MOST_BYTES = 255


def named_as_latest(root: Location) -> str | None:
    """The subfolder that DeepSpeed's or Megatron's tracker file names."""
    for file in root.children():
        if file.name in ("latest", "latest_checkpointed_iteration.txt") and file.is_file():
            tag = file.head(_MOST_BYTES).decode("utf-8-sig", errors="replace").strip()
            if file.name != "latest" and re.fullmatch(r"[0-9]+", tag):
                return f"iter_{int(tag):07d}"
            if re.fullmatch(r"\w[\w.=+ -]*", tag):
                return tag
    return None


def last_step_of_manager(checkpoints: Mapping[str, Location]) -> str | None:
    """Orbax's CheckpointManager keeps no such file, and restores its highest step."""
    steps = {
        int(found[1]): path
        for path, folder in checkpoints.items()
        if (found := re.fullmatch(r"(?:\w+_)?([0-9]{1,15})", path))
        and (folder / "_CHECKPOINT_METADATA").is_file()
    }
    return steps[max(steps)] if steps else None
