"""The lab works on a store's own files."""

from manifold.errors import InvalidInput
from manifold.storage import Storage
from manifold.store import Store


def storage_of(store: Store) -> Storage:
    if not isinstance(store, Store):
        raise InvalidInput("That needs a local store. Get one with manifold.open.")
    return store.storage
