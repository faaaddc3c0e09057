"""Checking an exported or compiled model against the same model run eagerly."""
