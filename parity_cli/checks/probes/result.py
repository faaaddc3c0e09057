"""From a tally to findings and exhibits."""

import heapq
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from parity_cli.checks.probes.measure import most_apart
from parity_cli.checks.probes.tally import REPLICAS_DIFFER, Figures, Reading, Tally, Track, Trouble
from parity_cli.checks.wording import MEASURE_NOISE, TOO_WIDE, could_be_rounding, gap_size
from parity_cli.model.exhibits import ErrorCell, TensorRow
from parity_cli.model.finding import Finding, blocked, fail, first_failure
from parity_cli.model.place import Place, Stage
from parity_cli.model.probes import GRAD_BEFORE_CLIP
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.verdict import Verdict, combine
from parity_cli.model.wording import apart, count, round_up, some

_MAP_ROWS = 200
_PROBE_ALIKE = "probe the same tensors in both runs, or leave this one out with --ignore"
_NEXT_STEPS = {
    "missing_tensor": _PROBE_ALIKE,
    "extra_tensor": _PROBE_ALIKE,
    REPLICAS_DIFFER: "check that its gradient is reduced over every rank that holds it",
    "non_finite": "record this step's activations or operators to find the first NaN",
    "shape_mismatch": "check the model's configuration, and any padding that depends on the layout",
    "dtype_mismatch": "check the precision settings of both runs",
    "hash_differs": "save this tensor in both runs, and run `parity compare-tensors` on the files",
}


def result_of(tally: Tally) -> CheckResult:
    tracks = [track for _, track in sorted(tally.tracks.items())]
    troubles = [
        _trouble(code, found, tally) for (code, _, _), found in sorted(tally.troubles.items())
    ]
    gaps = sorted(_out_of_tolerance(tracks, tally), key=lambda found: found.moment)
    if gaps and tally.terms.noise is None:
        gaps[0] = replace(gaps[0], details=gaps[0].details | _advice(tally))
    findings = [*tally.findings, *troubles, *gaps]
    return conclude(
        "probes",
        findings,
        compared=sum(track.compared for track in tracks),
        unit="probes",
        limits=sorted({str(track.bounds) for track in tracks if track.bounds_applied}),
        notes=[*tally.notes, *_mode_notes(tracks)],
        not_checked=[*tally.left_out, *_left_out(tally)],
        last_agreed=_last_agreed(tracks, findings, tally),
        tensors=_tensor_rows(tracks, findings, tally),
        error_map=_error_map(tracks),
    )


def _trouble(code: str, trouble: Trouble, tally: Tally) -> Finding:
    step, stage, name = trouble.key
    again = f" (and {count(trouble.times - 1, 'more row')})" if trouble.times > 1 else ""
    row = trouble.row
    message = f"{name} at step {step}, {stage}{again}: {trouble.problem}"
    place = tally.place(trouble.key)
    if code == REPLICAS_DIFFER and stage == GRAD_BEFORE_CLIP:
        place = replace(place, stage=Stage.REDUCTION)
    fields = asdict(place) | {"rank": row.rank, "file": row.file, "line": row.line}
    where = {"row": f"{row.file}, line {row.line}"}
    if trouble.next_step is not None:
        return blocked(code, message, trouble.next_step, details=where, **fields)
    return fail(code, message, details=where | {"next": _NEXT_STEPS[code]}, **fields)


def _out_of_tolerance(tracks: list[Track], tally: Tally) -> Iterator[Finding]:
    for track in tracks:
        if (first := track.first_failure) is None:
            continue
        _, stage, name = first.pair.key
        yield fail(
            "out_of_tolerance",
            f"{name}, {stage}: {track.failed:,} of {count(track.compared, 'probe')} "
            "outside tolerance",
            details={
                "first": _describe(first),
                "worst": _describe(track.worst),
                "size": gap_size(
                    max(track.worst.gap.relative, first.gap.relative), first.gap.relative
                ),
                "limit": str(track.bounds) if first.ruling is None else first.ruling.limit,
            },
            data={
                "rel_l2": first.gap.relative,
                "slope": first.slope,
                "over_limit": first.over_limit,
                "estimated": first.gap.mode != "values",
            },
            **asdict(tally.place(first.pair.key)) | {"rank": first.pair.candidate_row.rank},
        )


def _describe(reading: Reading) -> str:
    pair, gap = reading.pair, reading.gap
    ruled = f"  ({reading.ruling.measured})" if reading.ruling and reading.ruling.measured else ""
    if gap.mode == "sketch":
        baseline, candidate = apart(gap.scale, pair.candidate.l2 or 0.0)
        slope = "" if gap.slope is None else f", slope {gap.slope:.6g}"
        return (
            f"step {pair.key[0]}  l2  baseline {baseline}  candidate {candidate}  estimated "
            f"L2 distance {gap.distance:.3g}, relative L2 {gap.relative:.3g}{slope}{ruled}"
        )
    what, ours, theirs = most_apart(pair.baseline, pair.candidate)
    baseline, candidate = apart(ours, theirs)
    size = "largest gap" if gap.mode == "values" else "L2 distance at least"
    return (
        f"step {pair.key[0]}  {what}  baseline {baseline}  candidate {candidate}  "
        f"{size} {gap.absolute:.3g}, relative L2 {gap.relative:.3g}{ruled}"
    )


def _advice(tally: Tally) -> dict[str, str]:
    uses = [track.bounds.use for track in tally.tracks.values()]
    if not could_be_rounding(largest := max(use.relative for use in uses)):
        return {"passes": TOO_WIDE, "next": MEASURE_NOISE}
    absolute, relative = round_up(max(use.absolute for use in uses)), round_up(largest)
    advice = {"passes": f"--atol {absolute}, or a rule with rel_l2 = {relative}, for all probes"}
    if (quick := tally.terms.quick) is not None and quick.rtol and not quick.atol:
        advice["note"] = (
            "--rtol alone allows an element near zero almost no gap, so rounding fails there: "
            "near-zero elements need --atol too"
        )
    return advice | {"next": MEASURE_NOISE}


def _mode_notes(tracks: list[Track]) -> Iterator[str]:
    sketched = [track for track in tracks if track.worst.gap.mode == "sketch"]
    if total := sum(track.compared for track in sketched):
        yield f"{count(total, 'probe')} judged by checksum and sketch: their errors are estimates"
    if total := sum(track.compared for track in tracks if track.worst.gap.mode == "summary"):
        yield (
            f"{count(total, 'probe')} judged summary-only (l2, sum, min, max), "
            "which cannot show reordered elements"
        )


def _left_out(tally: Tally) -> Iterator[NotChecked]:
    if tally.waived_states:
        states = count(tally.waived_states, "optimizer state")
        yield NotChecked(f"values of {states}", "they are not compared across topologies")
    for reason, names in tally.unjudged.items():
        yield NotChecked(some(list(names)), f"not judged: {reason}")
    if tally.ignored:
        yield NotChecked(some(sorted(tally.ignored)), "ignored")


def _last_agreed(tracks: list[Track], findings: list[Finding], tally: Tally) -> Place | None:
    if (first := first_failure(findings)) is None:
        return None
    places = [
        tally.place((step, *track.worst.pair.key[1:]))
        for track in tracks
        for step in heapq.nlargest(2, {step for step in track.agreed_steps if step <= first[0]})
    ]
    earlier = (place for place in places if place.moment < first)
    return max(earlier, key=lambda place: place.moment, default=None)


def _tensor_rows(tracks: list[Track], findings: list[Finding], tally: Tally) -> list[TensorRow]:
    """Each tensor at each stage, at its worst step."""
    verdicts: dict[tuple[str | None, str | None], list[Verdict]] = {}
    for found in findings:
        verdicts.setdefault((found.probe, found.name), []).append(found.verdict)
    rows = []
    for track in tracks:
        pair, gap = track.worst.pair, track.worst.gap
        found_here = verdicts.get(pair.key[1:], [Verdict.PASS] if track.compared else [])
        rows.append(
            TensorRow(
                verdict=combine(found_here) if found_here else None,
                shape=pair.baseline.form.shape,
                dtype=pair.baseline.form.dtype,
                elements=pair.baseline.form.elements,
                max_abs=gap.absolute if gap.mode == "values" else None,
                rel_l2=gap.relative,
                pcc=None,
                slope=track.worst.slope,
                over_limit=track.worst.over_limit if track.compared else None,
                estimated=gap.mode != "values",
                **asdict(tally.place(pair.key)),
            )
        )
    return rows


def _error_map(tracks: list[Track]) -> list[ErrorCell]:
    columns: dict[str, list[dict[int, Figures]]] = {}
    for track in (track for track in tracks if track.compared):
        columns.setdefault(track.worst.pair.parameter, []).append(track.columns)
    peaks = {name: max(max(each.values()) for each in own)[:2] for name, own in columns.items()}
    shown = set(heapq.nlargest(_MAP_ROWS, peaks, key=peaks.__getitem__))
    cells = []
    for name in filter(shown.__contains__, columns):
        for step in sorted(set().union(*columns[name])):
            over_limit, rel_l2, _ = max(each[step] for each in columns[name] if step in each)
            cells.append(ErrorCell(name=name, step=step, over_limit=over_limit, rel_l2=rel_l2))
    return cells
