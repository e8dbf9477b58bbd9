"""An engine server whose model a test can pause, and the plain pass that it is held to."""

import json
import re
import shutil
import socket
import threading

import httpx
import numpy as np
import openai
import pytest
import safetensors

from tests.support import write_deposit
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    WIDTH,
    plain_pass,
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
