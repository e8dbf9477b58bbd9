"""`manifold.connect`: the same calls as a local store's, over HTTP."""

from manifold.api.client.store import RemoteStore, connect

__all__ = ["RemoteStore", "connect"]
