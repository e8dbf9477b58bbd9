"""The gateway's app, which relays everything under /v1/ to the engine, and nothing else."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI, Request
from starlette.types import Receive, Scope, Send

from manifold.api.gateway.engine_calls import EngineCall, PerRequestCall
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.patched_call import PatchedCall
from manifold.api.gateway.relay import Relay
from manifold.api.gateway.request_context import RequestContext
from manifold.api.gateway.request_ids import RequestIds
from manifold.api.gateway.upstream import EngineStatus, Upstream
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import add_error_handlers
from manifold.engines.handoff import SharedEngine
from manifold.engines.protocol import CaptureParams
from manifold.engines.vllm.engine import VllmEngine
from manifold.engines.vllm.patched import PatchedServer
from manifold.engines.vllm.per_request import PerRequestServer
from manifold.store import Store


def create_gateway(
    store: Store,
    engine: VllmEngine,
    keys: ApiKeys,
    capture: CaptureParams | None = None,
    shared: SharedEngine | None = None,
) -> FastAPI:
    """Make the app that proxies `engine`, records into `store`, and is guarded by `keys`.

    `capture` is what each request asks an engine of the per-request protocol to keep. Checkpoints
    need `shared`, which an engine's server in this process was given too. Once the app has stopped,
    `app.state.outbox` knows whether any exchange was lost.
    """
    upstream = Upstream(engine, has_own_keys=bool(keys))
    outbox = Outbox(store.path, upstream.captures)
    ids = RequestIds(store.storage, outbox, engine)

    def call_for(status: EngineStatus, context: RequestContext, request: Request) -> EngineCall:
        match status.server:
            case PerRequestServer(description=description):
                wanted = capture or CaptureParams()
                return PerRequestCall(upstream, context, request, description, wanted, shared)
            case PatchedServer():
                return PatchedCall(upstream, context, request, status, ids)
            case _:
                return EngineCall(upstream, context, request)

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        await Relay(store, upstream, outbox, call_for, shared, Request(scope, receive), send).run()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(upstream.watch)
            tasks.start_soon(outbox.watch)
            yield
            tasks.cancel_scope.cancel()
        await upstream.close()
        await outbox.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.outbox = outbox

    @app.get("/healthz")
    def health() -> dict[str, str | int]:
        # Always 200, since a supervisor that restarted the gateway would lose what it holds.
        return {"status": "holding", "held": held} if (held := outbox.held) else {"status": "ok"}

    app.mount("/v1", relay)
    add_error_handlers(app)
    app.add_middleware(GuardMiddleware, keys, (), ())
    add_monitoring(app, store, sends_id=False)
    return app
