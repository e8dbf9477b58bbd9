"""The engine server's FastAPI app, with its health, model and `/signals/*` routes."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, FastAPI, Response

import manifold
from manifold.api import swagger
from manifold.api.engine_server import completions, per_request
from manifold.api.engine_server.deposit_writer import CaptureStatus, ControlRequest, DepositWriter
from manifold.api.engine_server.injector import (
    ActiveInjectionStatus,
    InjectionStatus,
    Injector,
    InjectRequest,
    SourceFolders,
)
from manifold.api.engine_server.protocol import VllmErrorResponse, add_vllm_error_handlers
from manifold.api.engine_server.worker import ModelWorker, Signals
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import json_response
from manifold.engines.handoff import SharedEngine
from manifold.errors import InvalidInput

if TYPE_CHECKING:
    from manifold.engines.torch import TorchEngine


def create_engine_app(
    engine: "TorchEngine",
    captures: Path | None,
    keys: ApiKeys,
    *,
    served_name: str | None = None,
    layers: str = "last",
    tokens: str = "last",
    sources: Sequence[Path] = (),
    shared: SharedEngine | None = None,
) -> FastAPI:
    """Create the app that serves an engine.

    Args:
        engine: The loaded model.
        captures: The folder that deposits are written to. It is made if it is missing. Without
            one the server has no `/signals` routes, and ignores `layers`, `tokens` and `sources`.
        keys: The keys that callers need, if any.
        served_name: What requests call the model. By default, the engine's name for it.
        layers: The layers to capture at first: `last`, `all`, or a list such as `0,15,29`.
        tokens: The positions to keep at first: `last`, `first`, `mean` or `all`.
        sources: Folders that a mount may read, besides `captures`.
        shared: Where a gateway in this process leaves its requests' checkpoints.
    """
    card = engine.describe_for_clients()
    name = served_name or card.model
    started = int(time.time())
    signals = None
    if captures is not None:
        signals = Signals(
            DepositWriter(captures, card.blocks, layers=layers, tokens=tokens),
            Injector(SourceFolders([captures, *sources]), card.blocks, card.width),
        )

    app = FastAPI(
        title="Manifold engine",
        summary="A Hugging Face model that captures and mounts, behind OpenAI's API.",
        version=manifold.__version__,
        docs_url=None,
        redoc_url=None,
        responses={
            "4XX": {
                "model": VllmErrorResponse,
                "description": "A refusal, with its cause and cure.",
            }
        },
    )

    @app.get("/health", tags=["server"])
    @app.get("/healthz", tags=["server"])
    async def health() -> dict[str, str]:
        """Report that the server is up, even while the model is busy."""
        return {"status": "ok", "version": manifold.__version__}

    @app.get("/v1/models", tags=["openai"])
    async def list_models() -> dict[str, Any]:
        """List the one model. `id` is what requests call it, and `root` what deposits call it."""
        model = {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "manifold",
            "root": card.model,
            "parent": None,
            "permission": [],
        }
        return {"object": "list", "data": [model]}

    @app.post("/reset_prefix_cache", tags=["server"], response_class=Response)
    async def reset_prefix_cache() -> Response:
        """Do nothing, since requests share no cache here."""
        return Response()

    if signals:
        app.include_router(_signals_router(signals.deposits, signals.injector), prefix="/signals")
    results = per_request.HeldResults()
    app.include_router(per_request.router(card, results))
    worker = ModelWorker(engine, signals, shared.handoffs if shared else {})
    app.include_router(completions.router(worker, results, name, card.model), prefix="/v1")
    swagger.add_docs(app, keys)
    add_vllm_error_handlers(app)
    app.add_middleware(
        GuardMiddleware, keys, reading_posts=(), uploads=(), static=swagger.PAGE.paths()
    )
    add_monitoring(
        app,
        None,
        sends_id=False,
        fault=lambda message: json_response(VllmErrorResponse.with_status(message, 500), 500),
    )
    return app


def _signals_router(deposits: DepositWriter, injector: Injector) -> APIRouter:
    routes = APIRouter(tags=["signals"])

    @routes.get("/status")
    async def capture_status() -> CaptureStatus:
        """Show what is being captured, and where it goes."""
        return deposits.status()

    @routes.post("/control")
    async def control(body: ControlRequest) -> CaptureStatus:
        """Change what is captured, from the next request on."""
        if not body.model_dump(exclude_none=True):
            raise InvalidInput("There is nothing to change. Send tier, tokens or layers.")
        deposits.configure(body)
        return deposits.status()

    @routes.get("/injection")
    async def injection_status() -> ActiveInjectionStatus | InjectionStatus:
        """Show the server's one mount, and how many writes it has made."""
        return injector.status()

    @routes.post("/inject")
    def inject(body: InjectRequest | None = None) -> ActiveInjectionStatus | InjectionStatus:
        """Mount a row of a file, for every client's requests. Without `source`, unmount."""
        if body is None or body.source is None:
            injector.unmount()
        else:
            injector.mount(body.source, body)
        return injector.status()

    return routes
