"""The engine server: the torch engine behind the per-request protocol and the patched vLLM's."""

from manifold.api.engine_server.app import create_engine_app

__all__ = ["create_engine_app"]
