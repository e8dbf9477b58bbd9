"""The client's connections, against servers that frame their replies in every way, or break off."""

import socket
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import manifold

BODY = b'{"models": []}'
OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 14\r\n\r\n" + BODY
CHUNKS = (
    OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\n" + BODY[:4] + b"\r\na\r\n" + BODY[4:] + b"\r\n"
)


@contextmanager
def replying(*connections):
    """Serve a list of replies on each connection, and close it. Yields the URL and the requests."""
    requests, closed = [], threading.Semaphore(0)

    def serve():
        for replies in connections:
            with listener.accept()[0] as sock, suppress(OSError):
                for reply in replies:
                    requests.append(sock.recv(4096))
                    sock.sendall(reply)
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests, closed


@pytest.mark.parametrize(
    "reply",
    [
        CHUNKS + b"0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + WHOLE,
    ],
)
def test_a_proxys_framing_is_understood(reply):
    with replying([reply]) as (url, requests, _), manifold.connect(f"{url}/é lab/", "k") as store:
        assert store.models() == []
    line, *headers = requests[0].decode().split("\r\n")
    assert line == "GET /%C3%A9%20lab/v1/models? HTTP/1.1"
    assert {f"Host: {url.removeprefix('http://')}", "Authorization: Bearer k"} <= set(headers)


@pytest.mark.parametrize("reply", [b"", OK, WHOLE.replace(b"14", b"15"), CHUNKS, b"SSH-2.0\r\n"])
def test_part_of_a_reply_is_no_answer_and_the_next_call_works(reply):
    with replying([reply], [WHOLE]) as (url, *_), manifold.connect(url) as store:
        with pytest.raises(manifold.Unavailable, match="No answer"):
            store.models()
        assert store.models() == []


def test_a_connection_is_kept_until_the_server_closes_it():
    with replying([WHOLE] * 2, [WHOLE]) as (url, _, closed), manifold.connect(url) as store:
        assert store.models() == store.models() == []
        closed.acquire()
        assert store.models() == []


def test_a_refusal_is_heard_although_the_upload_was_cut_off():
    body = b'{"error": {"code": "%s", "message": "No key."}}' % manifold.Unauthorized.code.encode()
    refusal = b"HTTP/1.1 401 No\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with replying([refusal]) as (url, *_), pytest.raises(manifold.Unauthorized, match="No key"):
        manifold.connect(url).add_many(np.ones((2000, 2048), "f4"), "m", 0)


def test_a_silent_server_times_out_and_https_never_falls_back():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = manifold.connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.01)
        with pytest.raises(manifold.Unavailable, match="timed out"):
            store.models()
    with replying([WHOLE]) as (url, requests, _), pytest.raises(manifold.Unavailable, match="SSL"):
        manifold.connect(url.replace("http", "https"), "secret").models()
    assert b"secret" not in requests[0]
