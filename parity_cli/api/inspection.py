"""`parity inspect`: what one side holds, and how parity reads it."""

from typing import Any

from parity_cli.checks.job import Side
from parity_cli.checks.registry import CHECKS
from parity_cli.model.checks import CHECK_NAMES
from parity_cli.model.errors import EvidenceError
from parity_cli.model.report import SCHEMA_VERSION
from parity_cli.model.strict_json import to_strict
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.options import Options


def inspect(path: Argument, **options: Any) -> dict[str, Any]:
    """The evidence in a directory or file, as plain JSON values.

    `problems` lists what could not be read, or says that nothing was found.
    """
    chosen = Options(**options)
    side = Side(locate(path))
    found: dict[str, Any] = {"curves": {}, "tensors": {}, "notes": [], "problems": []}
    for name in CHECK_NAMES:
        try:
            part = CHECKS[name].evidence.describe(side, chosen)
        except EvidenceError as error:
            part = {"problems": [error]}
        for key, value in part.items():
            if isinstance(found.get(key), list):
                found[key] = [*found[key], *value]
            elif isinstance(found.get(key), dict):
                found[key] = {**found[key], **value}
            else:
                found[key] = value
    if not any(value for key, value in found.items() if key != "notes"):
        found["problems"].append(
            EvidenceError(
                side.location,
                "holds no evidence that parity knows",
                "`parity compare-curves`, `compare-configs` or `compare-tensors` says why a "
                "file of their kind cannot be read",
            )
        )
    problems = {str(error): error.next_step for error in found["problems"]}
    found["problems"] = [{"message": text, "next": step} for text, step in problems.items()]
    found["notes"] = list(dict.fromkeys(found["notes"]))
    described: dict[str, Any] = to_strict(
        {"schema_version": SCHEMA_VERSION, "path": str(side.location), **found}
    )
    return described
