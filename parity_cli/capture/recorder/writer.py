"""The first rank's job: turning every rank's reports into the run's files."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from parity_cli.capture.recorder.files import CONFIG, RunFiles
from parity_cli.capture.recorder.joining import probe_rows
from parity_cli.capture.recorder.reports import RankReport, Reduce, step_rows
from parity_cli.model.configs import RECORDED_LAYOUT
from parity_cli.model.probes import ACTIVATION
from parity_cli.model.recording import Recording
from parity_cli.readers.case import METRICS


class Writer:
    def __init__(
        self,
        files: RunFiles,
        recording: Recording,
        config: dict[str, Any],
        mesh: dict[str, int],
        reduce: Reduce,
    ) -> None:
        self.files = files
        self._recording, self._config, self._reduce = recording, config, reduce
        self._layout = {
            "world_size": recording.world_size,
            "data_parallel_size": recording.data_parallel_size,
            "mesh": mesh,
            "micro_batches": 1,
        }
        self._write_config()

    def note(self, **facts: Any) -> None:
        """Change fields of `recording.json`."""
        self._recording = replace(self._recording, **facts)
        self.files.write_recording(self._recording)

    def write_step(self, step: int, reports: Sequence[RankReport], generators: str) -> None:
        metrics, performance = step_rows(step, reports, self._reduce)
        metrics["rng_sha256"] = generators
        skipped = "step_skipped" in metrics
        rows = probe_rows(step, reports, self._reduce, skipped=skipped)
        self.files.append_probes(rows)
        recording, stages = self._recording, {row["stage"] for row in rows}
        asked = ACTIVATION in recording.stages and not recording.names
        if asked and stages and ACTIVATION not in stages and not recording.compiled:
            self.note(compiled=["the model"])  # it was called through a compiled wrapper
        total = self._recording.probe_rows + len(rows)
        self._recording = replace(self._recording, last_step=step, probe_rows=total)
        self.files.append_performance(performance)
        self.files.append(METRICS, [metrics])
        if step == self._recording.first_step:
            self._layout["micro_batches"] = metrics["input_identity"]["micro_steps"] or 1
            self._write_config()

    def _write_config(self) -> None:
        self.files.write(CONFIG, self._config | {RECORDED_LAYOUT: self._layout})
