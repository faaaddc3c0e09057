"""What the hashes of the batches show."""
