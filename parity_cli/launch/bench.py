"""The folder of one `parity run`: a recording, a log and a receipt for each run in it."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from uuid import uuid4

import msgspec

from parity_cli.api.calibrate import calibrate
from parity_cli.launch.process import Command, spelt
from parity_cli.launch.recording import Announce, launch
from parity_cli.model.atomic import write_atomically
from parity_cli.model.attachment import Plan, Seen
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.version import VERSION
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms

HOME = Path(".parity")
_MARKER = ".parity-run"
_TAIL_BYTES, _TAIL_LINES = 8192, 12


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """A run is reused only for the very same request."""

    command: str
    directory: str
    plan: Plan
    after: str  # the identity of the baseline that it is measured against
    parity_version: str = VERSION


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = 1
    request: Request
    identity: str
    seen: Seen


@dataclass(frozen=True)
class Run:
    folder: Path
    log: Path
    receipt: Receipt

    @property
    def seen(self) -> Seen:
        return self.receipt.seen


class RunFailed(Exception):
    def __init__(self, name: str, error: EvidenceError, log: Path) -> None:
        super().__init__(name, error, log)
        self.name, self.error, self.log = name, error, log


class Bench:
    def __init__(self, folder: Path, *, reuse: bool, timeout: float | None, announce: Announce):
        self.folder, self.announce = folder, announce
        self.reused: list[str] = []
        self._reuse, self._timeout = reuse, timeout

    def record(self, name: str, command: Command, plan: Plan, *, after: Run | None = None) -> Run:
        folder, log = self.folder / name, self.folder / f"{name}.log"
        file = self.folder / f"{name}.json"
        basis = after.receipt.identity if after else ""
        request = Request(command=spelt(command), directory=os.getcwd(), plan=plan, after=basis)
        earlier = _receipt(file) if self._reuse and not name.startswith("candidate") else None
        if earlier and folder.is_dir() and _text(earlier.request) == _text(request):
            self.announce(f"reusing {folder}")
            self.reused.append(name)
            return Run(folder, log, earlier)
        file.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        self.announce(f"recording {name}: {spelt(command)}")
        tells = self.announce if name in ("baseline", "candidate") else None
        try:
            seen = launch(
                command, folder.absolute(), plan, timeout=self._timeout, announce=tells, log=log
            )
        except EvidenceError as error:
            raise RunFailed(name, error, log) from None
        receipt = Receipt(request=request, identity=uuid4().hex, seen=seen)
        write_atomically(file, msgspec.json.encode(receipt))
        return Run(folder, log, receipt)

    def noise(self, baseline: Run, controls: list[Run], options: dict[str, Any]) -> Path:
        """The controls' noise file. It is measured again if anything that it rests on changes."""
        basis = [[run.receipt.identity for run in controls], load_terms(Options(**options)).policy]
        key = sha256(repr([*basis, options.get("ignore")]).encode()).hexdigest()[:8]
        file = self.folder / f"{baseline.folder.name}-noise-{key}.json"
        if not file.exists():
            calibrate(baseline.folder, [run.folder for run in controls], file, **options)
        return file


def _text(request: Request) -> bytes:
    return msgspec.json.encode(request, order="sorted")


def _receipt(file: Path) -> Receipt | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Receipt)
    return None


def folder_for(out: str | os.PathLike[str] | None, baseline: Command, *, reuse: bool) -> Path:
    """Only a folder that is empty, or that an earlier `parity run` made, is written to."""
    folder = Path(out) if out is not None else _latest_of(baseline) if reuse else None
    try:
        if folder is None:
            write_atomically(HOME / ".gitignore", "*\n")
            folder = HOME / Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=HOME)).name
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _MARKER).exists() and any(folder.iterdir()):
            raise UsageError(f"--out {folder} holds other files. Choose a new or empty folder.")
        (folder / _MARKER).touch()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder or HOME}: {error.strerror}.") from None
    return folder


def _latest_of(baseline: Command) -> Path | None:
    for file in sorted(HOME.glob("*/baseline.json"), reverse=True):
        if (receipt := _receipt(file)) and receipt.request.command == spelt(baseline):
            return file.parent
    return None


def end_of(log: Path) -> list[str]:
    """The last lines, each as a terminal would have left it."""
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = stream.read().decode(errors="replace").split("\n")
    shown = (line.rstrip().rpartition("\r")[2] for line in lines)
    return [line for line in shown if line][-_TAIL_LINES:]
