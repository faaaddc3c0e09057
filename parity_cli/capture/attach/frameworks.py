"""Where a framework runs the loop, its own callback records it."""

from types import ModuleType
from typing import Any

from parity_cli.capture.attach.patching import Run, wrap
from parity_cli.capture.attach.session import Session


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


def pipeline(session: Session, module: ModuleType) -> None:
    def forward(forward: Run, *args: Any, **kwargs: Any) -> Any:
        if session.recorder is None or session.make_way is not None:
            problem = "uses a pipeline schedule, whose later stages never see the batch"
            session.refuse(problem, "add the Recorder to the training loop")
        return forward(*args, **kwargs)

    wrap(module._PipelineStageBase, "forward_one_chunk", forward)
