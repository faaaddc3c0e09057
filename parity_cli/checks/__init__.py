"""Evidence and a policy in, findings out. Nothing here opens a file or prints."""
