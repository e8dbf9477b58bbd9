"""A socket, and the uvicorn server that answers on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from manifold.api.serving.guards import Keys, is_loopback
from manifold.api.serving.heads import BoundedHeads
from manifold.schemas.errors import Forbidden, Unavailable


def listen(host: str, port: int, keys: Keys) -> socket.socket:
    """Bind now, so that a port in use is a clear error and port 0 has a known number."""
    if not keys and not is_loopback(host):
        raise Forbidden(
            f"Serving on {host} would open the store to the network. Set MANIFOLD_API_KEY (and, "
            "for readers, MANIFOLD_READ_KEY), or leave --host out."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {host} port {port} ({error.strerror}). Choose another with --port."
        ) from None
    # Without this a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=BoundedHeads,
            ws="none",  # The guards know only HTTP.
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=30,
        )
    )
