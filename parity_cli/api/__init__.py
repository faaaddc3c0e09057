"""The public functions: find evidence, run checks, assemble the report."""
