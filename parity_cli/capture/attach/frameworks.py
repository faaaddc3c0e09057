"""Where a framework runs the loop, it tells what it knows."""

import sys
from types import ModuleType
from typing import Any

from parity_cli.capture.attach.loop import Loop
from parity_cli.capture.attach.patching import Run, wrap
from parity_cli.capture.attach.session import Session

_NARROWING = ("bf16", "bfloat16", "fp16", "torch_autocast", "data_types", "communication_data_type")


def trainer(session: Session, module: ModuleType) -> None:
    def train(train: Run, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from parity_cli.capture.huggingface import RecorderCallback

        if not any(isinstance(c, RecorderCallback) for c in trainer.callback_handler.callbacks):
            trainer.add_callback(RecorderCallback(trainer, session.plan.folder))
            session.found(loop="the Hugging Face Trainer", model=type(trainer.model).__name__)
        return train(trainer, *args, **kwargs)

    wrap(module.Trainer, "train", train)


def lightning(session: Session, module: ModuleType) -> None:
    def fit(fit: Run, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        from parity_cli.capture.lightning import RecorderCallback

        if not any(isinstance(callback, RecorderCallback) for callback in trainer.callbacks):
            # Its hyperparameters hold the very switch that is being tried.
            trainer.callbacks.append(RecorderCallback(session.plan.folder, config=None))
            session.found(loop="Lightning's Trainer", model=type(model).__name__)
        return fit(trainer, model, *args, **kwargs)

    wrap(module.Trainer, "fit", fit)


def deepspeed(session: Session, loop: Loop, module: ModuleType) -> None:
    def create(create: Run, engine: Any, args: Any, model: Any, *rest: Any, **options: Any) -> None:
        session.hand_over_start(model)
        create(engine, args, model, *rest, **options)
        if engine.optimizer is not None and hasattr(engine.optimizer, "param_groups"):
            loop.follow_engine(engine)

    def backward(backward: Run, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (loss := backward(engine, *args, **kwargs)) is not None:
            loop.correct_loss(loss)
        return loss

    def step(step: Run, engine: Any, *args: Any, **kwargs: Any) -> None:
        before = engine.global_steps
        step(engine, *args, **kwargs)
        if engine.global_steps != before:
            loop.end_step()

    def configure(configure: Run, config: Any, settings: dict[str, Any]) -> None:
        configure(config, {key: value for key, value in settings.items() if key not in _NARROWING})

    wrap(module.DeepSpeedEngine, "__init__", create)
    wrap(module.DeepSpeedEngine, "backward", backward)
    wrap(module.DeepSpeedEngine, "step", step)
    if session.plan.float32:
        wrap(
            sys.modules["deepspeed.runtime.config"].DeepSpeedConfig, "_initialize_params", configure
        )


def pipeline(session: Session, module: ModuleType) -> None:
    def forward(forward: Run, *args: Any, **kwargs: Any) -> Any:
        if session.recorder is None or session.make_way is not None:
            problem = "uses a pipeline schedule, whose later stages never see the batch"
            session.refuse(problem, "add the Recorder to the training loop")
        return forward(*args, **kwargs)

    wrap(module._PipelineStageBase, "forward_one_chunk", forward)
