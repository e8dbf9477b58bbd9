"""What the engine server refuses, and the command that starts it."""

import json
import re
import signal

import httpx
import pytest

from manifold import limits
from manifold.api.middleware.guards import ApiKeys
from tests.api.engine_server.support import PROMPT, assert_refused
from tests.api.engine_server.support import running as running
from tests.api.engine_server.support import server as server
from tests.support import python
from tests.support.engine_server import engine_server
from tests.support.tiny_models import CONTEXT, save_tiny_model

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
        engine_server(tmp_path, keys=ApiKeys("write", "read")) as url,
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
        (("--policy", "most"), "mean"),
        (("--sources", "no/such/folder"), "not a folder"),
    ],
)
def test_the_command_refuses(saved, inbox, cli, options, said):
    assert said in cli(
        "engine", "serve", saved, "--captures", inbox, "--port", 0, *options, status=1
    )
