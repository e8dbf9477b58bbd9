"""The engine server's one mount, also while the model is busy."""

import json
import os
import socket

import numpy as np
import pytest
import torch

from tests.api.engine_server.support import ROWS, assert_refused, checked_against_a_plain_pass
from tests.api.engine_server.support import running as running
from tests.api.engine_server.support import server as server
from tests.support import safetensors_bytes, until, write_deposit
from tests.support.tiny_models import DEPTH, assert_close

# Mounts


@pytest.mark.parametrize(
    ("fields", "row", "layers", "steps"),
    [
        ({}, 2, [1], 1),
        ({"row": 0, "alpha": 0.5, "positions": "all"}, 0, [1], 4),
        ({"layer": 2, "mode": "replace", "alpha": 2}, 1, [2], 1),
        ({"layer": 1, "row": 1, "at": 0}, 2, [0], 1),
        ({"mode": "state"}, 2, range(DEPTH), 1),
        ({"mode": "state", "positions": "all"}, 2, range(DEPTH), 4),
    ],
)
def test_a_mount_equals_an_edit_of_a_plain_pass(server, fields, row, layers, steps):
    vector = fields.get("alpha", 1) * torch.from_numpy(ROWS[row])
    edit = (lambda _: vector) if "mode" in fields else (lambda residual: residual + vector)
    server.post("/signals/control", tokens="all", layers="all")
    assert server.post("/signals/inject", source=server.file, **fields)["applied"] == 0
    residuals = checked_against_a_plain_pass(
        server.complete(),
        lambda start: [(layer, start + step, edit) for layer in layers for step in range(steps)],
    )
    ((_, _, tensors),) = server.deposits()
    for layer in range(DEPTH):
        rows = tensors["residual"][tensors["residual.index"][:, 1] == layer]
        assert_close(rows, residuals[layer])
    status = server.get("/signals/injection")
    assert (status["applied"], status["consumed_requests"]) == (len(layers) * steps, steps == 1)


@pytest.mark.parametrize("body", [{}, {"json": {}}, {"json": {"source": None, "alpha": 2}}])
def test_unmounting(server, body):
    server.post("/signals/inject", source=server.file, mode="replace")
    server.complete()
    status = server.http.post("/signals/inject", **body).json()
    assert (status["enabled"], status["applied"], len(status)) == (False, 0, 5)
    checked_against_a_plain_pass(server.complete())


@pytest.mark.parametrize(("positions", "applied"), [("first", 2), ("all", 12)])
def test_max_requests(server, positions, applied):
    server.post("/signals/inject", source=server.file, positions=positions, max_requests=2)
    server.complete(n=3)
    status = server.get("/signals/injection")
    assert (status["enabled"], status["applied"]) == (True, applied)
    assert status["exhausted"] == (positions == "first")


@pytest.mark.parametrize(
    ("fields", "rows", "said"),
    [
        ({"signal": "gate"}, ROWS, "no .* tensor"),
        ({"layer": 0}, ROWS, "no row at layer 0"),
        ({"row": 3}, ROWS, "no row 3"),
        ({"at": DEPTH}, ROWS, "no layer 4"),
        ({"at": -1}, ROWS, "no layer -1"),
        ({"mode": "swap"}, ROWS, "mode"),
        ({"positions": "zero"}, ROWS, "first or all"),
        ({"alpha": "inf"}, ROWS, "finite"),
        ({"max_requests": 0}, ROWS, "max_requests"),
        ({}, ROWS[:, :8], "8 wide"),
        ({}, ROWS * np.nan, "NaN|finite"),
        ({}, ROWS[0], "no .* tensor"),
        ({}, ROWS[:2], "index"),
    ],
)
def test_a_refused_mount_changes_nothing(server, fields, rows, said):
    before = server.post("/signals/inject", source=server.file)
    source = str(write_deposit(server.captures, "bad", rows, layers=[1, 2, 1]))
    assert_refused(server.http.post("/signals/inject", json={"source": source, **fields}), said)
    assert server.get("/signals/injection") == before
    server.complete()
    assert server.get("/signals/injection")["applied"] == 1


def test_a_source_without_an_index_needs_its_layer(server):
    (path := server.captures / "bare").write_bytes(safetensors_bytes({"residual": ROWS}, {}))
    assert_refused(server.http.post("/signals/inject", json={"source": str(path)}), "Send `layer`")
    assert server.post("/signals/inject", source=str(path), layer=2)["layer"] == 2
    path.write_bytes(b"not a tensor file")
    assert_refused(server.http.post("/signals/inject", json={"source": str(path)}), "safetensors")


def test_sources_outside_the_folders_all_get_one_answer(server, tmp_path):
    outside = write_deposit(tmp_path, "outside", ROWS[:1])
    namesake = write_deposit(f"{server.captures}-not", "namesake", ROWS[:1])
    (link := server.captures / "link").symlink_to(outside)
    os.mkfifo(pipe := server.captures / "pipe")
    climbing = server.captures / os.path.relpath(outside, server.captures)
    for source in (outside, tmp_path / "missing", namesake, link, climbing, pipe, server.captures):
        refused = server.http.post("/signals/inject", json={"source": str(source)})
        assert_refused(refused, "is not a file in a folder that mounts may read")
    for odd in ("nul\0", "\ud800", "x" * 5000):
        body = json.dumps({"source": f"{server.captures}/{odd}"})
        headers = {"Content-Type": "application/json"}
        assert_refused(server.http.post("/signals/inject", content=body, headers=headers), ".")
    assert server.get("/signals/injection")["enabled"] is False


# While the model is busy


def test_a_running_choice_keeps_its_mount_and_its_count_to_itself(server):
    server.post("/signals/inject", source=server.file)
    server.pause_at = 1
    with server.send_raw(max_tokens=2, min_tokens=2) as link:
        until(lambda: server.passes)
        assert server.get("/health")["status"] == "ok"
        assert server.get("/signals/status")["open_deposits"] == 1
        assert server.get("/signals/injection")["seeded_requests"] == 1
        server.post("/signals/inject", source=server.file, alpha=3)
        server.resume.set()
        assert link.recv(12) == b"HTTP/1.1 200"
    assert server.get("/signals/injection")["applied"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_generation(server, stream):
    server.pause_at = 5
    links = [server.send_raw(request_id="running", stream=stream)]
    until(lambda: server.passes == 5)
    links.append(server.send_raw(request_id="waiting", stream=stream))
    server.get("/health")
    for link in links:
        link.shutdown(socket.SHUT_WR)
        while link.recv(4096):  # The server closes its side once it has seen the hang-up.
            pass
        link.close()
    server.get("/health")
    server.resume.set()
    checked_against_a_plain_pass(server.complete(request_id="next"))
    ((_, metadata, _),) = server.deposits("running")
    assert 5 <= int(metadata["num_captured_positions"]) < 400
    assert server.deposits("waiting") == []
