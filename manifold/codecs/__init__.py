"""Bytes to values and back, a module for each format. Nothing here knows of a store."""
