"""Measurements: tensor statistics, metrics and sketches. Nothing here judges."""
