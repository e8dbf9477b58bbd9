"""Operating a server: its metrics, its log, its faults and its end."""

import http.client
import json
import os
import signal
import socket
from contextlib import closing

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import manifold
from manifold.api.middleware.guards import ApiKeys
from tests import soak
from tests.support import python, safetensors_bytes, server_process, serving, until
from tests.support.engine_server import engine_server

KEYS = {"MANIFOLD_API_KEY": 'quill"4711\n', "MANIFOLD_READ_KEY": "lens0815"}
WRITER, READER = ({"Authorization": f"Bearer {key.strip()}"} for key in KEYS.values())

# `manifold serve`, with a fault that quotes the keys and a `with` block that tells when it ends.
FAULTY = """
import os, manifold.cli
from manifold.search.searcher import Searcher

def fail(*_):
    raise RuntimeError(os.environ["MANIFOLD_API_KEY"] + os.environ["MANIFOLD_READ_KEY"])

Searcher.compare = fail
manifold.Store.__exit__ = lambda self, kind, *_: print("left with", kind)
manifold.cli.main()
"""


def samples(text, name):
    families = text_string_to_metric_families(text)
    found = (sample for family in families for sample in family.samples if sample.name == name)
    return {tuple(v for _, v in sorted(sample.labels.items())): sample.value for sample in found}


def test_metrics_count_by_route_and_hold_nothing_of_a_request(local):
    local.add_many(np.eye(3), model='org/"m"', layer=0)
    local.name(local.states()[0], "Tulip")
    with serving(local, ApiKeys(read="lens0815")) as url, httpx.Client(base_url=url) as web:
        assert web.get("/metrics").status_code == 401
        web.headers.update(READER)
        for path in ("Tulip", "Tulips", "Tulip/neighbors", "Tulip/neighbors?k=Tulip"):
            web.get(f"/v1/states/{path}")
        web.get("/v1/states/Tulip/states/Tulip")
        web.get("/Tulip")
        web.request("PURGE", "/v1/models")
        text = web.get("/metrics").text
    assert samples(text, "manifold_http_requests_total") == {
        ("GET", "unrouted", "401"): 1,
        ("GET", "unrouted", "404"): 1,
        ("other", "unrouted", "403"): 1,
        ("GET", "/v1/states/{ref}", "200"): 1,
        ("GET", "/v1/states/{ref}", "404"): 2,
        ("GET", "/v1/states/{ref}/neighbors", "200"): 1,
        ("GET", "/v1/states/{ref}/neighbors", "422"): 1,
    }
    timed = samples(text, "manifold_http_request_duration_seconds_count")
    assert timed["GET", "/v1/states/{ref}"] == 3
    assert samples(text, "manifold_states") == {('org/"m"',): 3}
    assert samples(text, "process_resident_memory_bytes")[()] > 2**20
    assert "Tulip" not in text and "lens0815" not in text


def test_a_callers_request_id_is_kept_only_if_it_is_tame(url):
    def answered(given):
        return httpx.get(f"{url}/nowhere", headers={"X-Request-Id": given}).headers["X-Request-Id"]

    assert answered("run-7.a:b_c") == "run-7.a:b_c"
    made = [answered(wild) for wild in ("", "a b", '"<x>', "a" * 129, b"\xff")]
    assert len(set(made)) == 5 and all(len(bytes.fromhex(each)) == 8 for each in made)


def test_a_page_cannot_embed_a_server_without_a_key_but_may_link_to_it(url):
    for use, status in [("image", 403), ("iframe", 403), ("document", 200)]:
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": use}
        assert httpx.get(f"{url}/v1/models", headers=headers).status_code == status


def test_the_engine_server_is_observed_and_sends_no_id_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "manifold.api.engine_server.deposit_writer.DepositWriter.status", lambda self: 1 / 0
    )
    with engine_server(tmp_path) as url:
        reply = httpx.get(f"{url}/signals/status", headers={"X-Request-Id": "mine"})
        counts = samples(httpx.get(f"{url}/metrics").text, "manifold_http_requests_total")
    assert reply.json()["error"]["code"] == 500 and "mine" in reply.json()["error"]["message"]
    assert "X-Request-Id" not in reply.headers
    assert counts == {("GET", "/signals/status", "500"): 1}


@pytest.fixture
def faulty_server(local):
    words = ["serve", "--port", "0", "--store", local.path]
    with python("-c", FAULTY, *words, env=os.environ | KEYS) as process:
        try:
            yield process, process.stdout.readline().split(" at ")[1].split()[0]
        finally:
            process.kill()


def test_the_log_has_each_request_and_fault_and_never_a_key(faulty_server):
    process, url = faulty_server
    fault = httpx.get(f"{url}/v1/compare?a=a&b=b", headers=READER)
    with pytest.raises(manifold.Unavailable, match="Its log has the cause"):
        manifold.connect(url, "lens0815").compare("a", "b")
    httpx.get(f"{url}/v1/states/a%0A%1B[2J%E2%80%AE", headers=WRITER)
    httpx.get(f"{url}/lens0815?key=lens0815", headers={"X-Request-Id": "lens0815"})
    process.terminate()
    log = process.communicate(timeout=60)[1]

    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["status"] for line in lines] == [500, 500, 404, 401]
    request_id, problem = fault.headers["X-Request-Id"], fault.json()["error"]
    assert problem["code"] == "internal_error" and request_id in problem["message"]
    assert lines[0]["request_id"] == request_id and "RuntimeError: [key]" in lines[0]["traceback"]
    assert lines[2]["path"] == "/v1/states/a\n\x1b[2J\u202e"
    assert log.isascii() and log.replace("\n", "").isprintable()
    assert not any(part in log + fault.text for part in ("4711", "0815"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_request_finish_and_the_command_end(faulty_server, local, stop):
    process, url = faulty_server
    file = safetensors_bytes({"t": np.float32([1, 2])}, {})
    headers = WRITER | {"Content-Length": str(len(file)), "Expect": "100-continue"}
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/tensors?model=m&layer=0&name=Late", headers=headers)
        assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        process.send_signal(stop)
        until(lambda: not listens(connection.port))
        connection.send(file)
        assert connection.getresponse().status == 200
    assert (process.communicate(timeout=60)[0], process.returncode) == ("left with None\n", 0)
    assert local.get("Late").tensor.tolist() == [[1, 2]]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_ends_a_watch_in_the_same_way(local, inbox):
    process = python("-c", FAULTY, "ingest", "--watch", inbox, "--store", local.path)
    assert "Watching" in process.stderr.readline()
    process.terminate()
    assert (process.communicate(timeout=60), process.returncode) == (("left with None\n", ""), 0)


def test_a_log_that_nobody_reads_does_not_stop_the_server(local):
    with server_process("serve", "--store", local.path) as (_, url), httpx.Client() as web:
        assert {web.get(f"{url}/{'a' * 20_000}").status_code for _ in range(100)} == {404}


def test_sixteen_clients_get_no_error_and_lose_nothing(tmp_path):
    outcome = soak.soak(tmp_path, seconds=3)
    assert outcome.errors == []
    assert outcome.kept == soak.CLIENTS * soak.KEPT and outcome.removed >= soak.CLIENTS
