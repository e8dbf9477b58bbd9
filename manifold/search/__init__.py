"""Exact vector search, in the order of a float64 brute force with ties by id.

Start at `searcher`. docs/architecture.md explains the method.
"""
