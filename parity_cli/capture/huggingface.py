"""Recording a run of the Hugging Face Trainer."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import TrainerCallback

from parity_cli.capture.recorder.hooks import intercepted
from parity_cli.capture.recorder.recorder import Recorder

# The arguments that decide the mathematics, whatever the number of devices.
_SETTINGS = (
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "data_seed",
    "label_smoothing_factor",
    "learning_rate",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "seed",
    "warmup_ratio",
    "warmup_steps",
    "weight_decay",
)
# Where an adapter came from, which does not decide what it computes.
_PEFT_ORIGIN = ("auto_mapping", "base_model_name_or_path", "peft_version", "revision")


class RecorderCallback(TrainerCallback):  # type: ignore[misc]
    """`trainer.add_callback(RecorderCallback(trainer, "runs/a"))`.

    It needs the trainer, because callbacks are shown neither batches nor unclipped gradients.
    `options` are those of `Recorder`.
    """

    def __init__(self, trainer: Any, path: str | os.PathLike[str], **options: Any) -> None:
        self._trainer, self._path, self._options = trainer, path, options
        self._recorder: Recorder | None = None
        self._loss: Any = 0.0
        self._cleanup = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        self._cleanup.close()  # after a `train()` that raised
        options = {"config": _config(trainer), "first_step": state.global_step + 1}
        options |= _groups(trainer) | self._options
        recorder = Recorder(self._path, trainer.model, trainer.optimizer, **options)
        self._recorder, self._loss = recorder, 0.0
        self._cleanup.callback(recorder.close, complete=False)
        self._wrap(trainer, "training_step", partial(self._training_step, recorder))
        # Accelerate unscales as the first thing when it clips, whether or not there is a scale.
        self._wrap(trainer.accelerator, "unscale_gradients", partial(_read_after, recorder))
        self._wrap(trainer, "_mixed_mesh_grad_norm", partial(_read_before, recorder))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.step(loss=self._loss)
        self._loss = 0.0

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.close()
        self._cleanup.close()

    def _training_step(
        self,
        recorder: Recorder,
        run: Callable[..., Any],
        model: Any,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        recorder.batch(inputs)
        loss = run(model, inputs, *args, **kwargs)
        self._loss = self._loss + loss.detach()
        return loss

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until training ends, `wrapper` is called instead, with the method as first argument."""
        if hasattr(owner, name):
            self._cleanup.enter_context(intercepted(owner, name, wrapper))


def _read_before(recorder: Recorder, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    recorder.before_clip()
    return run(*args, **kwargs)


def _read_after(recorder: Recorder, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    run(*args, **kwargs)
    recorder.before_clip()


def _ranks_of_a_replica(trainer: Any) -> int:
    """How many neighbouring ranks are fed the same samples."""
    sizes = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
    return math.prod(sizes)


def _groups(trainer: Any) -> dict[str, Any]:
    args, width = trainer.args, _ranks_of_a_replica(trainer)
    if width == 1:
        return {}
    groups: dict[str, Any] = {
        "data_group": range(args.process_index % width, args.world_size, width)
    }
    mesh: Any = getattr(trainer.accelerator, "torch_device_mesh", None)
    for name, order in (("cp", "zigzag"), ("sp", "contiguous")):
        if name in (getattr(mesh, "mesh_dim_names", None) or ()):
            groups |= {"context_group": mesh[name], "context_order": order}
    return groups


def _config(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    config = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
    copies = args.gradient_accumulation_steps * (args.world_size // _ranks_of_a_replica(trainer))
    config["global_batch_size"] = args.train_batch_size * copies
    if hasattr(model_config := getattr(trainer.model, "config", None), "to_dict"):
        settings = model_config.to_dict().items()  # type: ignore[union-attr]
        config["model"] = {
            key: value
            for key, value in settings
            if not key.startswith("_") and key not in ("transformers_version", "use_cache")
        }
    for adapter, settings in (getattr(trainer.model, "peft_config", None) or {}).items():
        kept = {key: value for key, value in settings.to_dict().items() if key not in _PEFT_ORIGIN}
        config.setdefault("peft", {})[adapter] = kept
    return config
