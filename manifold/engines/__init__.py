"""Engines run a model: they generate, capture, mount and count. They know nothing of a store."""
