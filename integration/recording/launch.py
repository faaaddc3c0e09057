"""Starting ranks, and the loop-independent parts of a scenario."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from parity_cli.model.errors import UsageError

STEPS = 3
FAULTY_STEP = 2


def launch(main, *worlds):
    """Run `main(folder)` on gloo ranks, for each world size. Forking pays for the imports once."""
    torch.set_num_threads(1)
    for world in worlds:
        arguments = (world, main, Path(sys.argv[1]))
        torch.multiprocessing.start_processes(_rank, arguments, world, start_method="fork")


def _rank(rank, world, main, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    store = dist.FileStore(str(folder / f"store{world}"), world)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world, timeout=timedelta(minutes=3)
    )
    main(folder)
    dist.barrier()
    os._exit(0)  # the frameworks leave process groups behind, whose threads can abort an exit


def note_refusal(path, attempt):
    try:
        attempt()
    except UsageError as error:
        path.with_suffix(f".rank{dist.get_rank()}.txt").write_text(str(error))
