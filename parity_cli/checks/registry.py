"""The spec of every check that `model/checks.py` names."""

from importlib import import_module

from parity_cli.checks.spec import CheckSpec
from parity_cli.model.checks import CHECK_NAMES

CHECKS: dict[str, CheckSpec] = {
    name: import_module(f"parity_cli.checks.{name}").SPEC for name in CHECK_NAMES
}
