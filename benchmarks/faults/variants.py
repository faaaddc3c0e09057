"""The register of variants, with the labels that only the scorecard reads."""

import re
from dataclasses import dataclass

from benchmarks.faults.models import ARCHITECTURES
from benchmarks.faults.setting import PRECISIONS


@dataclass(frozen=True)
class Variant:
    name: str
    trainer: type
    group: str = "benign"  # or the part of training that is at fault
    step: int | None = None  # the first whose data, results or saved state are wrong
    site: str | None = None  # the one module at fault, by its role
    causes: tuple[str, ...] = ()  # the codes that describe it; any one is right
    needs: str | None = None  # a role that the architecture must have
    precisions: tuple[str, ...] = PRECISIONS

    @property
    def benign(self):
        return self.group == "benign"

    def fits(self, setting):
        sites = ARCHITECTURES[setting.architecture].sites
        roles = filter(None, (self.site, self.needs))
        return setting.precision in self.precisions and all(role in sites for role in roles)


VARIANTS: dict[str, Variant] = {}


def variant(group="benign", **labels):
    """Register a subclass of Trainer under its name in snake case."""

    def register(trainer):
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", trainer.__name__).lower()
        VARIANTS[name] = Variant(name, trainer, group, **labels)
        return trainer

    return register
