"""Which kernel measures tensors. `PARITY_KERNEL=numpy` forces the NumPy twin."""

import os


def _variants() -> tuple[str, ...]:
    if os.environ.get("PARITY_KERNEL", "").lower() == "numpy":
        return ()
    try:
        from parity_cli.numerics._kernel import variants
    except ImportError:
        return ()
    return variants()


# The builds of the C kernel that this CPU runs, slowest first. Empty: the twin serves.
VARIANTS = _variants()
KERNEL_NAME = f"C, {VARIANTS[-1]}" if VARIANTS else "NumPy"
