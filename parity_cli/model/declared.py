"""What a run says of itself, against which its evidence is held."""

from collections.abc import Sequence

from msgspec import Struct

from parity_cli.model.errors import EvidenceError


class Declared(Struct, frozen=True, kw_only=True):
    source: str = ""  # the file that tells the steps
    first_step: int | None = None
    last_step: int | None = None
    latest_start: int | None = None  # where the first step is not told exactly
    ranks: int = 0  # 0: not told
    probe_rows: int = 0
    damage: Sequence[EvidenceError] = ()  # why nothing of this run may pass

    def owed_steps(self, first_found: int) -> tuple[int, int | None]:
        """Where only the number of steps is told, a run that starts at 0 ends one earlier."""
        if self.first_step is not None or self.last_step is None:
            return self.first_step or 0, self.last_step
        return min(first_found, self.latest_start or first_found), self.last_step - (
            first_found == 0
        )
