"""Control runs: measuring them, and running a check against their noise."""
