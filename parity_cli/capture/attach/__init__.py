"""Recording a script that knows nothing of parity, from inside its process."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import msgspec

from parity_cli.capture.attach import frameworks, precision
from parity_cli.capture.attach.loop import Loop
from parity_cli.capture.attach.session import Session
from parity_cli.model.attachment import Plan


def attach(
    plan: dict[str, Any], after_import: Callable[[str, Callable[[ModuleType], None]], None]
) -> None:
    """Call it once torch is imported, and before the script takes any function from it."""
    session = Session(msgspec.convert(plan, Plan))
    loop = Loop(session)
    precision.watch_autocast(session)
    if session.plan.fair:
        precision.relay_norms(session)
    if session.plan.float32:
        precision.widen_casts()
    for module, adapt in {
        "parity_cli.capture.recorder.recorder": Session.follow_recorders,
        "torch.distributed.fsdp._fully_shard._fsdp_api": precision.watch_fsdp,
        "torch.distributed.pipelining.stage": frameworks.pipeline,
        "transformers.trainer": frameworks.trainer,
        "lightning.pytorch.trainer.trainer": frameworks.lightning,
        "pytorch_lightning.trainer.trainer": frameworks.lightning,
    }.items():
        after_import(module, partial(adapt, session))
    after_import("deepspeed.runtime.engine", partial(frameworks.deepspeed, session, loop))
    loop.watch()
