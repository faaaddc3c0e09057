"""`parity record`: from a command to a recording, or to the reason why there is none."""

import os
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec.structs import replace

from parity_cli.launch.process import Command, Ending, execute, spelt
from parity_cli.model import strict_json
from parity_cli.model.atomic import write_atomically
from parity_cli.model.attachment import CONTROL_VARIABLE, Plan, Seen
from parity_cli.model.errors import EvidenceError, UsageError, suggest
from parity_cli.model.names import as_names
from parity_cli.model.probes import PROBE_STAGES
from parity_cli.model.recording import RECORDING_FILE, DropoutRates, Recording
from parity_cli.model.steps import step_test
from parity_cli.model.wording import count

Announce = Callable[[str], None]
RECORDER_OPTIONS = (
    *("steps", "stages", "names", "first_step", "reduce", "sharded", "control"),
    *("control_precision", "ops", "exact_up_to", "activation_checksums", "break_graphs"),
    "overwrite",
)
_OWN_FILES = ("*.jsonl", "config.json", "environment.json", RECORDING_FILE, "*/rank*.jsonl")
_READ_OUTPUT = "read its output, and make it run by itself"


@dataclass(frozen=True)
class Recorded:
    """A command's finished recording."""

    path: Path
    steps: int
    found: dict[str, str]  # the model, the optimizer, the batch and so on, for people


def record(
    path: str | os.PathLike[str],
    command: Command,
    *,
    max_steps: int | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    model: str | Sequence[str] = (),
    accumulation: int | None = None,
    no_dropout: bool = False,
    announce: Announce | None = None,
    **options: Any,
) -> Recorded:
    """Run a training command, unedited, and record it into `path`.

    `command` is a shell command, or a program and its arguments. `options` are the Recorder's,
    with `steps` and `ops` as text, such as "1,5:8". A command that cannot be recorded raises
    EvidenceError. `announce` is given lines of progress.
    """
    plan = plan_of(command, timeout, max_steps, seed, model, accumulation, no_dropout, options)
    folder = Path(path).absolute()
    if (folder / RECORDING_FILE).exists():
        if not options.get("overwrite"):
            raise UsageError(
                f"{path} holds a recording. Choose another folder, or add --overwrite."
            )
        _amend(folder, status="failed")
    seen = launch(command, folder, plan, timeout=timeout, announce=announce)
    return Recorded(folder, seen.steps, seen.found)


def plan_of(
    command: Command,
    timeout: float | None,
    max_steps: int | None,
    seed: int | None,
    model: str | Sequence[str],
    accumulation: int | None,
    no_dropout: bool,
    options: dict[str, Any],
) -> Plan:
    """Everything that can be refused before a process starts is refused here."""
    if not spelt(command).strip():
        raise UsageError("The command is empty.")
    positive = {"timeout": timeout, "max-steps": max_steps, "accumulation": accumulation}
    for flag, value in positive.items():
        if value is not None and not value > 0:
            raise UsageError(f"--{flag} must be above 0.")
    if seed is not None and not 0 <= seed < 2**32:
        raise UsageError("--seed must be from 0 to 2**32 - 1, for NumPy.")
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in options.items():
        if name not in RECORDER_OPTIONS:
            raise UsageError(f"{name!r} is not an option. {suggest(name, RECORDER_OPTIONS)}")
        if name in ("steps", "ops"):
            step_test(value)
    if "stages" in options:
        given = (part for item in as_names(options["stages"]) for part in item.split(","))
        options["stages"] = [stage for stage in given if stage not in ("", "none")]
        for stage in options["stages"]:
            if stage not in PROBE_STAGES:
                raise UsageError(f"{stage!r} is not a stage. {suggest(stage, PROBE_STAGES)}")
    return Plan(
        max_steps=max_steps,
        seed=seed,
        models=tuple(as_names(model)),
        accumulation=accumulation,
        no_dropout=no_dropout,
        options=options,
    )


def launch(
    command: Command,
    folder: Path,
    plan: Plan,
    *,
    timeout: float | None,
    announce: Announce | None,
    log: Path | None = None,
) -> Seen:
    """Record the command. Returns what its first rank saw."""
    environment = dict(os.environ)
    if plan.seed is not None:
        environment.setdefault("PYTHONHASHSEED", str(plan.seed))
    if log is not None:  # one of several runs, whose output is read after it has ended
        environment.pop(CONTROL_VARIABLE, None)
        environment.setdefault("PYTHONUNBUFFERED", "1")
    untold = [announce] if announce else []

    def on_news(seen: list[Seen]) -> None:
        for each in seen:
            if each.rank == 0 and each.steps and untold:
                untold.pop()(f"found {described(each.found)}")

    with (
        TemporaryDirectory(prefix="parity-") as mailbox,
        log.open("wb") if log else nullcontext() as output,
    ):
        plan = replace(plan, folder=str(folder), mailbox=mailbox)
        try:
            ending = execute(
                command, plan, environment=environment, log=output, timeout=timeout, on_news=on_news
            )
        except (FileNotFoundError, PermissionError) as refusal:
            problem = f"cannot be started: {refusal.strerror}"
            raise _failure(command, problem, "check the program's name", "command_failed") from None
    recording = sorted((each for each in ending.seen if each.rank is not None), key=_rank)
    first = recording[0] if recording else Seen()
    error = _why_unusable(command, ending, first, timeout)
    if first.own_folder and first.rank == 0:
        _copy(Path(first.own_folder), folder)
    if first.rank == 0:
        _amend(folder, **_conclusions(first, plan), status="failed" if error else "complete")
    if error is not None:
        raise error
    return first


def described(found: dict[str, str]) -> str:
    return "; ".join(f"{key}: {text}" for key, text in found.items())


def _rank(seen: Seen) -> int:
    return seen.rank or 0


def _failure(command: Command, problem: str, next_step: str, code: str) -> EvidenceError:
    return EvidenceError(f"`{spelt(command)}`", problem, next_step, code=code)


def _why_unusable(
    command: Command, ending: Ending, first: Seen, timeout: float | None
) -> EvidenceError | None:
    so_far = f"after {count(first.steps, 'step')}" if first.steps else "before its first step"
    for each in ending.seen:
        if each.problem is not None:
            return _failure(command, each.problem, each.next_step, "cannot_attach")
    if first.stopped:
        return None
    if ending.timed_out:
        problem = f"was still running after {timeout:g} s, and was stopped"
        return _failure(command, problem, "see where it hangs, or raise --timeout", "timed_out")
    if ending.exit_code or any(each.crashed for each in ending.seen):
        problem = f"{_fate(ending.exit_code)} {so_far}"
        return _failure(command, problem, _READ_OUTPUT, "command_failed")
    if not ending.attached:
        advice = (
            "start the training on this machine, in the foreground, without Python's -I, -E or "
            "-S; where a script sets PYTHONPATH, let it keep the old value"
        )
        problem = "never trained: no Python process that parity could reach imported torch"
        return _failure(command, problem, advice, "never_trained")
    if not first.steps:
        problem = "never trained: no optimizer finished a step after a forward and backward pass"
        advice = "let it train for a step; if it did, add the Recorder to its loop"
        return _failure(command, problem, advice, "never_trained")
    return None


def _fate(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"was killed ({signal.strsignal(-exit_code)})"
    return f"ended with exit code {exit_code}" if exit_code else "raised an exception"


def _conclusions(seen: Seen, plan: Plan) -> dict[str, Any]:
    facts: dict[str, Any] = {"compiled": ["the model"]} if seen.compiled else {}
    if plan.no_dropout:
        facts["dropout"] = DropoutRates(
            changes=sorted(seen.dropout.items()), traced=seen.traced_dropout, scaled=plan.fair
        )
    return facts


def _amend(folder: Path, **facts: Any) -> None:
    file = folder / RECORDING_FILE
    try:
        recording = msgspec.json.decode(file.read_bytes(), type=Recording)
    except (OSError, msgspec.DecodeError):
        return  # and so it can never pass
    write_atomically(file, strict_json.dumps(replace(recording, **facts)))


def _copy(source: Path, target: Path) -> None:
    for file in {file for pattern in _OWN_FILES for file in source.glob(pattern)}:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if not (copy.exists() and copy.samefile(file)):
            shutil.copyfile(file, copy)
