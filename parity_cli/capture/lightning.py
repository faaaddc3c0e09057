"""Recording a run of a Lightning Trainer."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from parity_cli.capture.recorder.recorder import Recorder

# Lightning is published under two names, and a Trainer takes only its own package's callbacks.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class RecorderCallback(Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[RecorderCallback("runs/a")])`. `options` are those of `Recorder`."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._path, self._options = path, options
        self._recorder: Recorder | None = None
        self._losses: list[Any] = []
        self._global_step = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._global_step, self._losses = trainer.global_step, []
        options = {"config": dict(module.hparams), "first_step": trainer.global_step + 1}
        mesh = getattr(trainer.strategy, "device_mesh", None)
        if "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ()):
            options["data_group"] = trainer.strategy.device_mesh["data_parallel"]
        self._recorder = Recorder(self._path, module, trainer.optimizers, **options | self._options)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._recorder is not None:
            self._recorder.batch(batch)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        # Several optimizers have their gradients at different times; each is read as it steps.
        if self._recorder is not None and len(trainer.optimizers) == 1:
            # Lightning leaves it to a fused optimizer to take the loss scale out.
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
            self._recorder.before_clip(scale=scaler.get_scale() if scaled else None)  # type: ignore[union-attr]

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.append(loss.detach())  # already divided by the accumulation count
        if self._recorder is not None and trainer.global_step != self._global_step:
            self._recorder.step(loss=sum(self._losses) if self._losses else None)
            self._global_step, self._losses = trainer.global_step, []

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._close(complete=True)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(complete=False)

    def _close(self, *, complete: bool) -> None:
        if self._recorder is not None:
            self._recorder.close(complete=complete)
        self._recorder = None
