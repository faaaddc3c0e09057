"""Every private interface of torch that the export check relies on."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from importlib import import_module
from io import StringIO
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree

from parity_cli.model.errors import UsageError, suggest

Backend = Callable[..., Any]

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `[0]['logits']`."""
    return [(_pytree.keystr(path), leaf) for path, leaf in _pytree.tree_flatten_with_path(tree)[0]]


class DraftFailure(NamedTuple):
    kind: str
    data: dict[str, Any]
    stack: list[tuple[str, int]]  # outermost first


def draft_export(*arguments: Any, **options: Any) -> tuple[Any, list[DraftFailure]]:
    """A program traced with real tensors, and the assumptions that it took to get one."""
    if not hasattr(torch.export, "draft_export"):
        raise NotImplementedError(f"torch {torch.__version__} has no torch.export.draft_export")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs,
        mock.patch.dict(os.environ, TORCH_DTRACE=os.environ.get("TORCH_DTRACE", logs)),
    ):
        program = torch.export.draft_export(*arguments, **options)
    # The report itself only knows the files that no earlier draft has named.
    interned = import_module("torch._logging.structured").INTERN_TABLE
    files = {number: file for file, number in interned.items()}
    return program, [
        DraftFailure(
            failure.failure_type.name.lower(),
            failure.data,
            [
                (files.get(frame["filename"], str(frame["filename"])), frame["line"])
                for frame in failure.data.get("user_stack") or ()
            ],
        )
        for failure in program._report.failures  # type: ignore[attr-defined]
    ]


def is_bad_request(error: Exception) -> bool:
    """Whether torch refused the dynamic shapes as such, before it looked at the model."""
    return getattr(getattr(error, "error_type", None), "name", "") == "INVALID_INPUT"


@contextmanager
def quietly() -> Iterator[None]:
    """torch logs and prints whole graphs about the failures that become our findings."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    # Only the handlers that print: a draft collects its failures through another one.
    names = [name for name in logging.root.manager.loggerDict if name.split(".")[0] == "torch"]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    stderr = sys.stderr
    with (
        ExitStack() as stack,
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(StringIO()),
    ):
        for handler in handlers:
            if getattr(handler, "stream", None) in (sys.__stderr__, stderr):
                handler.addFilter(drop)
                stack.callback(handler.removeFilter, drop)
        yield


def find_backend(backend: str | Backend) -> Backend:
    if not isinstance(backend, str):
        return backend
    known = torch.compiler.list_backends(exclude_tags=())
    if backend not in known:
        raise UsageError(f"torch.compile has no backend {backend!r}. {suggest(backend, known)}")
    found: Backend = import_module("torch._dynamo").lookup_backend(backend)
    return found


@contextmanager
def compiling_faithfully() -> Iterator[None]:
    """Never fall back to eager in silence, and draw random numbers as eager does."""
    wanted: dict[str, dict[str, object]] = {
        "torch._dynamo.config": {
            "suppress_errors": False,
            "cache_size_limit": 1 << 16,
            "accumulated_cache_size_limit": 1 << 16,
        },
        "torch._inductor.config": {"fallback_random": True},
    }
    with ExitStack() as stack:
        for module, settings in wanted.items():
            config = import_module(module)
            stack.enter_context(
                config.patch({k: v for k, v in settings.items() if hasattr(config, k)})
            )
        yield
