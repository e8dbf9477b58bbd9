"""An OpenAI-compatible proxy that mounts on request and records every exchange."""

from manifold.api.gateway.app import create_gateway

__all__ = ["create_gateway"]
