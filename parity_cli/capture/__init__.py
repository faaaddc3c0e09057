"""Recording evidence from PyTorch. The only package that imports torch."""

from parity_cli.capture.recorder.recorder import Recorder

__all__ = ["Recorder"]
