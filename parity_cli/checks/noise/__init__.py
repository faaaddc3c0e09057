"""Measuring control runs, and holding a candidate against their noise."""
