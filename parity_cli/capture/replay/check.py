"""`compare_models`: whether two models are the same function, and if not, which module is not."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from parity_cli.api.assembly import assemble
from parity_cli.capture.determinism import capture_rng_state, restore_rng_state
from parity_cli.capture.export.factory import call_factory, importing_apart
from parity_cli.capture.export.subject import Case, as_module, example_case
from parity_cli.capture.replay.copying import with_weights_of
from parity_cli.capture.replay.layouts import Layouts
from parity_cli.capture.replay.reporting import report_of
from parity_cli.capture.replay.session import Session
from parity_cli.capture.replay.staging import Side
from parity_cli.capture.replay.trees import is_dense
from parity_cli.model.errors import UsageError
from parity_cli.model.report import Report
from parity_cli.terms.options import Options, flag_of
from parity_cli.terms.terms import load_terms

_ROUNDED = 1e-2  # an input that was only cast differs by less
_OPTIONS = ("policy", "rtol", "atol", "ignore", "equal_nan", "allow_cast", "map", "rename")


def compare_models(
    baseline: Any,
    candidate: Any,
    inputs: Any,
    *,
    candidate_inputs: Any = None,
    copy_weights: bool = False,
    forward_only: bool = False,
    **options: Any,
) -> Report:
    """Replay each module of `candidate` in float32, on the baseline's input and gradient.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. `candidate_inputs` is for a
    candidate that is called differently. `copy_weights` runs the candidate with the baseline's
    weights, found by name, `rename` or `map`. The other `options` are `policy`, `rtol`, `atol`,
    `ignore`, `equal_nan` and `allow_cast`.
    Models, gradients and generators are left as they were.
    """
    chosen = Options(**options)
    if unknown := [name for name in chosen.given if name not in _OPTIONS]:
        raise UsageError(f"compare-models does not take {flag_of(unknown[0])}.")
    if not copy_weights and {"map", "rename"} & set(chosen.given):
        raise UsageError("--map and --rename are for --copy-weights. Modules pair by content.")
    terms = load_terms(chosen)
    theirs = inputs if candidate_inputs is None else candidate_inputs
    first, second = _unwrapped(baseline), _unwrapped(candidate)
    with ExitStack() as stack:
        stack.callback(restore_rng_state, capture_rng_state())
        notes = []
        if copy_weights:
            notes = stack.enter_context(with_weights_of(first, second, terms.naming))
        sides = Side("baseline", first, _case(inputs)), Side("candidate", second, _case(theirs))
        if first is second:
            notes.append("both are the same object: copy a model before you patch it in place")
        notes += _on_inputs(*sides) if candidate_inputs is not None else ()
        session = Session(*sides, gradients=not forward_only, notes=notes)
        checks, fields = report_of(session, terms)
    labels = {"baseline": type(first).__name__, "candidate": type(second).__name__}
    return assemble(checks, terms, **labels, **fields)


def compare_factories(baseline: str, candidate: str, **options: Any) -> Report:
    """Both start from the same random state, so equal code makes equal weights and inputs."""
    generators = capture_rng_state()
    made: list[dict[str, Any]] = []
    for reference in (baseline, candidate):
        restore_rng_state(generators)
        with importing_apart(reference):
            made.append(call_factory(reference, needs_inputs=not made))
    cases = [
        example_case(side.get("args", ()), side.get("kwargs"))
        if side.keys() & {"args", "kwargs"}
        else None
        for side in made
    ]
    models = made[0]["model"], made[1]["model"]
    return compare_models(*models, cases[0] or (), candidate_inputs=cases[1], **options)


def _on_inputs(baseline: Side, candidate: Side) -> Iterator[str]:
    """Two factories easily draw different random inputs, which would look like a fault."""
    ours = baseline.case.tensors().values()
    for name, theirs in candidate.case.tensors().items():
        kind = theirs.numel(), theirs.is_complex(), True
        fitting = [x.detach() for x in ours if (x.numel(), x.is_complex(), is_dense(x)) == kind]
        if fitting and all(Layouts().fit(x, theirs)[1].relative > _ROUNDED for x in fitting):
            yield f"the candidate's {name} holds other values than any input of the baseline"


def _unwrapped(model: Any) -> nn.Module:
    replicates = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return as_module(model.module if replicates else model)


def _case(inputs: Any) -> Case:
    if isinstance(inputs, Case):
        return inputs
    return example_case(dict(inputs) if isinstance(inputs, Mapping) else inputs, None)
