"""The client's kept-alive connections to one server.

urllib3 connects, and httptools parses the replies. The rest of an HTTP library is left out, because
it takes as long over one request as the server over a search.
"""

import io
import socket
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote

import httptools
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

FAILURES = (
    OSError,
    urllib3.exceptions.HTTPError,
    httptools.HttpParserError,
    httptools.HttpParserUpgrade,
)
"""What is raised when no whole reply comes."""

_IDLE_KEPT = 16
_CONNECT_SECONDS = 10
_READ_BYTES = 2**16


class Connections:
    """A pool for any number of threads. It follows no redirect, and sends nothing twice."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        self._idle: list[HTTPConnection] = []
        self._url = urllib3.util.parse_url(url)
        headers = {"Host": str(self._url.netloc), "User-Agent": "manifold", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._timeout = timeout

    def request(
        self, method: str, target: str, body: bytes | None, *, is_json: bool
    ) -> tuple[int, bytes]:
        """Return the status and the body of the reply. `target` goes after the URL's own path."""
        head = f"{method} {self._url.path or ''}{quote(target, '/%?&=+')} HTTP/1.1\r\n"
        head += f"{self._headers}Accept-Encoding: identity\r\n"
        if is_json:
            head += "Content-Type: application/json\r\n"
        if method != "GET":
            head += f"Content-Length: {len(body or b'')}\r\n"
        connection, is_sent, reply = self._take(), False, _Reply()
        try:
            assert connection.sock is not None
            # A server may refuse a request, and say why, before it has read all of it.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.sock.sendall(f"{head}\r\n".encode())
                if body:
                    connection.sock.sendall(body)
                is_sent = True
            reply.read(connection.sock)
        finally:
            if is_sent and reply.keeps_alive and len(self._idle) < _IDLE_KEPT:
                self._idle.append(connection)
            else:
                connection.close()
        return reply.status, reply.body.getvalue()

    def close(self) -> None:
        """Close the idle connections."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    __del__ = close

    def _take(self) -> HTTPConnection:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_connected:
                connection.close()
            return connection
        kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        host, port = str(self._url.host).strip("[]"), self._url.port or kind.default_port
        connection = kind(host, port, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        assert connection.sock is not None
        connection.sock.settimeout(self._timeout)
        return connection


class _Reply:
    """One reply, which the parser fills in through the `on_` methods."""

    def __init__(self) -> None:
        self.status = 0
        self.body = io.BytesIO()
        self.keeps_alive = self._is_whole = self._has_length = False

    def read(self, sock: socket.socket) -> None:
        self._parser = httptools.HttpResponseParser(self)
        try:
            while not self._is_whole and (data := sock.recv(_READ_BYTES)):
                self._parser.feed_data(data)
        finally:
            del self._parser  # The cycle would keep a large body until the next collection.
        if not self._is_whole and (self._has_length or self.status < 200):
            raise ConnectionError("The connection was closed before the reply was whole.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self.body.write(part)

    def on_message_complete(self) -> None:
        self._is_whole = self.status >= 200  # The real reply follows an interim one.
        self.keeps_alive = self._is_whole and self._parser.should_keep_alive()
