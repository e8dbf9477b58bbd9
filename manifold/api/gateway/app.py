"""The gateway's routes: everything under /v1/ goes to the engine, and nothing else does."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI, Request
from starlette.types import Receive, Scope, Send

from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.relay import Relay
from manifold.api.gateway.request_ids import ClientRequestIds
from manifold.api.gateway.upstream import Upstream
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import add_error_handlers
from manifold.engines.vllm.engine import VllmEngine
from manifold.store import Store


def create_gateway(store: Store, engine: VllmEngine, keys: ApiKeys) -> FastAPI:
    upstream = Upstream(engine, keeps_clients_key=bool(keys))
    outbox = Outbox(store.path, engine.captures)
    ids = ClientRequestIds(store.storage, outbox, engine.captures)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        outbox.wake()  # An earlier gateway may have left exchanges in the spool.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(upstream.keep_watch)
            tasks.start_soon(outbox.keep_watch)
            yield
            tasks.cancel_scope.cancel()
        await upstream.close()
        outbox.close()

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        await Relay(store, upstream, outbox, ids, Request(scope, receive), send).run()

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/healthz")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    app.mount("/v1", relay)
    add_error_handlers(app)
    app.add_middleware(GuardMiddleware, keys, (), ())
    add_monitoring(app, store, sends_id=False)
    return app


# MERGED: An OpenAI-compatible proxy that mounts on request and records every exchange.


__all__ = ["create_gateway"]
