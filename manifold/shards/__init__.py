"""Exact search over a backup on Ray. The driver holds the catalog, and actors hold the tensors.

Start at `store`.
"""
