"""The performance check."""
