"""Where a call comes from: its module, its source line and its part of the step.

They are read off the Python stack. Module hooks would do, but their mere presence changes what
runs: they turn fused paths off, and torch.compile traces into them.
"""

import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from parity_cli.capture.modules import Model, modules_of
from parity_cli.capture.ops import private
from parity_cli.model.names import WRAPPER_ATTRIBUTES

_CAPTURE = os.path.dirname(os.path.dirname(__file__))
_PARITY = os.path.dirname(_CAPTURE) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# These run the user's model. Other code of parity only does tensor work of its own.
_DRIVERS = tuple(os.path.join(_CAPTURE, folder, "") for folder in ("ops", "export"))
_HARNESS = os.path.join(_CAPTURE, "export", "subject.py")  # it does both
_NOT_A_NAME = ("getattr", "_modules", *WRAPPER_ATTRIBUTES)


class _Code(Enum):
    USER = auto()
    MODULE = auto()
    GRAPH = auto()
    BACKWARD = auto()
    HARNESS = auto()
    CLIPPING = auto()
    UNRECORDED = auto()


_OURS = (_Code.HARNESS, _Code.UNRECORDED)


@dataclass(slots=True)
class Site:
    module: str | None = None  # None: outside every module
    source: str | None = None
    node: str | None = None  # of autograd, during the backward pass
    parameter: torch.Tensor | None = None  # whose gradient the node accumulates
    clipping: bool = False
    compiled_root: str | None = None  # the module around the compiled graph that made the call


def _classify_file(file: str) -> _Code | None:
    """None for library code, which tells nothing."""
    if file.startswith(private.GRAPH_CODE):
        return _Code.GRAPH
    if file.startswith(_TORCH):
        special = {private.CLIPPING_FILE: _Code.CLIPPING, private.PLANNING_FILE: _Code.UNRECORDED}
        return special.get(os.path.basename(file))
    if file == _HARNESS:
        return _Code.HARNESS
    if file.startswith(_PARITY):
        return None if file.startswith(_DRIVERS) else _Code.UNRECORDED
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    generated = file.startswith("<") and not re.match(r"<(stdin|string>|ipython|python)", file)
    return None if standard or generated or "torchinductor" in file else _Code.USER


@cache
def _classify(file: str, function: str) -> _Code | None:
    special = {private.MODULE_CALL: _Code.MODULE, private.BACKWARD_CALL: _Code.BACKWARD}
    if file.startswith(_TORCH) and function in special:
        return special[function]
    return _classify_file(file)


@cache
def source_line(file: str, line: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def is_user_file(file: str) -> bool:
    return _classify_file(file) is _Code.USER


def user_line(stack_trace: str | None) -> str | None:
    """The innermost line of the user's code in a formatted stack."""
    for file, line in reversed(re.findall(r'File "(.+?)", line (\d+)', stack_trace or "")):
        if is_user_file(file):
            return source_line(file, int(line))
    return None


class Sites:
    def __init__(self, model: Model | None) -> None:
        self._paths: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._known_paths: set[str] = set()
        self._adopts_roots = model is None
        self._origins: dict[int | None, Site] = {}  # by the number of the autograd node made
        self._graph_lines: dict[tuple[CodeType, int], tuple[str | None, str | None]] = {}
        if model is not None:
            self._name_modules(model)

    def locate(self) -> Site | None:
        """The site of the running call. None for one that is no part of the user's step."""
        site = Site()
        graph_path, in_module = None, False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (site.module is None or site.source is None):
            running = frame.f_code
            if (code := _classify(running.co_filename, running.co_name)) is None:
                pass
            elif code is _Code.USER:
                site.source = site.source or source_line(running.co_filename, frame.f_lineno)
            elif code is _Code.MODULE and site.module is None:
                site.module, in_module = self._module_path(frame), True
            elif code is _Code.GRAPH and graph_path is None and site.module is None:
                graph_path, source = self._graph_line(frame)
                site.source = site.source or source
            elif code is _Code.CLIPPING:
                site.clipping = True
            elif code is _Code.BACKWARD or (code is _Code.HARNESS and in_module):
                break
            elif code in _OURS and site.source is None and site.module is None:
                return None
            frame = frame.f_back
        self._inherit_from_forward(site)
        if graph_path is not None:
            site.compiled_root = site.module or ""
            site.module = self._within(site.compiled_root, graph_path)
        if (number := private.newest_node_number()) is not None:
            self._origins.setdefault(number, site)
        return site

    def _inherit_from_forward(self, site: Site) -> None:
        if (node := private.autograd_node()) is None:
            return
        site.node, site.parameter = node.name(), getattr(node, "variable", None)
        if origin := self._origins.get(private.node_number(node)):
            site.source = site.source or origin.source
            if site.module is None:
                compiled = origin.compiled_root is not None
                site.module = origin.compiled_root if compiled else origin.module

    def _name_modules(self, root: Model) -> None:
        for path, module in modules_of(root):
            self._known_paths.add(self._paths.setdefault(module, path))

    def _module_path(self, frame: FrameType) -> str | None:
        module = frame.f_locals.get("self")
        if not isinstance(module, torch.nn.Module):
            return None
        if self._adopts_roots and module not in self._paths:
            if isinstance(module, torch.fx.GraphModule):
                return None
            self._name_modules(module)
        return self._paths.get(module)

    def _graph_line(self, frame: FrameType) -> tuple[str | None, str | None]:
        key = frame.f_code, frame.f_lineno
        if key not in self._graph_lines:
            self._graph_lines[key] = _node_origin(frame.f_locals.get("self"), frame.f_lineno)
        return self._graph_lines[key]

    def _within(self, root: str, path: str) -> str:
        """A graph names modules from the function that was compiled, which may be any."""
        parts = path.split(".") if path else []
        for start in range(len(parts)):
            for prefix in ([root] if root else [], []):
                if (joined := ".".join([*prefix, *parts[start:]])) in self._known_paths:
                    return joined
        return root


def _node_origin(graph: Any, line: int) -> tuple[str | None, str | None]:
    """The module path and source line of the FX node that a line of generated code runs."""
    if not isinstance(graph, torch.fx.GraphModule):
        return None, None
    text = "".join(graph.code.splitlines()[line - 1 : line])
    name = re.split(r"[ :]", text.strip())[0]
    meta: dict[str, Any] = next((node.meta for node in graph.graph.nodes if node.name == name), {})
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    written = str(list(stack.values())[-1][0]) if stack else ""
    return dotted_path(written), user_line(meta.get("stack_trace"))


def dotted_path(written: str) -> str:
    """`layers.0` from any of torch's spellings, such as `L['self']._modules['layers'][0]`."""
    words = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", written))
    return ".".join(word for word in words if word not in _NOT_A_NAME)
