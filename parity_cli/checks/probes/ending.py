"""Probes that end before their case does. A recording counts its rows, but a case does not."""

from collections.abc import Iterator

import numpy as np

from parity_cli.model.declared import Declared
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.probes import ProbeSet
from parity_cli.model.run_curves import Steps
from parity_cli.terms.steps import usual_interval
from parity_cli.terms.timeline import Timeline

_ADVICE = "restore the whole file; or if no more was probed, add --steps :{}"


def cut_short(
    role: str, found: ProbeSet, ran: Steps | None, declared: Declared, timeline: Timeline
) -> Iterator[Finding]:
    """Probes may be sparse, so they owe only the steps that their own interval falls on."""
    offset, probed = timeline.offset_of(role), np.array(sorted(found.steps), np.int64)
    if not len(probed):
        return
    last, source = int(probed[-1]), "its metrics go"
    if ran is None or not len(ran):
        end, source = declared.owed_steps(int(probed[0]))[1] or last, f"{declared.source} goes"
        ran = np.arange(last, min(end, 2 * last + 1) + 1)
    interval = usual_interval(probed) if len(probed) > 1 else 1
    due = ran[(ran > last) & ((ran - last) % interval == 0)] if interval else ran[:0]
    if len(due := due[timeline.span.of(due + offset)]):
        message = f"the {role}'s probes end at step {last}, but {source} on"
        step = int(due[0]) + offset
        yield blocked("missing_steps", message, _ADVICE.format(last + offset), step=step)
    elif len(probed) > 1 and last + offset in timeline.span:
        before, final = ([key[1:] for key in found.at(int(step))] for step in probed[-2:])
        if len(final) < len(before) and final == before[: len(final)]:
            stage, name = before[len(final)]
            message = f"the {role}'s probes end within step {last}, before {name} at {stage}"
            advice = _ADVICE.format(last + offset - 1)
            yield blocked("missing_steps", message, advice, step=last + offset)
