"""States out: as files for other tools, and as batches for training."""
