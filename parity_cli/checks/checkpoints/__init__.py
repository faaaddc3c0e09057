"""The checkpoints check."""
