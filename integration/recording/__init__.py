"""Training under real frameworks, with the Recorder. Each module runs all its scenarios."""
