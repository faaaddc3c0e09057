"""One test's goldens: where they are, and checking or rewriting them."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity_cli.api.assembly import assemble
from parity_cli.model.errors import UsageError
from parity_cli.model.finding import blocked
from parity_cli.model.report import Report, conclude
from parity_cli.testing.comparisons import ParityError, assert_passed, compare_values
from parity_cli.testing.goldens import save_goldens
from parity_cli.testing.leaves import flatten
from parity_cli.testing.traces import StepTrace
from parity_cli.testing.update_flag import UPDATE_FLAG

_LONGEST_NAME = 100


def _file_name(name: str) -> str:
    """Distinct for distinct names, even where the file system ignores case."""
    safe = re.sub(r"[^a-z0-9_.-]+", "_", name.lower())[:_LONGEST_NAME]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{name}.npz" if safe == name else f"{safe.strip('_')}-{digest}.npz"


class GoldenCheck:
    """What the `parity_golden` fixture gives. `on_update` is None unless goldens are rewritten."""

    def __init__(
        self, test_file: Path, test: str, on_update: Callable[[Path], None] | None
    ) -> None:
        self._folder = test_file.parent / "goldens" / test_file.stem
        self._test = test
        self._on_update = on_update
        self._uses: Counter[str] = Counter()

    def __call__(
        self,
        candidate: object,
        name: str | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Hold `candidate` to its golden, with the keywords of `compare_values`."""
        __tracebackhide__ = True
        path = self._next_path(name)
        if self._on_update is not None:
            _rewrite(path, candidate, meta)
            self._on_update(path)
        elif not path.exists():
            raise ParityError(_missing(path))
        # Also after a rewrite, so that a golden that could never pass is not committed.
        assert_passed(compare_values(path, candidate, **options))

    def _next_path(self, name: str | None) -> Path:
        stem = self._test if name is None else f"{self._test}.{name}"
        self._uses[stem] += 1
        repeat = f"#{self._uses[stem]}" if self._uses[stem] > 1 else ""
        return self._folder / _file_name(stem + repeat)


def _rewrite(path: Path, candidate: object, meta: Mapping[str, Any] | None) -> None:
    if isinstance(candidate, StepTrace):
        meta = {**candidate.metadata, **(meta or {})}
        candidate = candidate.tensors
    if not flatten(candidate):
        raise UsageError(f"There is nothing to save in {path}: the candidate is empty.")
    save_goldens(path, candidate, meta)


def _missing(path: Path) -> Report:
    advice = f"run pytest with {UPDATE_FLAG}, review the file, and commit it"
    finding = blocked("missing", f"the golden {path} does not exist", advice, file=str(path))
    result = conclude("tensors", [finding], compared=0)
    return assemble([result], baseline=str(path))
