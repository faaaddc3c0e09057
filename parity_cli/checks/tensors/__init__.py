"""Whole tensors: pair the names, choose each pair's limit, and judge its measurement."""
