"""The listening socket, and the uvicorn server that answers on it."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manifold import limits
from manifold.api.middleware import logs
from manifold.api.middleware.guards import ApiKeys, is_loopback
from manifold.errors import Forbidden, Unavailable


def listen(host: str, port: int, keys: ApiKeys) -> socket.socket:
    """Bind a socket, and listen on it.

    Binding before uvicorn starts makes a port in use a clear error, and tells which port 0 chose.

    Raises:
        Forbidden: The host is not loopback, and there are no keys.
        Unavailable: The address cannot be bound.
    """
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
    """Return the URL at which a socket listens."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def uvicorn_server(app: ASGIApp) -> uvicorn.Server:
    """Configure a uvicorn server for an app. Start it with `run([listener])`."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=_HeaderLimitProtocol,
            ws="none",  # The guards know only HTTP.
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=30,
        )
    )


@contextmanager
def serving_in_background(app: ASGIApp) -> Iterator[str]:
    """Serve an app from a thread, on a free loopback port, and yield its URL.

    It serves another server of this process, which logs each request, so it logs only its failures.
    """

    def is_logged(record: logging.LogRecord) -> bool:
        return record.thread != thread.ident or record.levelno >= logging.ERROR

    with listen("127.0.0.1", 0, ApiKeys()) as listener:
        server = uvicorn_server(app)
        thread = threading.Thread(target=server.run, args=([listener],), name="background-server")
        logs.request_log.addFilter(is_logged)
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
            logs.request_log.removeFilter(is_logged)


class _HeaderLimitProtocol(HttpToolsProtocol):
    """uvicorn's httptools protocol, with the limit on the size of headers that it lacks."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {limits.HEAD_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()
