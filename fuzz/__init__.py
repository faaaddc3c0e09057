"""One harness for each parser.

`seeds()` returns valid inputs. `parse(data)` may raise EvidenceError, and nothing else.
"""

import pkgutil
from contextlib import suppress
from importlib import import_module

from parity_cli.model.errors import EvidenceError

HARNESSES = [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]


def load(name):
    """The harness's seeds, and its parser with refusals swallowed."""
    harness = import_module(f"fuzz.{name}")

    def parse(data):
        with suppress(EvidenceError):
            harness.parse(data)

    return harness.seeds(), parse
