"""Who may use the gateway, what it relays, and whose key reaches the engine."""

import http.client

import httpx
import openai
import pytest

from manifold import limits
from manifold.api.middleware.guards import ApiKeys
from manifold.engines.protocol import CONTROL_FOLDER
from tests.api.gateway.support import client_of, fresh, scripted_gateway, user

CHAT = {"model": "m", "messages": [user("Hi.")]}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


@pytest.mark.parametrize("headers", [{"Host": "site.test"}, {"Origin": "http://site.test"}])
def test_without_a_key_only_local_callers_are_served(gateway, headers):
    before = len(gateway.engine.received)
    response = httpx.post(f"{gateway.url}/v1/chat/completions", json=CHAT, headers=headers)
    assert (response.status_code, len(gateway.engine.received)) == (403, before)


def test_a_post_that_is_not_recorded_is_told_so(gateway):
    response = httpx.post(f"{gateway.url}/v1/embeddings", json=CHAT)
    assert response.headers["x-manifold-warning"].startswith("This is not recorded.")
    assert "x-manifold-warning" not in httpx.get(f"{gateway.url}/v1/models").headers


@pytest.mark.parametrize("start", ["", "/v1/..", "/v1/%2e%2e", "/v1/a%3F/../..", "/v1/a%23/../.."])
def test_only_what_is_under_v1_is_relayed(gateway, start):
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request("GET", f"{start}/signals/status")
    assert connection.getresponse().status == 404
    connection.close()


def test_other_routes_are_relayed_and_cannot_be_mounted(gateway):
    wish = {"X-Manifold-Mount": "any"}
    assert [model.id for model in gateway.client.models.list(extra_headers=wish)] == ["m", "other"]
    with pytest.raises(openai.UnprocessableEntityError, match="can be mounted"):
        gateway.client.embeddings.create(model="m", input="Hi.", extra_headers=wish)


def test_a_body_over_the_limit_is_refused_though_it_comes_in_chunks(gateway):
    chunks = iter([b" " * limits.JSON_BODY_BYTES, b"{}"])
    assert httpx.post(f"{gateway.url}/v1/chat/completions", content=chunks).status_code == 413


def test_a_clients_key_goes_to_the_engine_and_a_wrong_one_locks_nobody_out(gateway):
    engine = gateway.engine
    engine.key = "right"
    try:
        with client_of(gateway.url, "wrong") as wrong, client_of(gateway.url, "right") as right:
            with pytest.raises(openai.AuthenticationError):
                wrong.chat.completions.create(**CHAT)
            # As a holder of the lock leaves things when it is killed.
            engine.mount = {"source": "left"}
            (engine.captures / CONTROL_FOLDER / "undo.json").write_text('{"unmount": true}')
            right.chat.completions.create(**CHAT)
            assert engine.received[-1]["mount"] is None
    finally:
        engine.key = None


@pytest.mark.parametrize("engine_key", [None, "engine"])
def test_the_gateways_keys_stay_with_it(tmp_path, engine_key):
    with scripted_gateway(tmp_path, keys=ApiKeys("write", "read"), api_key=engine_key) as gateway:
        gateway.send(fresh())
        given = gateway.engine.received[-1]["headers"].get("authorization")
        assert given == (engine_key and f"Bearer {engine_key}")
        with client_of(gateway.url, "read") as reader, client_of(gateway.url) as stranger:
            assert reader.models.list().data
            with pytest.raises(openai.PermissionDeniedError):
                reader.chat.completions.create(**CHAT)
            with pytest.raises(openai.AuthenticationError):
                stranger.models.list()
        assert httpx.get(f"{gateway.url}/healthz").json() == {"status": "ok"}
