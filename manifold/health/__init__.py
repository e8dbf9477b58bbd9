"""Verify a store, repair its tensors, and erase States from the disk."""
