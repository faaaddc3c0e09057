"""Real training runs with planted faults and benign changes, and a scorecard for parity."""
