"""Op traces: align the two sides' calls, and find the first that differ."""
