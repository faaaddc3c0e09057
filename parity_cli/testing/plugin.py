"""PLACEHOLDER: the pytest plugin."""
