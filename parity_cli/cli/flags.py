"""Every shared flag, declared once. A command picks its flags with `takes`."""

from collections.abc import Callable
from copy import copy
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, TypeVar, get_args

import typer

Command = TypeVar("Command", bound=Callable[..., Any])
Flags = list[Parameter]
Baseline = Annotated[str, typer.Argument(metavar="BASELINE", help="The run that you trust.")]


def _flag(name: str, kind: Any, text: str, metavar: str | None = None, *short: str) -> Parameter:
    option = typer.Option(
        "--" + name.replace("_", "-"), *short, help=text, metavar=metavar, show_default=False
    )
    default, kind = (False, bool) if kind is bool else (None, kind | None)
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def hidden(flag: Parameter) -> Parameter:
    """The flag, accepted but left out of the help."""
    kind, option = get_args(flag.annotation)
    option = copy(option)
    option.hidden = True
    return flag.replace(annotation=Annotated[kind, option])


_MANY = list[str]

POLICY = [
    _flag("policy", str, "TOML, YAML or JSON. Default: parity.toml, else pyproject.toml.", "FILE")
]
BOUNDS = [
    _flag("rtol", float, "Each value needs abs(c - b) <= atol + rtol * abs(b).", "X"),
    _flag("atol", float, "See --rtol. Either flag overrides the policy.", "X"),
]
MODULE_BOUNDS = [
    _flag("rtol", float, "Bound the relative L2 error, in place of the default limit.", "X"),
    _flag("atol", float, "Bound the largest gap, in place of the default limit.", "X"),
]
IGNORE = [_flag("ignore", _MANY, "Leave out names that match. Repeatable.", "GLOB")]
RELATION = [
    _flag("topology", Literal["same", "cross"], "The tolerance tier. Default: from the configs."),
    _flag("resume", bool, "The candidate continues from a checkpoint of the baseline."),
]
SELECTION = [
    _flag("only", _MANY, "Run just these checks, comma-separated.", "CHECKS"),
    _flag("skip", _MANY, "Leave out these checks, comma-separated.", "CHECKS"),
]
NOISE = [
    _flag("control", _MANY, "Take limits from this control run's noise. Repeatable.", "RUN"),
    _flag("noise", str, "Take limits from a file made by `parity calibrate`.", "FILE"),
    _flag("envelope", bool, "The runs have different seeds: judge the loss by their envelope."),
]
INPUTS = [
    _flag("require_inputs", bool, "Unverified inputs are BLOCKED."),
    _flag("assume_same_inputs", bool, "Waive absent input hashes in case evidence."),
    _flag("trust_inputs", bool, "Let the numbers decide even where the input hashes differ."),
]
CURVE_READING = [
    _flag(
        "metric", _MANY, "Compare this scalar, under each side's key. Repeatable.", "BASE[=CAND]"
    ),
    _flag("run", _MANY, "Choose among several runs in one side.", "BASE[=CAND]"),
    _flag("pattern", str, "Read a log with a regex whose named groups are step, loss, …", "REGEX"),
]
STEPS = [
    _flag("steps", str, "Compare only this range of steps, both ends included.", "A:B"),
    _flag("step_offset", int, "Add N to the candidate's steps.", "N"),
]
TENSORS = [
    _flag("values", bool, "Also compare nested checkpoints, such as checkpoint-500/."),
    _flag("weights_only", bool, "Compare only the parameters and buffers of checkpoints."),
    _flag(
        "preset",
        Literal["dtype", "storage"],
        "Bounds as in torch.testing, or rounding to the stored type.",
    ),
    _flag("base", str, "Merge adapters into this model, and judge the change from it.", "MODEL"),
    _flag("allow_cast", bool, "Permit differing dtypes."),
    _flag("equal_nan", bool, "Let NaN agree with NaN in tensors."),
    _flag("rename", _MANY, "Change names before pairing them. Repeatable.", "REGEX=NEW"),
    _flag("map", str, "Pair converted tensors: auto, content, a known layout or a file.", "MAP"),
    _flag("gates", str, "Judge tensors by the gates frozen in this file.", "FILE"),
    _flag("threads", int, "Threads that read tensors. Default: one for each core.", "N"),
    _flag("scheduler", str, "Spread tensors over this Dask cluster.", "ADDRESS"),
]
OPS = [_flag("allow_structure", bool, "Accept extra or different operators in op traces.")]
LOGPROBS = [
    _flag("max_kl", float, "Bound the KL estimate between two sets of log-probabilities.", "X")
]
JSON = [_flag("json", str, "Write JSON; - is standard output.", "FILE")]
REPORTS = [
    *JSON,
    _flag("junit", str, "Write a JUnit report; - is standard output.", "FILE"),
    _flag("markdown", str, "Write a Markdown report; - is standard output.", "FILE"),
    _flag("html", str, "Write a self-contained page; - is standard output.", "FILE"),
]
VERBOSE = [_flag("verbose", bool, "Show more.", None, "-v")]
_DEBUG = _flag("debug", bool, "Show the traceback of an internal error.")

ATTACHING = [
    _flag("timeout", float, "Stop a command that runs for longer. Default: never.", "SECONDS"),
    _flag("seed", int, "Seed Python, NumPy and torch before the script starts.", "N"),
    _flag("no_dropout", bool, "Turn dropout off, and compare its rates instead."),
    _flag("model", _MANY, "The model's variable or class, where there are several.", "NAME"),
    _flag("accumulation", int, "With no torch optimizer: backward passes in one step.", "N"),
]
PROBING = [
    _flag("stages", _MANY, "Probe only these stages, comma-separated, or none.", "STAGES"),
    _flag("names", _MANY, "Probe only these parameters and modules. Repeatable.", "GLOB"),
    _flag("reduce", Literal["mean", "sum", "none"], "How the ranks' losses combine."),
    _flag("sharded", _MANY, "Plain parameters that are shards of a larger one.", "GLOB"),
    _flag("exact_up_to", int, "Store tensors of at most N elements whole.", "N"),
    _flag("break_graphs", bool, "Record outputs inside compiled code, which changes its kernels."),
]
RECORDING = [
    _flag("steps", str, "Probe only these steps, such as 1,2,10:12.", "STEPS"),
    _flag("ops", str, "Also trace the operators of these steps.", "STEPS"),
    _flag("first_step", int, "The number of the first step, after a resume.", "N"),
    _flag("control", int, "Make this run a control, from 1.", "N"),
    _flag("control_precision", str, "The dtype whose rounding a control imitates.", "DTYPE"),
    _flag("no_activation_checksums", bool, "Faster on an accelerator, but cannot prove equality."),
    _flag("overwrite", bool, "Replace the recording that DIR holds."),
]
TRIAL = [
    _flag("out", str, "Keep recordings and logs here. Default: a new folder in .parity/.", "DIR"),
    _flag("reuse", bool, "Reuse the baseline and its controls. Only if its code has not changed."),
    _flag("same_start", bool, "Give the candidate the baseline's initial weights."),
    _flag("assume_same_inputs", bool, "Let the numbers decide even where the batches differ."),
]

JUDGING = [*POLICY, *BOUNDS, *IGNORE, *SELECTION, *NOISE, *INPUTS, *CURVE_READING, *STEPS]
JUDGING += [*TENSORS, *OPS, *LOGPROBS]


def takes(*groups: Flags) -> Callable[[Command], Command]:
    """Give a command these flags, and --debug. They arrive in its `**flags`."""

    def decorate(command: Command) -> Command:
        own = [p for p in signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *(flag for group in groups for flag in group), _DEBUG]
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def api_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, without those that only shape the output."""
    for_output = {flag.name for flag in (*REPORTS, *VERBOSE, _DEBUG)}
    return {
        name: value for name, value in flags.items() if name not in for_output and value is not None
    }


def example(*lines: str) -> str:
    """A help epilog whose lines are not rewrapped."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)
