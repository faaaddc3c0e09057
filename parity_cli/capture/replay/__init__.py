"""`compare_models`: replaying a candidate, module by module, on a baseline's activations."""
