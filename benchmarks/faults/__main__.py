"""Train runs with planted faults and benign changes, and print how well each rule sorts them."""

import argparse
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.faults import scorecard
from benchmarks.faults.commands import score_commands
from benchmarks.faults.models import ARCHITECTURES
from benchmarks.faults.runs import Runs
from benchmarks.faults.scoring import RULES, score_runs
from benchmarks.faults.setting import PRECISIONS, Setting
from benchmarks.faults.variants import VARIANTS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    add = parser.add_argument
    add("--seeds", nargs="+", type=int, default=[100], help="those below 100 were used for tuning")
    add("--architectures", nargs="+", choices=ARCHITECTURES, default=["gpt", "convnet"])
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--evidence", nargs="+", choices=RULES, default=["recorder", "files"])
    add("--steps", type=int, default=Setting.steps)
    known = sorted({*VARIANTS, *(variant.group for variant in VARIANTS.values())})
    add("--only", nargs="+", choices=known, metavar="NAME", help="variants or groups, e.g. benign")
    add("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that exist")
    add("-v", "--verbose", action="store_true", help="print every answer")
    return parser.parse_args()


def all_scores(chosen):
    variants = [
        variant
        for variant in VARIANTS.values()
        if not chosen.only or {variant.name, variant.group} & set(chosen.only)
    ]
    grid = product(chosen.seeds, chosen.architectures, chosen.precisions, chosen.evidence)
    for seed, architecture, precision, evidence in grid:
        setting = Setting(architecture, precision, seed, chosen.steps)
        with TemporaryDirectory() as scratch:
            runs = Runs(chosen.keep or Path(scratch), setting, evidence)
            yield from (score_commands if evidence == "run" else score_runs)(runs, variants)


def main():
    chosen = parse_arguments()
    torch.set_num_threads(1)
    scores = []
    for score in all_scores(chosen):
        scores.append(score)
        if chosen.verbose and score.answer:
            mistakes = "".join(f"  [{mistake}]" for mistake in score.mistakes)
            print(
                f"{score.setting} {score.rule}: {score.variant.name}: {score.answer}{mistakes}",
                flush=True,
            )
    print(scorecard.table(scores), scorecard.mistakes(scores), sep="\n\n")


if __name__ == "__main__":
    main()
