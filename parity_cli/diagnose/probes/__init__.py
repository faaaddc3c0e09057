"""What probes show, whether they hold values, sketches or only summaries."""
