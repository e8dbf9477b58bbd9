"""The storage layer: the only code that touches Lance, SQLite and the store's files."""

from manifold.storage.storage import Storage

__all__ = ["Storage"]
