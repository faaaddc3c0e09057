"""Measured noise: control runs, the noise file, the limits that follow, and seed envelopes."""
