"""What `parity record` tells the processes of a command, and what they tell it."""

from typing import Any

from msgspec import Struct

PLAN_VARIABLE = "PARITY_ATTACH"  # holds a Plan, as JSON. launch/site/sitecustomize.py reads it too
CONTROL_VARIABLE = "PARITY_CONTROL"


class Plan(Struct, frozen=True, kw_only=True):
    folder: str = ""  # of the recording
    mailbox: str = ""  # a folder in which each process keeps its `Seen`, as PID.json
    max_steps: int | None = None
    seed: int | None = None
    models: tuple[str, ...] = ()  # names of variables or classes
    accumulation: int | None = None  # backward passes in a step, for a loop with no optimizer
    no_dropout: bool = False
    fair: bool = False  # for `run`: dropout that is off scales instead, and norms sum alike
    float32: bool = False
    round_to: str | None = None  # the dtype to which a float32 control rounds its layers' outputs
    save_start: str | None = None  # a file for the initial weights
    load_start: str | None = None
    redirect: bool = False  # a Recorder of the script's own writes to `folder` too
    options: dict[str, Any] = {}  # of the Recorder, with `steps` and `ops` as text


class Seen(Struct, kw_only=True):
    """What one process has learnt so far."""

    problem: str | None = None  # why it cannot be recorded
    next_step: str = ""
    rank: int | None = None  # known once it records
    ranks: int = 1
    found: dict[str, str] = {}  # for people
    own_folder: str | None = None  # where the script's own Recorder writes
    steps: int = 0  # known once it has ended
    stopped: bool = False  # by `max_steps`
    crashed: bool = False
    clips: bool = False
    compiled: bool = False  # the model is called by a compiled function
    relaid_norms: bool = False  # a norm was given channels_last, and ran contiguously
    kinks: bool = False  # the first backward pass came by a ReLU, a max-pool or the like
    narrow: list[str] = []  # the 16-bit dtypes that autocast or FSDP2 were set up with
    narrow_result: str | None = None  # an operator that gave 16 bits in spite of `float32`
    dropout: dict[int, list[float]] = {}  # step -> its rates, where they changed
    traced_dropout: list[float] = []  # the rates inside compiled code
