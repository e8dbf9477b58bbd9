"""Exact search: the order of a float64 brute force, ties by id. docs/search.md has the method."""
