"""The `acceptance` table: tolerances by tier, as a HyperParallel manifest declares them."""

from typing import Any, Literal

from parity_cli.terms.section import Bound, Section
from parity_cli.terms.tolerance import EXACT, Tolerance

Topology = Literal["same", "cross"]
Combination = Literal["all", "any"]


class ScalarBounds(Section, frozen=True):
    loss_max_abs: Bound | None = None
    loss_max_rel: Bound | None = None
    norm_max_abs: Bound | None = None
    norm_max_rel: Bound | None = None
    loss_combination: Combination | Literal[""] = ""
    norm_combination: Combination | Literal[""] = ""
    combination: Combination = "all"


class SummaryBounds(Section, frozen=True):
    l2_norm_relative: Bound | None = None
    l2_norm_max_abs: Bound | None = None
    combination: Combination | Literal[""] = ""


class ParameterBounds(Section, frozen=True):
    max_abs: Bound | None = None
    relative_l2: Bound | None = None
    atol: Bound | None = None
    rtol: Bound | None = None
    combination: Combination | Literal[""] = ""
    summary: SummaryBounds | None = None


class Parameters(ParameterBounds, frozen=True):
    same_topology: ParameterBounds | None = None
    cross_topology: ParameterBounds | None = None
    module_parity: Any = None


def _first(key: str, *tables: Section | None) -> Any:
    declared = (getattr(table, key, None) for table in tables)
    return next((value for value in declared if value not in (None, "")), None)


class Acceptance(Section, frozen=True):
    same_topology: ScalarBounds | None = None
    cross_topology: ScalarBounds | None = None
    parameters: Parameters | None = None

    def scalar(self, quantity: Literal["loss", "norm"], topology: Topology, file: str) -> Tolerance:
        """The bounds on the loss or on gradient norms; EXACT where none is declared."""
        tier = self.same_topology if topology == "same" else self.cross_topology
        labels = (f"{quantity}_max_abs", f"{quantity}_max_rel")
        atol, rtol = (_first(label, tier) for label in labels)
        if tier is None or (atol is None and rtol is None):
            return EXACT
        return Tolerance(
            atol=atol,
            rtol=rtol,
            combination=_first(f"{quantity}_combination", tier) or tier.combination,
            source=f"{file}, acceptance.{topology}_topology",
            labels=labels,
        )

    def _tables(self, topology: Topology) -> tuple[Any, Any]:
        return getattr(self.parameters, f"{topology}_topology", None), self.parameters

    def values(self, topology: Topology, file: str) -> Tolerance:
        """The bounds on a tensor's largest element gap and its relative L2 error."""
        tables = self._tables(topology)
        max_abs, relative_l2, atol, rtol = (
            _first(key, *tables) for key in ("max_abs", "relative_l2", "atol", "rtol")
        )
        if all(bound is None for bound in (max_abs, relative_l2, atol, rtol)):
            return EXACT
        return Tolerance(
            atol=(atol or 0.0) if max_abs is None else max_abs,
            rtol=(rtol or 0.0) if relative_l2 is None else relative_l2,
            combination=_first("combination", *tables) or "all",
            source=f"{file}, acceptance.parameters",
            labels=("max_abs", "relative_l2"),
        )

    def summary(self, topology: Topology, file: str) -> Tolerance:
        """The bounds on the distance between two tensors known only by their summaries."""
        tables = [getattr(table, "summary", None) for table in self._tables(topology)]
        values = self.values(topology, file)
        absolute, relative = (_first(k, *tables) for k in ("l2_norm_max_abs", "l2_norm_relative"))
        if absolute is None and relative is None and values is EXACT:
            return EXACT
        inherited = ".summary" if any(tables) else ""
        return Tolerance(
            atol=absolute,
            rtol=(values.rtol or 0.0) if relative is None else relative,
            combination=_first("combination", *tables) or "all",
            source=f"{file}, acceptance.parameters{inherited}",
            labels=("l2_norm_max_abs", "l2_norm_relative"),
        )
