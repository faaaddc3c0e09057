"""Every output format, each rendered from the one report model."""
