"""One gateway with no capture folder, whose engine a test can restart as any kind."""

from contextlib import ExitStack

import httpx
import pytest
from fastapi.responses import JSONResponse

from manifold.api.engine_server import create_engine_app
from manifold.api.middleware.guards import ApiKeys
from tests.api.gateway.support import ScriptedEngine, client_of, gateway_to
from tests.support import serving_app
from tests.support.engine_server import MODEL
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_engine, tiny_model, tiny_tokenizer


class Address:
    """A port at which any `app` may answer, or none. It lists the paths that were asked for."""

    def __init__(self, app):
        self.app, self.paths = app, []

    async def __call__(self, scope, receive, send):
        self.paths.append(scope.get("path"))
        await (self.app or JSONResponse({"detail": "down"}, 503))(scope, receive, send)


class Hosted(ScriptedEngine):
    """A server that is not vLLM: it has OpenAI's routes, and answers any other with `absent`."""

    absent = 404
    routes = ("/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/responses")

    async def __call__(self, scope, receive, send):
        if scope["path"] not in self.routes:
            return await JSONResponse({"error": "No."}, self.absent)(scope, receive, send)
        return await super().__call__(scope, receive, send)


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    model = tiny_model(max_position_embeddings=2048)
    torch_engine = tiny_engine(model, name=MODEL, tokenizer=tiny_tokenizer(CHAT_TEMPLATE))
    built_in = create_engine_app(torch_engine, None, ApiKeys())
    with ExitStack() as stack:
        url = stack.enter_context(serving_app(address := Address(built_in)))
        address.app = None  # The gateway starts while its engine is down.
        gateway = stack.enter_context(gateway_to(url, None, tmp_path_factory.mktemp("store")))
        gateway.direct = stack.enter_context(client_of(url))
        http = stack.enter_context(httpx.Client(trust_env=False))

        def restart(app):
            """As in a real restart, a request finds the engine down."""
            address.app = None
            assert http.get(f"{gateway.url}/v1/models").status_code == 503
            address.app = app
            address.paths.clear()

        gateway.address, gateway.restart, gateway.http = address, restart, http
        gateway.torch_engine, gateway.built_in = torch_engine, built_in
        yield gateway


@pytest.fixture
def per_request(shared):
    """The gateway before the built-in engine, with a tiny real model."""
    shared.restart(shared.built_in)
    shared.model = MODEL
    return shared


@pytest.fixture
def plain(shared, tmp_path):
    """The gateway before a scripted server that only generates, which is its `engine`."""
    shared.engine, shared.model = Hosted(tmp_path / "unused"), "m"
    shared.restart(shared.engine)
    yield shared
    shared.engine.release.set()
