"""Reach a local store's storage, which the lab reads and writes directly."""

from manifold.errors import InvalidInput
from manifold.storage import Storage
from manifold.store import Store


def storage_of(store: Store) -> Storage:
    """Return the store's storage. Raises InvalidInput for a remote store."""
    if not isinstance(store, Store):
        raise InvalidInput("That needs a local store. Get one with manifold.open.")
    return store.storage
