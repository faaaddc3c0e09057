"""The checkpoints of training frameworks, as whole tensors under the model's own names."""
