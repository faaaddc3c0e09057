"""Ports of real architectures, right and wrong, for `compare_models`."""
