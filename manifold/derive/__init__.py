"""New States from stored ones."""
