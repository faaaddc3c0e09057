"""`parity run` on a pretrained model in bfloat16: python -m benchmarks.faults.pretrained"""

import argparse
from tempfile import TemporaryDirectory

import parity_cli
from benchmarks.faults.forking import forked_commands

SCRIPT = "python -m benchmarks.faults.finetune"
BENIGN = ("eager", "accumulation")
FAULTS = ("attention_scale", "residual_scale", "gradient_scale")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENIGN + FAULTS, default=BENIGN + FAULTS)
    parser.add_argument("--keep", metavar="DIR", help="keep the runs here, and reuse them")
    chosen = parser.parse_args()
    print("| Change | bfloat16 controls | float32 step | First divergence |\n|---|---|---|---|")
    with TemporaryDirectory() as scratch, forked_commands("benchmarks.faults.finetune"):
        options = {"max_steps": 1, "out": chosen.keep or scratch, "reuse": True, "policy": {}}
        for change in chosen.only:
            report = parity_cli.run(f"{SCRIPT} none", f"{SCRIPT} {change}", **options)
            verdicts = {check.name: check.verdict for check in report.checks}
            wide, first = verdicts.pop("float32", "not checked"), report.first_divergence
            narrow = max(verdicts.values(), key=lambda verdict: verdict.severity)
            place = f"{first.stage}, `{first.name}`" if first else ""
            print(f"| {change} | {narrow} | {wide} | {place} |", flush=True)


if __name__ == "__main__":
    main()
