"""The only code that touches LanceDB, SQLite and the store's files."""

from manifold.storage.storage import Storage

__all__ = ["Storage"]
