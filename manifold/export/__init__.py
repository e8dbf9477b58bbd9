"""Hand States on: as files for other tools, and as batches for training."""
