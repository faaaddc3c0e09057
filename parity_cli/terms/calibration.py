"""The `[noise]` table of a policy."""

from typing import Annotated

from msgspec import Meta

from parity_cli.terms.section import Bound, Section


class NoisePolicy(Section, frozen=True):
    """Either key replaces the value that would follow from the measured noise."""

    multiplier: Annotated[float, Meta(ge=1, le=1e6)] | None = None  # limit / noise
    floor: Bound | None = None  # a relative error that always passes
