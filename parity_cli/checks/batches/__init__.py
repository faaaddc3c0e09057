"""The batches check."""
