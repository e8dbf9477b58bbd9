"""The engine server, through the official client and by its routes, against a plain pass."""

import json
import os
import re
import shutil
import signal
import socket
import threading

import httpx
import numpy as np
import openai
import pytest
import safetensors
import torch

from manifold.api.guards import Keys
from manifold.schemas import limits
from tests.engine_support import MODEL, engine_server, wait_until
from tests.support import python, safetensors_bytes, write_deposit
from tests.tiny_models import (
    CHAT_TEMPLATE,
    CONTEXT,
    DEPTH,
    WIDTH,
    assert_close,
    plain_pass,
    save_tiny_model,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

PROMPT = "The weather is"
MESSAGES = [{"role": "user", "content": "Héllo"}]
ROWS = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
REFERENCE = tiny_model()


class Server:
    def __init__(self, disk):
        self.captures, self.sources = disk / "signals", disk / "sources"
        self.sources.mkdir()
        self.file = str(write_deposit(self.sources, "source", ROWS, layers=[1, 2, 1]))
        self.passes, self.pause_at, self.resume = 0, None, threading.Event()

    def before_a_pass(self, *_):
        self.passes += 1
        if self.passes == self.pause_at:
            assert self.resume.wait(60)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def complete(self, **body):
        usual = {"prompt": PROMPT, "max_tokens": 4, "min_tokens": 4, "temperature": 0}
        return self.post("/v1/completions", **usual | body, return_token_ids=True)

    def deposits(self, label=""):
        """[(file name, metadata, tensors)], as the safetensors library reads them."""
        found = []
        for path in sorted(self.captures.glob(f"*cmpl-{label}*.safetensors")):
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                found.append((path.name, file.metadata(), tensors))
        return found

    def send_raw(self, **body):
        """A connection that the test can close at any moment."""
        text = json.dumps({"prompt": PROMPT, "max_tokens": 400, "min_tokens": 400, **body})
        link = socket.create_connection(("127.0.0.1", self.http.base_url.port))
        link.sendall(
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        return link


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    server, model = Server(tmp_path_factory.mktemp("engine")), tiny_model()
    model.model.layers[0].register_forward_pre_hook(server.before_a_pass)
    engine = tiny_engine(model, name=MODEL, tokenizer=tiny_tokenizer(CHAT_TEMPLATE))
    options = {"engine": engine, "sources": [server.sources], "served_name": "tiny"}
    with (
        engine_server(server.captures, **options) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as server.http,
    ):
        server.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=server.http)
        yield server


@pytest.fixture
def server(running):
    running.post("/signals/inject")
    running.post("/signals/control", tier="residual_raw", tokens="last", layers="last")
    shutil.rmtree(running.captures)
    running.captures.mkdir()
    running.passes, running.pause_at = 0, None
    running.resume.clear()
    yield running
    running.resume.set()


def checked_against_a_plain_pass(reply, edits=lambda start: ()):
    """The residuals at the sampled positions, by layer. `edits` gets the first one's column."""
    (choice,) = reply["choices"]
    prompt = reply.get("prompt_token_ids") or choice["prompt_token_ids"]
    start = len(prompt) - 1
    logits, residuals = plain_pass(REFERENCE, prompt + choice["token_ids"][:-1], edits(start))
    assert logits[start:].argmax(-1).tolist() == choice["token_ids"]
    return {layer: rows[start:] for layer, rows in residuals.items()}


def assert_refused(response, said, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status)
    assert set(error) == {"message", "type", "param", "code"}
    assert re.search(said, error["message"])


# Completions


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_client_completes(server):
    asked = {"model": "tiny", "prompt": PROMPT, "temperature": 0}
    reply = server.openai.completions.create(**asked, extra_body={"return_token_ids": True})
    checked_against_a_plain_pass(reply.model_dump())
    (choice,) = reply.choices
    assert choice.text == tiny_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 16)
    assert reply.usage.prompt_tokens == 1 + len(PROMPT)

    *chunks, last = server.openai.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (last.choices, last.usage) == ([], reply.usage)


def test_the_official_client_chats(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.root) == ("tiny", MODEL)
    asked = {"temperature": 0, "max_completion_tokens": 9, "extra_body": {"return_token_ids": True}}
    reply = server.openai.chat.completions.create(model=MODEL, messages=MESSAGES, **asked)
    checked_against_a_plain_pass(reply.model_dump())
    assert tiny_tokenizer().decode(reply.prompt_token_ids) == "<s>[user]Héllo\n[assistant]"

    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    ignored = {"tools": [{"type": "function", "function": {"name": "f"}}], "stop": None}
    stream = server.openai.chat.completions.create(
        model="tiny", messages=in_parts, stream=True, **asked, **ignored
    )
    pieces = [chunk.choices[0] for chunk in stream]
    assert pieces[0].delta.role == "assistant"
    assert "".join(piece.delta.content for piece in pieces) == reply.choices[0].message.content
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, "length"]
    assert pieces[-1].token_ids == reply.choices[0].token_ids
    with pytest.raises(openai.NotFoundError, match="tiny"):
        server.openai.chat.completions.create(model="other", messages=MESSAGES)


def test_seeds_stops_and_the_end_of_the_context(server):
    sampled = {"temperature": 1, "seed": 7, "n": 2, "max_tokens": 20, "min_tokens": 0}
    first, second = server.complete(**sampled)["choices"]
    assert first["token_ids"] != second["token_ids"]
    assert server.complete(**sampled)["choices"] == [first, second]
    stop = next(letter for letter in first["text"][2:] if letter.isascii())
    stopped = server.complete(**sampled, stop=stop)["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == (first["text"].split(stop)[0], "stop")
    full = server.complete(prompt="x" * (CONTEXT - 4), max_tokens=None, min_tokens=0)
    assert full["choices"][0]["finish_reason"] == "length"
    assert CONTEXT <= full["usage"]["total_tokens"] <= CONTEXT + 1


def test_ids_and_file_names(server):
    def ids(path, headers=None, **body):
        reply = server.http.post(path, json={"max_tokens": 1, **body}, headers=headers).json()
        found = []
        for name, metadata, _ in server.deposits():
            safe = re.sub(r"[^\w.-]", "_", metadata["request_id"], flags=re.ASCII)[:180]
            assert re.fullmatch(rf"\d{{8}}T\d{{6}}\.\d{{3}}-{re.escape(safe)}\.safetensors", name)
            found.append(re.fullmatch("(.*)-[0-9a-f]{8}", metadata["request_id"])[1])
            (server.captures / name).unlink()
        assert not list(server.captures.iterdir())
        return reply["id"], sorted(found)

    chat = {"path": "/v1/chat/completions", "messages": MESSAGES}
    assert ids(**chat, headers={"X-Request-Id": "X"}, request_id="Y") == (
        "chatcmpl-X",
        ["chatcmpl-X"],
    )
    assert ids("/v1/completions", prompt=["a", "b"], n=2, request_id="Y") == (
        "cmpl-Y",
        ["0_cmpl-Y-0", "0_cmpl-Y-1", "1_cmpl-Y-0", "1_cmpl-Y-1"],
    )
    for label in ("../up é", "x" * 400):
        assert ids(**chat, request_id=label) == (f"chatcmpl-{label}", [f"chatcmpl-{label}"])
    assert ids(**chat)[0] != ids(**chat)[0]


def test_a_repeated_id_overwrites_nothing(server):
    for _ in range(2):
        server.complete(request_id="same")
    assert len({metadata["request_id"] for _, metadata, _ in server.deposits()}) == 2


# Capture


@pytest.mark.parametrize(
    ("tokens", "reduce"),
    [
        ("last", lambda rows: rows[-1:]),
        ("first", lambda rows: rows[:1]),
        ("mean", lambda rows: rows.mean(0, keepdim=True)),
        ("all", lambda rows: rows),
    ],
)
def test_deposits_ingest_and_equal_a_plain_pass(server, local, tokens, reduce):
    status = server.post("/signals/control", tokens=tokens, layers="3, 0")
    assert (status["tokens"], status["layers"], status["num_layers"]) == (tokens, [0, 3], DEPTH)
    assert status["output_dir"] == str(server.captures)
    residuals = checked_against_a_plain_pass(server.complete())
    ((_, metadata, _),) = server.deposits()
    assert (metadata["model"], metadata["num_captured_positions"]) == (MODEL, "4")
    local.ingest(server.captures)
    assert sorted(state.layer for state in local.states()) == [0, 3]
    for state in local.states():
        assert_close(state.tensor, reduce(residuals[state.layer]))


def test_tiers(server):
    assert server.post("/signals/control", tier="off")["recording"] is False
    server.complete()
    assert server.deposits() == []
    server.post("/signals/control", tier="logit")
    server.complete()
    ((_, metadata, tensors),) = server.deposits()
    assert (metadata["tier"], set(tensors)) == ("logit", {"logit", "logit.index"})


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "nothing to change"),
        ({"tier": "full_raw"}, "residual_raw"),
        ({"tier": "off", "tokens": "most"}, "mean"),
        ({"tokens": "all", "layers": f"0,{DEPTH}"}, "from 0 to 3"),
        ({"layers": "-1"}, "from 0 to 3"),
        ({"layers": [0]}, "string"),
    ],
)
def test_a_refused_control_changes_nothing(server, body, said):
    before = server.get("/signals/status")
    assert_refused(server.http.post("/signals/control", json=body), said)
    assert server.get("/signals/status") == before


def test_a_folder_that_cannot_take_deposits(server):
    server.captures.rmdir()
    refused = server.http.post("/v1/completions", json={"prompt": PROMPT})
    streamed = server.http.post("/v1/completions", json={"prompt": PROMPT, "stream": True})
    server.captures.mkdir()
    assert_refused(refused, "Cannot write deposits", 503)
    assert "Cannot write deposits" in streamed.text
    assert server.get("/signals/status")["open_deposits"] == 0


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
        wait_until(lambda: server.passes)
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
    wait_until(lambda: server.passes == 5)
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


# Refusals and guards


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": "x" * CONTEXT}, str(CONTEXT)),
        ({"prompt": "x" * CONTEXT, "stream": True}, str(CONTEXT)),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"n": 1025}, "1,024"),
        ({"request_id": "x" * 513}, "request id"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
    ],
)
def test_bad_requests(server, body, said):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    text, headers = json.dumps({"prompt": PROMPT, **body}), {"Content-Type": "application/json"}
    assert_refused(server.http.post(path, content=text, headers=headers), said)
    assert (server.passes, server.deposits()) == (0, [])


def test_other_routes_and_bodies(server):
    assert server.http.post("/reset_prefix_cache").status_code == 200
    assert_refused(server.http.get("/signals/list"), "/docs", 404)
    assert_refused(server.http.get("/signals/inject"), "/docs", 405)
    assert_refused(server.http.post("/v1/completions", data={"prompt": "Hi"}), "as JSON")


def test_guards_without_a_key(server):
    for headers in ({"Host": "example.test"}, {"Origin": "http://example.test"}):
        refused = server.http.post("/signals/inject", json={"source": server.file}, headers=headers)
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")
    assert server.get("/signals/injection")["enabled"] is False
    too_much = b" " * (limits.JSON_BODY_BYTES + 1)
    for content in (too_much, iter([too_much])):
        assert server.http.post("/v1/completions", content=content).status_code == 413


def test_keys_cover_the_signals(tmp_path):
    with (
        engine_server(tmp_path, keys=Keys("write", "read")) as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):

        def statuses(method, path):
            keys = ({"Authorization": f"Bearer {key}"} for key in ("wrong", "read", "write"))
            return [http.request(method, path, headers=key).status_code for key in keys]

        assert statuses("GET", "/signals/status") == [401, 200, 200]
        assert statuses("POST", "/signals/inject") == [401, 403, 200]
        assert statuses("GET", "/v1/models") == [401, 200, 200]
        assert statuses("GET", "/healthz") == [200, 200, 200]


# The command


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def test_the_command_serves_a_saved_model(saved, tmp_path, cli):
    captures = tmp_path / "new" / "signals"
    options = ("--captures", captures, "--port", "0", "--served-name", "tiny", "--layers", "1,3")
    with python("-m", "manifold", "engine", "serve", saved, "--device", "cpu", *options) as process:
        try:
            url = re.search(r"Serving tiny at (\S+)", process.stdout.readline())[1]
            engine = ("--engine", url, "--captures", captures)
            cli("capture", PROMPT, "--layers", "1", "--name", "seed", *engine)
            run = cli("generate", "Hi", "--mount", "seed", "--max-tokens", "3", *engine, "--json")
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0
    assert [receipt["verified"] for receipt in run["receipts"]] == [True]
    assert [state["layer"] for state in run["states"]] == [1, 3]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--layers", "9"), "from 0 to 3"),
        (("--tokens", "most"), "mean"),
        (("--sources", "no/such/folder"), "not a folder"),
    ],
)
def test_the_command_refuses(saved, inbox, cli, options, said):
    assert said in cli(
        "engine", "serve", saved, "--captures", inbox, "--port", 0, *options, status=1
    )
