"""Build each `numerics/_*.c` as an optional extension: without a compiler, NumPy serves."""

from pathlib import Path

from setuptools import Extension, setup

NUMERICS = Path("parity_cli/numerics")
# A fused multiply-add would round `atol + rtol * abs(b)` differently from NumPy.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno"]

setup(
    ext_modules=[
        Extension(
            f"parity_cli.numerics.{source.stem}",
            sources=[source.as_posix()],
            depends=[header.as_posix() for header in sorted(NUMERICS.glob("*.h"))],
            extra_compile_args=FLAGS,
            optional=True,
        )
        for source in sorted(NUMERICS.glob("_*.c"))
    ]
)
