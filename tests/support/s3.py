"""A real S3 server on loopback: moto's, or MinIO where $MINIO names its program."""

import http.client
import logging
import os
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import botocore.loaders
import pytest

SETTINGS = {
    "AWS_ACCESS_KEY_ID": "testkey",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}

# Each new client would parse the same megabytes of API models, which is most of a small push.
_API_MODELS = botocore.loaders.create_loader()


@contextmanager
def s3_server(folder):
    """Yields its address."""
    with _minio(folder) if os.environ.get("MINIO") else _moto() as address:
        yield address


@contextmanager
def _moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield "http://{}:{}".format(*server.get_host_and_port())
    finally:
        server.stop()


@contextmanager
def _minio(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {
        "MINIO_ROOT_USER": SETTINGS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": SETTINGS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [os.environ["MINIO"], "server", folder, "--address", address, "--quiet"]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(address):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            server.kill()


def _is_ready(address):
    with suppress(OSError):
        connection = http.client.HTTPConnection(address)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as address:
        yield address


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A plain boto3 client. The environment points Manifold, and any child process, there too."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (SETTINGS | {"AWS_ENDPOINT_URL": s3_endpoint}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("manifold.buckets._RETRY_DELAYS", (0.01,) * 4)
    monkeypatch.setattr("botocore.session.create_loader", lambda _: _API_MODELS)
    return boto3.Session().client("s3")


@pytest.fixture
def bucket(s3):
    """The URL of a prefix in a new bucket."""
    name = f"b{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    return f"s3://{name}/lab"


@pytest.fixture
def faulty(s3, s3_endpoint, monkeypatch):
    """A proxy that the environment now points to. It lists each request in `seen`.

    `fault(method, path)` may return a status to answer with, "lose" to pass the request on and
    drop the reply, or "cut" to send half of the reply.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Faulty) as proxy:
        proxy.target, proxy.seen = s3_endpoint.removeprefix("http://"), []
        proxy.fault = lambda method, path: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield proxy
        proxy.shutdown()


class _Faulty(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, len(body)))
        fault = self.server.fault(self.command, self.path)
        status, headers, content = fault, [], b"<Error><Code>Injected</Code></Error>"
        if not isinstance(fault, int):
            upstream = http.client.HTTPConnection(self.server.target)
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, sent)
            reply = upstream.getresponse()
            status, content = reply.status, reply.read()
            headers = [h for h in reply.getheaders() if h[0].lower() in ("etag", "content-range")]
        if fault != "lose":
            self.send_response(status)
            for header in [*headers, ("Content-Length", len(content)), ("Connection", "close")]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = True

    do_GET = do_PUT = relay

    def log_message(self, *_):
        pass
