"""A tiny real model behind the patched vLLM's protocol."""

import json
from contextlib import contextmanager

import anyio
import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse

from manifold.api.engine_server import create_engine_app
from manifold.api.middleware.guards import ApiKeys
from tests.support import serving_app
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_engine, tiny_tokenizer

MODEL = "tiny/llama"


@contextmanager
def engine_server(captures, *, engine=None, keys=None, wrap=lambda app: app, **options):
    """Yields its URL. `wrap` puts ASGI middleware around it, to watch it or to break it."""
    engine = engine or tiny_engine(tokenizer=tiny_tokenizer(CHAT_TEMPLATE))
    with serving_app(
        wrap(create_engine_app(engine, captures, keys or ApiKeys(), **options))
    ) as url:
        yield url


class Tap:
    """Middleware that lists the calls to an engine, and lets a test answer in its place.

    `plays[path]` is a function of the request's body and `forward`. It returns a status and a
    document, as `forward(body)` does, or text in its place. None drops the connection.
    """

    def __init__(self):
        self.calls, self.plays = [], {}

    def posts(self, path=None):
        """The bodies that were posted to a path, or without one the paths that were posted to."""
        posted = [(to, body) for method, to, body in self.calls if method == "POST"]
        return [body for to, body in posted if to == path] if path else [to for to, _ in posted]

    def edit(self, path, change):
        """Have `change` rewrite the engine's own documents."""

        def play(body, forward):
            status, document = forward(body)
            return status, change(document)

        self.plays[path] = play

    def answer(self, status, document, *paths):
        self.plays |= dict.fromkeys(paths, lambda body, forward: (status, document))

    def around(self, app):
        inner = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

        async def tapped(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            request = Request(scope, receive)
            method, path = request.method, scope["path"]
            body = json.loads(await request.body() or "null")
            self.calls.append((method, path, body))

            def forward(body):
                sent = anyio.from_thread.run(lambda: inner.request(method, path, json=body))
                return sent.status_code, sent.json() if sent.content else None

            play = self.plays.get(path, lambda body, forward: forward(body))
            if answer := await anyio.to_thread.run_sync(play, body, forward):
                kind = PlainTextResponse if isinstance(answer[1], str) else JSONResponse
                return await kind(answer[1], answer[0])(scope, receive, send)
            return await send({"type": "http.response.start", "status": 200})

        return tapped
