"""What the checks on whole tensors share: matching files, the engine and gates."""
