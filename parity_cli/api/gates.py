"""`parity gates check`: no gate and no policy was loosened."""

from parity_cli.api.assembly import assemble
from parity_cli.checks.loosening import compare_gates, compare_policies
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.report import Report
from parity_cli.model.source import Location
from parity_cli.readers.documents import read_document
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.gate_file import GateFile, parse_gate_file
from parity_cli.terms.loading import read_policy
from parity_cli.terms.options import Options
from parity_cli.terms.policy import Policy


def gates_check(old: Argument, new: Argument) -> Report:
    """FAIL if the new gate file or policy could pass anything that the old one fails.

    Raises UsageError if either file is not valid, or if they are of different kinds.
    """
    files = locate(old, "old file"), locate(new, "new file")
    before, after = map(_read, files)
    if isinstance(before, GateFile) and isinstance(after, GateFile):
        result = compare_gates(before.by_name, after.by_name)
    elif isinstance(before, Policy) and isinstance(after, Policy):
        result = compare_policies(before, after)
    else:
        gates, other = files if isinstance(before, GateFile) else files[::-1]
        raise UsageError(f"{gates} is a gate file, but {other} is not. Give two of one kind.")
    return assemble(
        [result],
        command=Options().command_line("gates", "check", *files),
        baseline=str(files[0]),
        candidate=str(files[1]),
    )


def _read(file: Location) -> GateFile | Policy:
    try:
        document = read_document(file)
    except EvidenceError as error:
        raise UsageError(error.with_next_step) from error
    if not document:  # what a pipe from a failed `git show` holds
        raise UsageError(f"{file} is empty. A policy with no limits needs `version = 1`.")
    return parse_gate_file(document, str(file)) if "gates" in document else read_policy(file)[0]
