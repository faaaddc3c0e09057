"""One module for each check, which finds and reads its evidence. See `job.EvidenceKind`."""
