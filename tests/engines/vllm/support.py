"""The patched vLLM's client in front of a real forward pass, with a tap between the two."""

import shutil

import httpx
import pytest

import manifold
from manifold import Mount
from tests.support import write_deposit
from tests.support.engine_server import Tap, engine_server
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    WIDTH,
    assert_close,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

COMPLETE, RESET_CACHE = "/v1/completions", "/reset_prefix_cache"
SIGNALS = STATUS, CONTROL, INJECTION, INJECT = [
    f"/signals/{route}" for route in ("status", "control", "injection", "inject")
]
PROMPT = "The weather is"
TEN = {"max_tokens": 10, "min_tokens": 10}


@pytest.fixture(scope="module")
def in_process():
    return tiny_engine(tokenizer=tiny_tokenizer(CHAT_TEMPLATE))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tap, disk = Tap(), tmp_path_factory.mktemp("engine")
    tap.captures = disk / "signals"
    with (
        engine_server(tap.captures, wrap=tap.around, sources=[disk]) as tap.url,
        httpx.Client(base_url=tap.url, trust_env=False) as tap.http,
    ):
        yield tap


@pytest.fixture
def tap(server):
    server.plays.clear()
    server.http.post(INJECT, json={})
    server.http.post(CONTROL, json={"tier": "residual_raw", "tokens": "last", "layers": "last"})
    shutil.rmtree(server.captures)
    server.captures.mkdir()
    server.calls.clear()
    return server


@pytest.fixture
def engine(tap):
    with manifold.VllmEngine(tap.url, tap.captures) as client:
        yield client


@pytest.fixture
def source(local, in_process):
    return local.capture(in_process, "The code word is", layers=1)[0].states[0]


def mount_children(store, source):
    return [state.id for state in store.lineage.descendants(source, ["mount"]).states]


def is_mounted(tap):
    return tap.http.get(INJECTION).json()["enabled"]


def settings(tap):
    status = tap.http.get(STATUS).json()
    return status["layers"], status["tokens"]


def mount_as_another_client(tap):
    rows = tiny_model().lm_head.weight[:1].detach().numpy()
    path = write_deposit(tap.captures / "other", "other", rows, layers=[1])
    return lambda: tap.http.post(INJECT, json={"source": str(path)}).raise_for_status()


def assert_next_run_is_clean(store, engine, in_process):
    run, plain = (store.generate(each, PROMPT, **TEN) for each in (engine, in_process))
    assert run.token_ids == plain.token_ids
    assert_close(run.states[0].tensor, plain.states[0].tensor)
    assert sorted(p.name for p in (engine.captures / ".manifold").iterdir()) == [
        "engine.lock",
        "queue.lock",
    ]


def assert_unverified(store, engine, source, reason, positions="first"):
    with pytest.raises(manifold.Unverified, match=reason):
        store.generate(engine, PROMPT, Mount(source, positions=positions), **TEN)
    (receipt,) = store.receipts()
    assert not receipt.verified
    assert [store.get(child).width for child in receipt.children] == [WIDTH]
    assert mount_children(store, source) == []
    return receipt
