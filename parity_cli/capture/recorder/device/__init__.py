"""Measuring tensors on an accelerator, without waiting for it until the step ends."""
