"""Goldens, taps, gates and in-memory comparisons."""
