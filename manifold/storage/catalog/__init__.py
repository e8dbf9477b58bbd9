"""The SQLite catalog, with a module for each group of tables.

It holds whatever is relational or mutable, and its commit is the moment at which a write exists.
Methods that change it must be called inside `Storage.write()`.
"""
