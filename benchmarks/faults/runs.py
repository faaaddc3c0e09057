"""Training the runs of one setting into a folder, unless they are there already."""

import shutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from benchmarks.faults.plain_files import PlainFiles
from benchmarks.faults.setting import CONTROLS, Setting
from benchmarks.faults.training import Trainer
from benchmarks.faults.variants import VARIANTS

for _module in ("benign", "model_faults", "loop_faults"):
    import_module(f"benchmarks.faults.{_module}")


@dataclass(frozen=True)
class Runs:
    """Each run is `<root>/<setting>/<evidence>/<name>/`."""

    root: Path
    setting: Setting
    evidence: str

    @property
    def folder(self):
        return self.root / str(self.setting) / self.evidence

    def baseline(self):
        return self.train("baseline", Trainer)

    def controls(self):
        return [self.train(f"control{n}", Trainer, control=n) for n in range(1, CONTROLS + 1)]

    def candidate(self, name):
        return self.train(name, VARIANTS[name].trainer)

    def train(self, name, trainer_class, control=None):
        target = self.folder / name
        if not target.exists():
            draft = target.with_name(f".{name}")
            shutil.rmtree(draft, ignore_errors=True)
            trainer = trainer_class(self.setting)
            trainer.train(self._observer(draft, trainer, control or trainer.control))
            draft.rename(target)
        return target

    def _observer(self, folder, trainer, control):
        if self.evidence == "recorder":
            from parity_cli.capture import Recorder

            return Recorder(
                folder, trainer.model, trainer.optimizer, config=trainer.config, control=control
            )
        if control:
            trainer.perturb(seed=control)
        return PlainFiles(folder, trainer)
