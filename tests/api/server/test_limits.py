"""Input past a stated limit is refused before it is taken in, and real use is well inside."""

import http.client
import json
import socket
import struct
import tarfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest

import manifold
from manifold import limits, validation
from manifold.codecs import json_limits, tar, text
from manifold.codecs.replies import ReplyAccumulator
from tests.codecs.parsers import archive
from tests.support import dialogue, safetensors_bytes, serving, write_deposit, write_transcript

JSON = {"Content-Type": "application/json"}
SPACE = {"model": "m", "layer": 0}


@pytest.fixture
def web(local, url):
    local.add([1, 2], **SPACE, name="Alone")
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


def refused(reply):
    return reply.status_code, reply.json()["error"]["message"]


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def zeros(*shape):
    return safetensors_bytes({"t": np.zeros(shape, np.float16)}, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
def test_json_depth_counts_brackets_outside_strings_only(encoding):
    def nested(depth):
        noise = json.dumps(
            ["\\", '"[[[', '\\\\"', "{" * 200, "]" * 200, "\u225b\u5b22"], ensure_ascii=False
        )
        return f"[{noise},{'[' * (depth - 1)}{']' * depth}".encode(encoding)

    assert len(json.loads(nested(100))) == 2
    json_limits.require_within_limits(nested(100), "It")
    with pytest.raises(manifold.InvalidInput, match="100 deep"):
        json_limits.require_within_limits(nested(101), "It")


@pytest.mark.parametrize(
    ("vector", "status", "reason"),
    [
        pytest.param("[" * 10**5, 422, "100 deep", id="deep"),
        pytest.param("[" + "[]," * 10**6 + "[]]", 413, "500,000 arrays", id="intricate"),
        pytest.param("[" + "1," * limits.WIDTH + "1]", 422, "at most 262144", id="wide"),
        pytest.param("[" + "null," * 200_000 + "1]", 422, "vector.0", id="wrong throughout"),
        pytest.param("[NaN, 1]", 422, "NaN", id="nan"),
    ],
)
def test_a_vector_that_cannot_be_one(web, vector, status, reason):
    body = f'{{"model": "m", "layer": 0, "vector": {vector}}}'.encode()
    web.post("/v1/search", json={})  # The first request builds the routes.
    reply, peak = peak_bytes(lambda: web.post("/v1/search", content=body, headers=JSON))
    assert reply.status_code == status and reason in reply.text
    assert peak < 32 * 2**20


def test_counts_and_lengths(web):
    for path in ("/v1/states?limit=", "/v1/states/Alone/neighbors?k="):
        assert web.get(f"{path}10000").status_code == 200
        for number in (10_001, 2**64):
            assert "10,000" in refused(web.get(f"{path}{number}"))[1]
    assert refused(web.post("/v1/search/text", json={"text": "a" * 20_001}))[0] == 413
    assert refused(web.get("/v1/states/" + "a" * 1025))[0] == 413
    lone = web.put("/v1/states/Alone/name", content='{"name": "a\\ud800"}', headers=JSON)
    assert refused(lone)[0] == 422


def test_tensor_shapes(web, local):
    for shape in ([2**40, 2**20], [2**63, 0], [2**64, 1], [1] * 100):
        entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}
        header = json.dumps({"residual": entry}).encode()
        file = struct.pack("<Q", len(header)) + header + bytes(4)
        for path in ("/v1/states", "/v1/tensors"):
            assert refused(web.post(path, params=SPACE, content=file))[0] == 422
    for path, query, file, limit in [
        ("/v1/tensors", {}, zeros(2_000_001, 2), "2,000,000"),
        ("/v1/tensors", {}, zeros(1, 262_145), "262,144"),
        ("/v1/tensors/rows", {}, zeros(250_001, 2), "250,000"),
        ("/v1/search/rows", {"k": 1000}, zeros(1001, 2), "may have 1,000"),
    ]:
        status, message = refused(web.post(path, params=SPACE | query, content=file))
        assert status == 413 and limit in message
    assert len(local) == 1


def test_a_64_mib_deposit_passes(web, url, inbox):
    rows = np.random.default_rng(0).random((4096, 4096), np.float32)
    path = write_deposit(inbox, "big", rows, layers=[3] * 4096, token_reduce="all")
    assert web.post("/v1/states", content=path.read_bytes()).json()["added"]
    assert manifold.connect(url).get("big").tensor.tobytes() == rows.tobytes()


def test_large_uploads_wait_their_turn_while_searches_go_on(local, monkeypatch):
    size, inside, proceed = 8 * 2**20, threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(limits, "BODIES_BYTES", 2 * size)
    local.add([1, 2], **SPACE)

    def hold(body, max_rows):
        inside.release()
        proceed.wait(60)
        raise manifold.InvalidInput(f"{len(body)} bytes came.")

    def upload():
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/tensors?model=m&layer=0", body)
            return json.load(connection.getresponse())["error"]["message"]

    def upload_many():
        replies = [threads.submit(upload) for _ in range(24)]
        assert inside.acquire(timeout=60) and inside.acquire(timeout=60)
        assert len(manifold.connect(url).search([1, 2], **SPACE)) == 1
        a_third_got_in = inside.acquire(timeout=0.5)
        proceed.set()
        return a_third_got_in, {reply.result() for reply in replies}

    monkeypatch.setattr("manifold.api.server.store_routes.decode_tensor", hold)
    body = bytes(size)
    with serving(local) as url, ThreadPoolExecutor(24) as threads:
        outcome, peak = peak_bytes(upload_many)
    assert outcome == (False, {f"{size} bytes came."})
    assert peak < 8 * size


def test_a_stalled_upload_gives_up_its_room(local, monkeypatch):
    monkeypatch.setattr(limits, "BODIES_BYTES", limits.BODY_BYTES)
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    with serving(local) as url, closing(http.client.HTTPConnection(url[7:])) as stalled:
        stalled.request("POST", "/v1/states", headers={"Content-Length": str(limits.BODY_BYTES)})
        assert b"stopped coming" in stalled.getresponse().read()
        assert manifold.connect(url).add(np.ones(2**17), **SPACE).width == 2**17


def test_headers_cannot_go_on_for_ever(web, url):
    sent = 0
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as peer, suppress(OSError):
        peer.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: ")
        for sent in range(64):  # noqa: B007
            peer.sendall(b"a" * 2**20)
    assert sent < 32 and web.get("/healthz").status_code == 200


def header(kind=tarfile.REGTYPE, size=0):
    entry = tarfile.TarInfo("a")
    entry.type, entry.size = kind, size
    return entry.tobuf(tarfile.GNU_FORMAT)


def negative_size():
    block = bytearray(header())
    block[124:136] = b"\xff" + (256**11 - 512).to_bytes(11, "big")
    block[148:156] = b"%06o\0 " % sum(block[:148] + b" " * 8 + block[156:])
    return header() + bytes(block)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: header() * 2001, "2,000 entries"),
        (lambda: header(tarfile.XHDTYPE) * 2001, "2,000 entries"),
        (lambda: header(tarfile.XHDTYPE, 2**20) + b"1" * 2**20, "header of over"),
        (lambda: header(tarfile.XHDTYPE, 512) + b"0 a=" * 128, "malformed"),
        (lambda: header(size=2**60), "ends inside"),
        (negative_size, "ends inside"),
    ],
)
def test_crafted_archives(web, make, reason, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_ENTRIES", 2000)
    assert reason in refused(web.post("/v1/ingest", content=make()))[1]


@pytest.mark.parametrize("kind", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_an_archive_gives_back_what_tarfile_packed(kind):
    members = {"a": b"", "d" * 120 + "/é =\n.json": b"x" * 512, "b": b"y" * 513}
    assert {name: bytes(data) for name, data, _ in tar.files(archive(members, kind))} == members


def test_a_long_run_of_carriage_returns_is_read_in_one_pass():
    assert text.decode(b"ab\r\r\nc" + b"\r" * 10**6 + b"d") == "ab\nc" + "\n" * 10**6 + "d"


def test_a_value_that_python_cannot_show_is_still_named():
    assert validation.quoted(10**5000) == "a huge int"


def test_a_time_before_the_year_one(web, local, inbox):
    exchange = {"model": "m", "request_id": "q", "reply": "Yes", "time": -9e10}
    exchange["messages"] = [{"speaker": "user", "text": "Hi"}]
    assert refused(web.post("/v1/exchanges", json={"exchanges": [exchange]}))[0] == 422
    assert local.ingest(write_deposit(inbox, "a", created_at="-9e10")).failed
    assert len(local.states()) == 1


def test_half_a_surrogate_pair_inside_a_list(store, inbox):
    store.ingest(write_transcript(inbox / "a.jsonl", dialogue("a", "The code word is tulip.")))
    line = store.propositions()[0].model_dump(mode="json") | {"binds": ["\ud800"]}
    with pytest.raises(manifold.InvalidInput, match="broken character"):
        store.import_propositions(json.dumps(line).encode())


@pytest.mark.parametrize(
    "choice",
    [
        {"index": "0"},
        {"finish_reason": True},
        {"delta": {"reasoning": True}},
        {"delta": {"tool_calls": [{"index": []}]}},
    ],
)
def test_a_misshapen_chunk_leaves_the_rest_of_a_reply_usable(choice):
    reply = ReplyAccumulator()
    reply.feed({"choices": [{"index": None, "delta": {"content": "Hi", "reasoning": "Hm"}}]})
    with pytest.raises(ValueError, match="not an OpenAI-style reply"):
        reply.feed({"choices": [choice]})
    assert [(n, c.text, c.reasoning) for n, c in reply.choices.items()] == [(0, "Hi", "Hm")]
