"""The gateway hands checkpoints to an engine in its own process, and to no other."""

import httpx
import pytest

import manifold
from manifold.api.engine_server import create_engine_app
from manifold.api.gateway.app import create_gateway
from manifold.api.middleware.guards import ApiKeys
from manifold.engines.handoff import SharedEngine
from tests.support import serving_app
from tests.support.engine_server import MODEL

pytestmark = pytest.mark.slow

LONG = "A long first message. " * 8


def post(url, *texts, stream=False, **headers):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return httpx.post(
        f"{url}/v1/chat/completions",
        json={"model": MODEL, "messages": messages, "max_tokens": 4, "temperature": 0}
        | {"stream": stream},
        headers={f"X-Manifold-{name}": value for name, value in headers.items()},
        trust_env=False,
        timeout=120,
    )


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def test_the_built_in_engine_saves_and_resumes(per_request, local):
    engine = per_request.torch_engine
    shared = SharedEngine(engine.capabilities.checkpoints)
    with (
        serving_app(create_engine_app(engine, None, ApiKeys(), shared=shared)) as inner,
        manifold.VllmEngine(inner) as client,
        serving_app(create_gateway(local, client, ApiKeys(), shared=shared)) as url,
    ):
        first = post(url, LONG, Checkpoint="true")
        (root,) = local.checkpoints()
        assert first.headers["x-manifold-checkpoint"] == root.id
        assert "x-manifold-resumed" not in first.headers

        history = (LONG, said(first), "And?")
        second = post(url, *history, Checkpoint="true")
        resumed = post(url, "And?", Resume=first.json()["id"])
        assert said(second) == said(resumed) == said(post(inner, *history))
        for response in (second, resumed):
            assert response.headers["x-manifold-resumed"] == "checkpoint"
            assert response.headers["x-manifold-resumed-from"] == root.id
            assert int(response.headers["x-manifold-tokens-read"]) <= len("[user]And?\n[assistant]")
        assert local.checkpoints()[1].parent == local.resumed(second.json()["id"]).checkpoint

        notes = local.compact(engine, root, 2, "Trip notes")
        lossy = post(url, "Then?", stream=True, Resume="Trip notes", Checkpoint="true").text
        extended = local.checkpoints()[-1]
        assert (extended.kind, extended.parent) == ("compact", notes.id)
        assert f": x-manifold-checkpoint: {extended.id}" in lossy and "resumed: compact" in lossy
        opened = post(url, "Why?", Resume="Trip notes", Checkpoint="true")
        again = post(url, "Why?", said(opened), "And?", Resume="Trip notes")
        assert again.headers["x-manifold-resumed-from"] == opened.headers["x-manifold-checkpoint"]
        assert post(url, "Then?", Resume="Trip notes", Scope="ana").status_code == 404
    assert shared.handoffs == {}


def test_an_engine_elsewhere_replays_and_refuses_the_rest(per_request):
    store, engine, url = per_request.store, per_request.torch_engine, per_request.url
    run = store.generate(engine, LONG, conversation="saved", checkpoint=True, max_tokens=2)
    store.compact(engine, run.request_id, 2, "Elsewhere")
    assert post(url, "And?", Resume=run.request_id).headers["x-manifold-resumed"] == "replay"
    for headers in ({"Resume": "Elsewhere"}, {"Checkpoint": "true"}):
        assert "cannot save or load a checkpoint" in post(url, "And?", **headers).text
