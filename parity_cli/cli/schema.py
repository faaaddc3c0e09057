"""`parity schema`."""

from typing import Annotated, Any

import typer

from parity_cli.api.schemas import schema, schema_names
from parity_cli.cli.flags import example, takes
from parity_cli.model.strict_json import dumps
from parity_cli.reports.destinations import STANDARD_OUTPUT, write_output


@takes()
def _schema(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            help="report, policy or an evidence file. Without it, the names are listed.",
            autocompletion=schema_names,
        ),
    ] = None,
    **flags: Any,
) -> int:
    """Print a JSON Schema."""
    listing = "".join(f"{known}\n" for known in schema_names()).encode()
    write_output(STANDARD_OUTPUT, listing if name is None else dumps(schema(name), indent=2))
    return 0


def register(app: typer.Typer) -> None:
    app.command("schema", epilog=example("parity schema report > report.schema.json"))(_schema)
