"""A first pass over a trace, which keeps only what alignment needs."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from parity_cli.model.errors import EvidenceError
from parity_cli.model.ops import Entry, Footer, OpTrace
from parity_cli.model.place import Stage
from parity_cli.terms.terms import Terms

Selection = Callable[[Entry], bool]
_ONLY_SHOWN = ("annotation", "function")
_UNMEASURED = ("view", "subclass", "redistribute")


def selection(terms: Terms) -> Selection:
    """Whether an entry takes part in the comparison."""
    left_out = {*_ONLY_SHOWN, *(["view"] if terms.policy.ops.ignore_views else [])}
    ignores = cache(terms.ignores)

    def selects(entry: Entry) -> bool:
        return entry.kind not in left_out and not (
            ignores(entry.full_name) or ignores(entry.name) or ignores(entry.module)
        )

    return selects if terms.ignored_globs else lambda e: e.kind not in left_out


@dataclass
class StepOutline:
    """Three hashes of each call, and the state that the step ends with."""

    keys: list[int] = field(default_factory=list)  # calls can pair only if these are equal
    results: "array[int]" = field(default_factory=lambda: array("q"))
    sites: "array[int]" = field(default_factory=lambda: array("q"))
    state: dict[str, Entry] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        if entry.kind == "state":
            self.state[entry.full_name] = entry
            return
        # Dtypes and the shapes of results stay out, so that a call which changes them is paired.
        shaped = entry.inputs + entry.outputs if entry.kind in _UNMEASURED else entry.inputs
        shapes = [len(entry.outputs), *[(tensor.shape, tensor.placement) for tensor in shaped]]
        self.keys.append(hash((entry.phase is Stage.BACKWARD, entry.module, entry.name, *shapes)))
        self.results.append(hash(tuple([tensor.digest or tensor.hash for tensor in entry.outputs])))
        self.sites.append(hash((entry.arguments, (entry.source or "").rpartition("/")[2])))

    def shared_state(self, other: "StepOutline") -> list[tuple[Entry, Entry]]:
        return [(mine, other.state[k]) for k, mine in self.state.items() if k in other.state]

    def likeness(self, other: "StepOutline") -> Callable[[int, int], int]:
        return lambda mine, theirs: (
            2 * (self.results[mine] == other.results[theirs])
            + (self.sites[mine] == other.sites[theirs])
        )


class Outline:
    def __init__(self, trace: OpTrace, selects: Selection) -> None:
        self.trace = trace
        self.steps: dict[int, StepOutline] = {}
        self.problems: list[EvidenceError] = []
        self.hidden: tuple[str, ...] = ()
        self.left_out = 0  # operators that the policy ignores
        self.measured = False  # whether any output has a digest or a hash
        self._selects = selects
        self._last_step = -1
        for line in trace.lines(self.problems):
            if isinstance(line, Footer):
                self.hidden = line.hidden
                continue
            if line.step != self._last_step:
                self._last_step = line.step
                self.steps[line.step] = StepOutline()
            if not self.measured and line.kind != "state":
                self.measured = any(tensor.digest or tensor.hash for tensor in line.outputs)
            if selects(line):
                self.steps[line.step].add(line)
            elif line.kind not in (*_ONLY_SHOWN, "state"):
                self.left_out += 1

    def is_cut_in(self, step: int) -> bool:
        """Whether damage may have taken calls of this step away."""
        return bool(self.problems) and step >= self._last_step

    def entries(self, steps: set[int]) -> Iterator[Entry]:
        """A second pass over the calls that were outlined in these steps."""
        for line in self.trace.lines([]):
            if isinstance(line, Footer) or line.kind == "state":
                continue
            if line.step in steps and self._selects(line):
                yield line
        raise EvidenceError(
            self.trace.label, "changed while it was being read", "wait for its writer to finish"
        )
