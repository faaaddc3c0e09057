"""What a check read, kept for diagnosis and never written to a report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity_cli.model.finding import Finding
    from parity_cli.model.report import Cause
    from parity_cli.model.tensors import TensorSet


class Examined:
    """Each kind of evidence has a subclass, by which diagnosis finds it."""

    def causes_of(self, finding: Finding) -> Iterable[Cause]:
        """What the check itself can say of one of its findings, where the runs first part."""
        return ()

    def baseline_files(self) -> dict[str, TensorSet]:
        """The baseline's tensor files, which tie a noise file to it."""
        return {}
