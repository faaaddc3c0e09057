"""The list of commands in `parity --help`, under the jobs that the manual is arranged by."""

from typing import Any

from typer.core import TyperGroup

JOBS = {
    "Two commands": {
        "run": "Train with both, and tell rounding from a bug.",
        "record": "Record one command, to compare it later.",
    },
    "Two logs": {
        "compare-curves": "Compare loss, gradient norm and learning rate.",
        "compare-performance": "Compare step time, throughput and memory.",
        "snapshot": "Store a run's curves as a baseline to commit.",
    },
    "Two checkpoints": {
        "compare-checkpoints": "Compare every weight, in any format or sharding.",
        "compare-tensors": "Compare goldens, taps and step traces.",
        "map": "Write the rules that pair a converted checkpoint.",
    },
    "Two models": {
        "compare-models": "Find the module in which a port or a kernel differs.",
        "check-export": "Compare an exported or compiled model with eager.",
        "compare-logprobs": "Compare an inference engine with the trainer.",
    },
    "Whole runs, and their other evidence": {
        "compare": "Run every check that has evidence, for one verdict.",
        "compare-configs": "Compare settings.",
        "compare-probes": "Compare recorded weights, gradients and outputs.",
        "compare-batches": "Compare recorded input streams.",
        "compare-ops": "Find the first operator that differs.",
        "compare-matrix": "Compare each case of a validation with its baseline.",
        "inspect": "Show what parity finds in one side.",
    },
    "Limits and reports": {
        "calibrate": "Turn control runs into a noise file.",
        "init": "Write a starter policy.",
        "gates": "Keep gates and policies from loosening.",
        "report": "Show a saved report again, in any format.",
        "schema": "Print the JSON Schema of a stored format.",
    },
}


class CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(name) for commands in JOBS.values() for name in commands)
        for job, commands in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), text) for name, text in commands.items()])
