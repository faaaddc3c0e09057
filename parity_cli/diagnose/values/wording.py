"""The words for causes that both probes and whole tensors show."""

from parity_cli.diagnose.values.suspect import Explanation


def swapped_with(
    owner: str, rest: float, misplaced: int = 1, *, exchanged: bool = False
) -> Explanation:
    within = f" (to a relative L2 of {rest:.1g})" if rest else ""
    within += f", and is one of {misplaced:,} misplaced tensors" if misplaced > 1 else ""
    why = "the two are exchanged" if exchanged else "a wrong name, or a local layer number?"
    return Explanation(
        "swapped",
        f"holds the baseline's {owner}{within}: {why}",
        data={"holds": owner, "residual": rest, "misplaced": misplaced},
    )


def frozen_since(when: str) -> Explanation:
    return Explanation(
        "frozen",
        f"changes in the baseline {when}, but not in the candidate: "
        "is it missing from the optimizer, or without a gradient?",
    )


def untied_from(twin: str, tied_side: str) -> Explanation:
    other = "candidate" if tied_side == "baseline" else "baseline"
    return Explanation(
        "replica_drift",
        f"is tied to {twin} in the {tied_side}, but not in the {other}: "
        "is the tie lost, or their gradient not reduced?",
        tied_to=twin,
    )
