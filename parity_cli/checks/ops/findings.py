"""What a scan saw, as findings, notes and operators in context."""

from typing import Any

from msgspec.structs import replace

from parity_cli.checks.ops.rows import Row
from parity_cli.checks.ops.scan import Event, Scan, Sighting, made_non_finite
from parity_cli.model.exhibits import OperatorContext, OperatorLine
from parity_cli.model.finding import Finding, fail
from parity_cli.model.ops import Entry, OpTensor
from parity_cli.model.place import Place
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import some

_TITLES = {
    Event.STRUCTURE: "first structural difference",
    Event.INPUT: "first input that differs",
    Event.OUTPUT: "first output that differs from agreeing inputs",
    Event.LEFTOVER: "different results of different operators",
    Event.NON_FINITE: "first NaN or Inf of one side",
    Event.ARGUMENTS: "first call with other arguments and agreeing results",
    Event.SHARED_NAN: "first NaN, on both sides",
    Event.SHARED_INF: "first Inf, on both sides",
}


def is_difference(event: Event, sighting: Sighting, *, allow_structure: bool) -> bool:
    if event in (Event.ARGUMENTS, Event.SHARED_NAN, Event.SHARED_INF):
        return False
    if event is Event.STRUCTURE or (event is Event.NON_FINITE and not sighting.row.baseline):
        return not allow_structure
    return True


def place_of(row: Row, rank: int) -> Place:
    entry = row.entry
    return Place(
        step=entry.step, stage=entry.phase, name=entry.full_name, rank=rank, order=row.order
    )


def finding(event: Event, sighting: Sighting, scan: Scan) -> Finding:
    row = sighting.row
    if event is Event.STRUCTURE:
        return _structure(sighting, scan)
    if event is Event.NON_FINITE:
        maker = row.baseline if sighting.side == "baseline" and row.baseline else row.entry
        text = f"makes the first {made_non_finite(maker)} that only the {sighting.side} has"
        return _at(row, scan.rank, "non_finite", text)
    if event is Event.INPUT:
        return _input(sighting, scan.rank)
    if event is Event.LEFTOVER:
        return _leftover(sighting, scan)
    text = "gives another output for agreeing inputs"
    if scan.first_unproven and scan.first_unproven.index < row.entry.index:
        text = "is the first whose output is seen to differ; the hashes before it may hide more"
    found = _at(row, scan.rank, "output_differs", text, sighting)
    if row.entry.kind == "collective":
        found.details["next"] = "check the collective, then the inputs that the other ranks give it"
    return found


def note(event: Event, sighting: Sighting, scan: Scan) -> str:
    entry = sighting.row.entry
    source = f" ({entry.source})" if entry.source else ""
    accepted = ", accepted" if event is Event.STRUCTURE else ""
    text = f"rank {scan.rank}, {_TITLES[event]}{accepted}: {entry.full_name}{source}"
    if event is Event.ARGUMENTS and sighting.row.baseline:
        text += f" has ({entry.arguments}), and had ({sighting.row.baseline.arguments})"
    return text


def context(event: Event, sighting: Sighting, rank: int) -> OperatorContext:
    lines = [
        OperatorLine(
            operator=row.entry.name,
            module=row.entry.module,
            source=row.entry.source,
            outputs=some(row.entry.outputs, 3),
            status=row.status,
            focus=row is sighting.row,
        )
        for row in sighting.context
    ]
    return OperatorContext(title=_TITLES[event], rank=rank, lines=lines)


def in_order_of_execution(findings: list[Finding]) -> list[Finding]:
    """Drop a stage that would sort a finding before one that ran earlier in its step.

    With several micro-batches, a forward pass can follow a backward pass.
    """
    ordered: list[Finding] = []
    for found in sorted(findings, key=lambda found: (found.step or 0, found.order or 0)):
        early = ordered and found.moment < ordered[-1].moment
        ordered.append(replace(found, stage=None) if early else found)
    return ordered


def _structure(sighting: Sighting, scan: Scan) -> Finding:
    row = sighting.row
    if row.baseline is not None:
        found = _at(row, scan.rank, "structure_differs", "views other elements than the baseline's")
    elif row.status == "candidate_only":
        found = _at(row, scan.rank, "structure_differs", "runs only in the candidate")
    elif stand_in := _stand_in(sighting):
        ours, theirs = row.entry, stand_in.entry
        text = f"runs in place of the baseline's {ours.name}"
        if ours.name == theirs.name:
            text = f"differs from the baseline's in its signature: {signature(ours)}"
        if ours.module != theirs.module:
            text = f"runs in place of the baseline's {ours.full_name}"
        found = _at(stand_in, scan.rank, "structure_differs", text)
    else:
        found = _at(row, scan.rank, "structure_differs", "runs only in the baseline")
    counts = {status: scan.statuses[status] for status in ("baseline_only", "candidate_only")}
    found.data.update(counts)
    found.details["in all"] = "{:,} only in the baseline, {:,} only in the candidate".format(
        *counts.values()
    )
    found.details["next"] = "if this is intended, compare the values alone with --allow-structure"
    return found


def _stand_in(sighting: Sighting) -> Row | None:
    """The candidate's call at the place of one that only the baseline makes."""
    for row in sighting.context:
        if row.order > sighting.row.order and row.status != "baseline_only":
            return row if row.status == "candidate_only" else None
    return None


def _leftover(sighting: Sighting, scan: Scan) -> Finding:
    row = sighting.row
    text = {
        "state": "differs when the recording ends, though every paired operator agrees",
        "view": "views other elements than the baseline's, and is what the pass ends with",
    }.get(row.entry.kind, "has no counterpart, and leaves another result than the other side has")
    if row.entry.kind == "view" and not row.baseline:
        text = "has no counterpart, and leaves out elements of what the pass ends with"
    found = _at(row, scan.rank, "output_differs", text, sighting)
    if sighting.mismatch and sighting.mismatch.limit and not scan.judge.has_limit_for(row.entry):
        found.details["limit"] = "none: controls measure the noise of paired operators only"
        found.details["next"] = "give it a limit, with --rtol or a rule"
        return replace(found, verdict=Verdict.BLOCKED)
    return found


def _input(sighting: Sighting, rank: int) -> Finding:
    row = sighting.row
    if maker := sighting.maker:
        side = "baseline" if maker.status == "baseline_only" else "candidate"
        how = "views other elements" if maker.baseline else "has no counterpart"
        text = f"{how}, and changes what the {side}'s {row.entry.full_name} reads"
        return _at(maker, rank, "input_differs", text, sighting)
    found = _at(row, rank, "input_differs", "reads an input that already differs", sighting)
    found.details["next"] = (
        "check the weights, the data and the seeds, and any operators that were left out"
    )
    return found


def signature(entry: Entry) -> str:
    given = ", ".join(filter(None, (some(entry.inputs, 4), entry.arguments)))
    results = f" -> {some(entry.outputs, 4)}" if entry.outputs else ""
    return f"{entry.name}({given}){results}"


def _at(row: Row, rank: int, code: str, text: str, sighting: Sighting | None = None) -> Finding:
    entry, place = row.entry, place_of(row, rank)
    node = f", in {entry.node}" if entry.node else ""
    details = {"first": f"rank {rank}, step {entry.step}, {entry.phase}{node}"}
    if entry.kind != "state":
        details["call"] = signature(entry)
    if row.baseline and row.baseline.arguments != entry.arguments:
        details["was"] = signature(row.baseline)
    if entry.source:
        details["source"] = entry.source
    data: dict[str, Any] = {"operator": entry.name, "module": entry.module, "index": entry.index}
    if row.baseline and row.baseline.source:
        data["baseline_source"] = row.baseline.source
    name = place.name
    if mismatch := sighting and sighting.mismatch:
        tensor = mismatch.candidate
        label = f"{tensor.path} ({tensor.name})" if tensor.name else tensor.path
        details["tensor"] = f"{label}: {mismatch.problem}"
        if mismatch.limit:
            details["limit"] = mismatch.limit
        data |= {"baseline": _figures(mismatch.baseline), "candidate": _figures(tensor)}
        if (
            tensor.name and not entry.module and entry.kind != "state"
        ):  # a foreach update spans many modules
            name = f"{tensor.name}/{entry.name}"
    file, _, line = (entry.source or "").rpartition(":")
    return fail(
        code,
        f"{name} {text}",
        step=place.step,
        stage=place.stage,
        name=name,
        rank=rank,
        order=place.order,
        file=file or None,
        line=int(line) if line.isdecimal() and len(line) < 10 else None,
        details=details,
        data=data,
    )


def _figures(tensor: OpTensor) -> dict[str, Any]:
    figures: dict[str, Any] = {"path": tensor.path, "dtype": tensor.dtype, "shape": tensor.shape}
    if summary := tensor.summary:
        figures |= {key: getattr(summary, key) for key in ("sum", "l2", "min", "max")}
    if tensor.hash is not None:
        figures["hash"] = tensor.hash
    return figures
