"""The engine server: the torch engine behind the patched vLLM's HTTP protocol."""

from manifold.api.engine_server.app import create_engine_app

__all__ = ["create_engine_app"]
