"""Recording evidence from PyTorch. The only package that imports torch."""
