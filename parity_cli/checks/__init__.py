"""A folder for each kind of evidence: its `SPEC`, a `load.py` that reads, and pure comparisons."""
