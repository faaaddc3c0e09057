"""One process's recording, whoever makes the Recorder: parity, a callback or the script."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import torch.distributed as dist
from msgspec.structs import replace

from parity_cli.capture.attach import precision, start
from parity_cli.capture.attach.dropout import Dropout
from parity_cli.capture.attach.patching import Run, wrap
from parity_cli.model.atomic import write_atomically
from parity_cli.model.attachment import Plan, Seen
from parity_cli.model.errors import UsageError
from parity_cli.model.steps import step_test
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count

if TYPE_CHECKING:
    from parity_cli.capture.recorder.recorder import Recorder

ONE_TRAINING = "let the command train once, in one process or in one process group"


class Session:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.seen = plan, Seen()
        self.recorder: Recorder | None = None
        self.make_way: Callable[[], None] | None = None  # while parity's own Recorder may yield
        self.before_exit: Callable[[], None] = lambda: None
        self._dropout = Dropout(scales=plan.fair) if plan.no_dropout else None
        self._in_first_step = ExitStack()
        self._batches = 0

    def tell(self, **facts: Any) -> None:
        self.seen = replace(self.seen, **facts)
        if Path(self.plan.mailbox).is_dir():
            file = Path(self.plan.mailbox, f"{os.getpid()}.json")
            write_atomically(file, msgspec.json.encode(self.seen))

    def found(self, **facts: str) -> None:
        """It is told with the next message."""
        self.seen.found.update({key.replace("_", " "): text for key, text in facts.items()})

    def refuse(self, problem: str, next_step: str) -> NoReturn:
        self.tell(problem=problem, next_step=next_step)
        raise SystemExit(Verdict.BLOCKED.exit_code)

    def follow_recorders(self, module: ModuleType) -> None:
        wrap(module.Recorder, "__init__", self._create, traceable=False)
        wrap(module.Recorder, "batch", self._batch, traceable=False)
        wrap(module.Recorder, "before_clip", self._before_clip, traceable=False)
        wrap(module.Recorder, "step", self._step, traceable=False)

    def _create(
        self, create: Run, recorder: "Recorder", path: Any, model: Any, *rest: Any, **options: Any
    ) -> None:
        scripts_own = os.fspath(path) != self.plan.folder
        if self.recorder is None:
            self._claim()
        elif self.make_way is not None and not self.seen.steps:
            self.make_way()
            self.recorder.close(complete=False)
            self._in_first_step.close()
            self.seen.found.clear()
        elif scripts_own and not self.plan.redirect:
            create(recorder, path, model, *rest, **options)
            return
        else:
            self.refuse("trains more than once", ONE_TRAINING)
        self.make_way = None
        if scripts_own:
            self.found(loop="the script's own Recorder")
        if scripts_own and not self.plan.redirect:
            self.seen.own_folder = str(Path(path).absolute())
            options |= self._options(without="overwrite")
        else:
            path = self.plan.folder
            options |= {"overwrite": self.recorder is not None} | self._options()
        try:
            self._prepare(model)
            create(recorder, path, model, *rest, **options)
        except (UsageError, FileExistsError) as error:
            advice = "change that, or add the Recorder to the training loop"
            self.refuse(f"cannot be recorded: {error}", advice)
        self.recorder = recorder
        if self.plan.float32:
            self._in_first_step.enter_context(precision.NarrowResults(self))
        self._begin()

    def _options(self, without: str = "") -> dict[str, Any]:
        return {
            name: step_test(value) if name in ("steps", "ops") else value
            for name, value in self.plan.options.items()
            if name != without
        }

    def _claim(self) -> None:
        """Of the processes that take themselves for a run's first rank, one may record."""
        if _rank() == 0:
            try:
                Path(self.plan.mailbox, "claimed").touch(exist_ok=False)
            except FileExistsError:
                self.refuse("trains in several processes that share no group", ONE_TRAINING)

    def _prepare(self, model: Any) -> None:
        if self.plan.float32:
            precision.widen(model)
        if self.plan.round_to:
            precision.round_outputs(model, self.plan.round_to)
        if self._dropout is not None:
            self._dropout.cover(model)
        self.hand_over_start(model)

    def hand_over_start(self, model: Any) -> None:
        """Once, and before a framework makes its own copies of the weights."""
        plan, self.plan = self.plan, replace(self.plan, load_start=None, save_start=None)
        try:
            if plan.load_start:
                start.load(model, plan.load_start)
        except UsageError as error:
            self.refuse(f"cannot take the baseline's weights: {error}", "seed both alike instead")
        if plan.save_start:
            start.save(model, plan.save_start, writes=_rank() == 0)

    def _begin(self) -> None:
        self.tell(rank=_rank(), ranks=dist.get_world_size() if _distributed() else 1)
        at_exit(self._finish)

    def _batch(self, batch: Run, recorder: "Recorder", *args: Any, **kwargs: Any) -> Any:
        if recorder is self.recorder:
            if self.seen.stopped:  # the script has caught the first one
                raise SystemExit(0)
            self._batches += 1
            if self._dropout is not None:
                self._dropout.begin_pass()
        return batch(recorder, *args, **kwargs)

    def _before_clip(self, before_clip: Run, recorder: "Recorder", **options: Any) -> None:
        self.seen.clips = True
        before_clip(recorder, **options)

    def _step(self, step: Run, recorder: "Recorder", *args: Any, **kwargs: Any) -> None:
        number = recorder.current_step
        step(recorder, *args, **kwargs)
        if recorder is not self.recorder:
            return
        self.seen.steps += 1
        if self._dropout is not None:
            self._dropout.end_step(number, self.seen)
        if self.seen.steps == 1:
            self._in_first_step.close()
            if "accumulation" not in self.seen.found and self._batches > 1:
                self.found(accumulation=count(self._batches, "micro-batch", "micro-batches"))
            self.tell()
        if self.seen.steps == self.plan.max_steps:
            recorder.close()
            self.tell(stopped=True)
            raise SystemExit(0)

    def _finish(self) -> None:
        """No other rank is waited for. The launcher marks the recording complete, if it is."""
        crashed = hasattr(sys, "last_value")
        if not crashed and not self.seen.stopped:
            self.before_exit()
        if self.recorder is not None:
            self.recorder.close(complete=False)
        self.tell(crashed=crashed)
        if self.seen.stopped and _distributed():
            dist.destroy_process_group()


def at_exit(function: Callable[[], None]) -> None:
    """Unlike atexit, this also holds in a process of multiprocessing, and not in its forks."""
    from multiprocessing.util import Finalize

    Finalize(None, function, exitpriority=100)


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank() -> int:
    return dist.get_rank() if _distributed() else 0
