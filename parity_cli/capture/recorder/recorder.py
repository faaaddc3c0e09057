"""The object that a training loop talks to."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, get_args

import torch
from torch.optim import Optimizer

from parity_cli.capture.modules import Model, buffers_of, compiled_paths, modules_of
from parity_cli.capture.recorder import settings
from parity_cli.capture.recorder.activations import ActivationProbes
from parity_cli.capture.recorder.census import take_census
from parity_cli.capture.recorder.context import Context, Order
from parity_cli.capture.recorder.control import Perturbation, control_asked_for
from parity_cli.capture.recorder.device.reading import Scale
from parity_cli.capture.recorder.files import ENVIRONMENT, RunFiles
from parity_cli.capture.recorder.hooks import capturing_a_graph, uncompiled
from parity_cli.capture.recorder.measure import unobserved
from parity_cli.capture.recorder.parameters import ParameterProbes
from parity_cli.capture.recorder.placing import Placer
from parity_cli.capture.recorder.plain_shards import find_plain_shards
from parity_cli.capture.recorder.ranks import Ranks
from parity_cli.capture.recorder.reports import RankReport, Reduce
from parity_cli.capture.recorder.selection import Selection, Steps, step_filter
from parity_cli.capture.recorder.shards import layout_of
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.capture.recorder.sources.detection import source_of
from parity_cli.capture.recorder.step import Arguments, Step, learning_rate, start_scalars
from parity_cli.capture.recorder.writer import Writer
from parity_cli.model.errors import UsageError
from parity_cli.model.names import MODEL_OUTPUT
from parity_cli.model.probes import BUFFER_AFTER
from parity_cli.model.recording import Control, Recording
from parity_cli.numerics.sketch import BUCKETS
from parity_cli.readers.layouts import LOAD, SAVE

if TYPE_CHECKING:
    from parity_cli.capture.ops.tracer import OpTracer

_OUT_OF_ORDER = (
    "the Recorder's step() came before optimizer.step(), so each update is recorded a step late "
    "and the last one not at all; call it after"
)


class Recorder:
    """Records a training loop into a directory that `parity compare` reads.

    Every rank creates it, after the model was wrapped and its weights were loaded, and makes
    the same calls. It changes no number, unless the run is to be a control.

    Args:
        path: The run's directory.
        model: This rank's module; or several, as a list or as a dict from name prefix to module.
        optimizer: One, or a list: torch's, a DeepSpeed engine's or Megatron's.
        config: The run's settings: a dict, dataclass, namespace or the like.
        steps: The steps to probe: numbers, or a test of the number. Curves cover every step.
        stages: The stages to probe. `()` records curves only.
        names: Globs for the parameters and modules to probe.
        first_step: The number of the first step; one more than the checkpoint's, after a resume.
        reduce: How the ranks' losses combine over the data group.
        data_group: The process group or mesh whose ranks hold distinct samples. Default: all.
        context_group: The process group or mesh whose ranks hold parts of the same samples.
        context_order: Which positions those hold: one stretch each, or "zigzag".
        group: The process group of the whole run, if that is not the world.
        sharded: Globs for plain parameters that are shards of a larger one. Default: detected.
        control: From 1, makes this run that control. Default: `PARITY_CONTROL`.
        control_precision: The dtype whose rounding a control imitates. Default: detected.
        ops: The steps whose operators are traced too.
        exact_up_to: Tensors of at most this many elements are stored whole.
        activation_checksums: False saves time on an accelerator, but cannot prove equality.
        break_graphs: Record outputs inside compiled regions too, which can change the rounding.
        overwrite: Replace the evidence that `path` already holds.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        optimizer: Any,
        *,
        config: object = None,
        steps: Steps | None = None,
        stages: str | Iterable[str] | None = None,
        names: str | Iterable[str] | None = None,
        first_step: int = 1,
        reduce: Reduce = "mean",
        data_group: Any = None,
        context_group: Any = None,
        context_order: Order | None = None,
        group: Any = None,
        sharded: list[str] | None = None,
        control: int | None = None,
        control_precision: str | torch.dtype | None = None,
        ops: Steps = (),
        exact_up_to: int = BUCKETS,
        activation_checksums: bool = True,
        break_graphs: bool = False,
        overwrite: bool = False,
    ) -> None:
        if reduce not in get_args(Reduce):
            raise UsageError(f"reduce must be 'mean', 'sum' or 'none', not {reduce!r}")
        seed, epsilon = control_asked_for(control, control_precision)
        self.path = Path(path).absolute()
        self.current_step = first_step  # the one that the next `step()` ends
        self._model, self._exact_up_to = model, exact_up_to
        self._source = source = source_of(model, optimizer)
        self._optimizers = source.optimizers
        self._selection = Selection.of(steps, stages, names)
        self._traces = step_filter(ops)
        self._watched = source.watch(self._selection.has_name)
        self._device = self._watched[0].tensor.device
        if group is None:
            data_group = source.data_group if data_group is None else data_group
            context_group = source.context_group if context_group is None else context_group
        self._context = Context.of(context_group, context_order or source.context_order)
        self._ranks = Ranks(group, data_group, context_group)
        with unobserved():
            self._groups = take_census(self._watched, self._optimizers, self._ranks)
        if self._ranks.size == 1:  # among several, a name may be another pipeline stage's
            self._selection.require_matches(self._known_names())
        self._hidden = [] if break_graphs else compiled_paths(model)
        self._writer = self._open(settings.plain_config(config), reduce, overwrite, bool(ops))
        with unobserved():
            self._private = find_plain_shards(self._watched, self._ranks, sharded)
        self._step: Step | None = None
        self._control = None
        if seed:
            self._control = Perturbation(model, self._watched, seed, epsilon, self._on_perturbed)
        self._activations = ActivationProbes(
            model,
            self._selection,
            Placer(source, self._context),
            checksums=activation_checksums,
            break_graphs=break_graphs,
        )
        self._hooks = ExitStack()
        for found in self._optimizers:
            self._hooks.enter_context(found.register_step_pre_hook(self._on_optimizer))
        source.report_unclipped(self._on_unclipped, self._hooks)
        self._tracer: OpTracer | None = None
        self._closed = self._ended_unstepped = False
        self._await_step()

    @uncompiled
    def batch(self, batch: object) -> None:
        """Call before each micro-batch's forward pass, with its inputs and targets."""
        if self._step is None:
            self._started = time.perf_counter()
        step = self._running()
        with unobserved():
            samples, lengths = step.inputs.add(batch, self._context)
        if step.inputs.micro_batches == 1:
            self._activations.begin(self._selection.stages_at(self.current_step))
        self._activations.announce(samples, lengths)

    def forget_batches(self, numbers: list[int]) -> None:
        """Leave out these micro-batches of the step, counted from 0: they were not trained on."""
        step = self._running()
        step.inputs = step.inputs.without(numbers)
        self._activations.forget(numbers)

    @uncompiled
    def before_clip(self, *, scale: float | None = None) -> None:
        """Call before gradients are clipped. `scale` is a loss scale that they still carry.

        DeepSpeed's and Megatron's optimizers clip by themselves, and need no call.
        """
        if not self._source.clips:
            self._on_unclipped(lambda _: True, scale)

    @uncompiled
    def step(self, loss: Any = None, **scalars: Any) -> None:
        """Call after `optimizer.step()`, with this rank's loss over the whole step."""
        step = self._current()
        if self._tracer is not None and self._traces(self.current_step):
            self._tracer.stop()
        with unobserved():
            step.parameters.read_buffers(BUFFER_AFTER, self._model, self._selection)
            rate = learning_rate(self._optimizers[0]) if step.rate is None else step.rate
            numbers = start_scalars({"loss": loss, "lr": rate, **scalars})
            tensors = step.parameters.finish()
            report = RankReport(
                rank=self._ranks.rank,
                data_ranks=self._ranks.data_ranks,
                context_ranks=self._ranks.context_ranks,
                scalars=numbers(),
                inputs=step.inputs,
                tensors=tensors,
                outputs=self._activations.finish(),
                stepped=step.stepped,
                seconds=time.perf_counter() - self._started,
                peak_memory=settings.peak_memory(self._device),
                private=self._private,
            )
            reports = self._ranks.gather(report)
            if self._writer is not None:
                generators = settings.generators_digest(self._device)
                self._writer.write_step(self.current_step, reports, generators)
        if self._control is not None:
            self._control.close()
        self._ended_unstepped = bool(step.inputs.micro_batches) and not step.stepped
        self.current_step += 1
        self._await_step()

    def before_save(self, checkpoint: str | os.PathLike[str]) -> None:
        """Record how the model and optimizer are laid out, as `checkpoint` is about to be saved."""
        self._record_layouts(SAVE, checkpoint)

    def after_load(self, checkpoint: str | os.PathLike[str]) -> None:
        """Record how the model and optimizer are laid out, now that `checkpoint` was loaded."""
        self._record_layouts(LOAD, checkpoint)

    def close(self, *, complete: bool = True) -> None:
        """Remove all hooks. Until then, and unless `complete`, the run can never pass."""
        if self._closed:
            return
        self._closed = True
        self._activations.close()
        self._hooks.close()
        if self._control is not None:
            self._control.close()
        if self._tracer is not None:
            self._tracer.close(complete=complete)
        # After an error the other ranks may never come, so nobody is waited for.
        together = complete and self._ranks.connected
        if together:
            self._ranks.gather(None)
        self._note(status="complete" if complete else "failed")
        if together:
            self._ranks.from_first(None)
            self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close(complete=kind is None)

    def _known_names(self) -> list[str]:
        modules = [path or MODEL_OUTPUT for path, _ in modules_of(self._model)]
        return [*modules, *buffers_of(self._model), *(n for w in self._watched for n in w.names)]

    def _open(
        self, config: dict[str, Any], reduce: Reduce, overwrite: bool, traces_ops: bool
    ) -> Writer | None:
        """The first rank claims the directory, and a refusal is raised on every rank."""
        writer, refusal = None, None
        if self._ranks.rank == 0:
            files, recording = RunFiles(self.path), self._recording()
            try:
                files.claim(recording, overwrite=overwrite, traces_ops=traces_ops)
                files.write(ENVIRONMENT, settings.environment(self._device))
                writer = Writer(
                    files, recording, config, settings.mesh_sizes(self._watched), reduce
                )
            except (OSError, UsageError) as error:
                refusal = error
        if (refusal := self._ranks.from_first(refusal)) is not None:
            raise refusal
        return writer

    def _recording(self) -> Recording:
        return Recording(
            status="running",
            first_step=self.current_step,
            world_size=self._ranks.size,
            data_parallel_size=len(self._ranks.data_ranks),
            stages=self._selection.stages,
            names=self._selection.names,
            optimizers=list(map(settings.optimizer_settings, self._optimizers, self._groups)),
            tied=[found.names for found in self._watched if len(found.names) > 1],
            compiled=[path or "the model" for path in self._hidden],
        )

    def _note(self, **facts: Any) -> None:
        if self._writer is not None:
            self._writer.note(**facts)

    def _await_step(self) -> None:
        self._step = None
        self._started = time.perf_counter()  # unless a batch tells better
        self._activations.begin(self._selection.stages_at(self.current_step))

    def _running(self) -> Step:
        """The step in progress, which starts with the first call that belongs to it."""
        if self._closed:
            raise UsageError("this Recorder is closed")
        if self._step is None:
            stages = self._selection.stages_at(self.current_step)
            self._follow_model()
            self._step = Step(ParameterProbes(self._watched, stages, self._exact_up_to))
            with unobserved():
                self._step.parameters.read_start(self._model, self._selection)
            if self._traces(self.current_step):
                self._start_trace()
        return self._step

    def _current(self) -> Step:
        """The step in progress, with the parameters that the model has by now."""
        if self._step is not None and not self._closed:
            self._follow_model()
        return self._running()

    def _follow_model(self) -> None:
        """The loop may replace, add or remove parameters and modules at any time."""
        if self._source.is_outdated():
            self._watched = self._source.watch(self._selection.has_name)
            self._activations.follow_model()
            if self._step is not None:
                self._step.parameters.watched = self._watched

    def _start_trace(self) -> None:
        from parity_cli.capture.ops.tracer import OpTracer

        self._tracer = self._tracer or OpTracer(self.path, self._model)
        self._tracer.start(self.current_step)

    @uncompiled
    def _on_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if capturing_a_graph():
            return None
        if self._step is None and self._ended_unstepped:
            warnings.warn(_OUT_OF_ORDER, stacklevel=1)
        scale = self._source.pending_scale(optimizer, kwargs)
        return self._current().on_optimizer(optimizer, args, kwargs, scale)

    @uncompiled
    def _on_unclipped(self, is_ready: Callable[[Watched], bool], scale: Scale) -> None:
        if not capturing_a_graph():
            step = self._current()
            with unobserved():
                step.parameters.read_unclipped_gradients(is_ready, scale)

    def _on_perturbed(self, control: Control) -> None:
        self._note(control=control)
        if self._step is not None:  # autocast showed itself in the first forward pass
            with unobserved():
                self._step.parameters.keep_weights(self._watched, again=True)

    def _record_layouts(self, event: str, checkpoint: str | os.PathLike[str]) -> None:
        self._follow_model()
        own = {f"model.{name}": layout_of(held) for name, held in buffers_of(self._model).items()}
        with unobserved():
            for found in self._watched:
                for name in found.names:
                    own[f"model.{name}"] = found.weights().layout
                    own |= {f"optimizer.state.{name}.{key}": t.layout for key, t in found.state()}
            layouts = self._ranks.gather(own)
        if self._writer is not None:
            self._writer.files.write_layouts(event, os.fspath(checkpoint), layouts)
