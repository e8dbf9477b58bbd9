"""Engines run a model: they capture, mount and count. They know nothing of a store."""
