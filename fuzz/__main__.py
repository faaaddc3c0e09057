"""Fuzz one parser with atheris: `python -m fuzz NAME --seconds 300`."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

from fuzz import HARNESSES, load

LIMITS = ["-timeout=20", "-rss_limit_mb=2048", "-malloc_limit_mb=1024"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=HARNESSES)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--crashes", type=Path, default=Path("build/fuzz"))
    arguments = parser.parse_args()
    with atheris.instrument_imports(include=["parity_cli"]):
        seeds, parse = load(arguments.name)
        for seed in seeds:  # readers import their formats on first use
            parse(seed)
    arguments.crashes.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        options = [
            f"-max_total_time={arguments.seconds}",
            f"-artifact_prefix={arguments.crashes}/{arguments.name}-",
        ]
        atheris.Setup([sys.argv[0], *LIMITS, *options, corpus], parse)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
