"""Describing the commands and the Python names as plain data."""

import dis
import enum
import importlib
import inspect

import typer

_PROTOCOLS = {"__bool__", "__call__", "__contains__", "__enter__", "__exit__", "__getitem__"}
_PROTOCOLS |= {"__iter__", "__len__"}


def commands():
    """Each command's parameters, hidden ones included, by the words that call it."""
    from parity_cli.cli.app import build_app

    def walk(words, command):
        yield " ".join(words), command
        for name, child in getattr(command, "commands", {}).items():
            yield from walk([*words, name], child)

    root = typer.main.get_command(build_app())
    return {words: _parameters(command) for words, command in walk(["parity"], root)}


def _parameters(command):
    arguments, flags = [], {}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            arguments.append({"many": parameter.nargs != 1, "required": parameter.required})
            continue
        takes = "nothing" if parameter.is_flag else parameter.type.name
        for flag in parameter.opts:
            flags[flag] = {"takes": list(getattr(parameter.type, "choices", ())) or takes}
            flags[flag] |= {"many": parameter.multiple, "required": parameter.required}
    return {"arguments": arguments, "flags": flags}


def signature(function):
    """[name, kind] for each parameter, followed by its default where it has one."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [_default(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return repr(value) if isinstance(value, str | int | float | None) else "..."


def _own(thing):
    return getattr(thing, "__module__", "").startswith("parity_cli")


def describe_class(kind):
    bases = [base.__name__ for base in kind.__mro__ if base.__module__ == "builtins"]
    if issubclass(kind, enum.Enum):
        described = {"values": {member.name: member.value for member in kind}}
    elif _own(kind.__init__) or hasattr(kind, "__struct_fields__") or hasattr(kind, "_fields"):
        described = {"signature": signature(kind)}
    else:
        described = {}
    attributes, methods = set(), {}
    for base in filter(_own, kind.__mro__):
        attributes |= {*inspect.get_annotations(base), *vars(base)}
        attributes |= _assigned_by(vars(base).get("__init__"))
    attributes = {name for name in attributes if not name.startswith("_") or name in _PROTOCOLS}
    for name in sorted(attributes):
        if inspect.isroutine(method := getattr(kind, name, None)) and _own(method):
            methods[name] = signature(method)
    return described | {"bases": bases, "attributes": sorted(attributes), "methods": methods}


def _assigned_by(initializer):
    if not inspect.isfunction(initializer):
        return set()
    steps = list(dis.get_instructions(initializer))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def describe(module_name, name):
    thing = getattr(importlib.import_module(module_name), name)
    if inspect.isclass(thing):
        return describe_class(thing)
    return {"signature": signature(thing)} if inspect.isroutine(thing) else {}
