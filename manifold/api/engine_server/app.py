"""The engine's HTTP service: wires the parts together."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Response

import manifold
from manifold.api.engine_server import completions, signals
from manifold.api.engine_server.deposit_writer import DepositWriter
from manifold.api.engine_server.injector import Injector, SourceFolders
from manifold.api.engine_server.protocol import VllmErrorResponse, add_vllm_error_handlers
from manifold.api.engine_server.worker import ModelWorker
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import json_response

if TYPE_CHECKING:
    from manifold.engines.torch import TorchEngine


def create_engine_app(
    engine: "TorchEngine",
    captures: Path,
    keys: ApiKeys,
    *,
    served_name: str | None = None,
    layers: str = "last",
    tokens: str = "last",
    sources: Sequence[Path] = (),
) -> FastAPI:
    """Deposits go to `captures`. A mount may read files there, and under `sources`."""
    card = engine.describe()
    assert card.blocks and card.width, "An engine in this process knows its model's shape."
    name = served_name or card.model
    started = int(time.time())
    recorder = DepositWriter(captures, card.blocks, layers=layers, tokens=tokens)
    injector = Injector(SourceFolders([captures, *sources]), card.blocks, card.width)

    app = FastAPI(
        title="Manifold engine",
        summary="A Hugging Face model behind the patched vLLM's protocol.",
        version=manifold.__version__,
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
        """Answers even while the model is busy."""
        return {"status": "ok", "version": manifold.__version__}

    @app.get("/v1/models", tags=["openai"])
    async def list_models() -> dict[str, Any]:
        """`id` is what requests call the model, and `root` what deposits call it."""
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
        """Requests share no cache here, so there is nothing to reset."""
        return Response()

    app.include_router(signals.router(recorder, injector), prefix="/signals")
    worker = ModelWorker(engine, recorder, injector)
    app.include_router(completions.router(worker, name, card.model), prefix="/v1")
    add_vllm_error_handlers(app)
    app.add_middleware(GuardMiddleware, keys, reading_posts=(), uploads=())
    add_monitoring(
        app,
        None,
        sends_id=False,
        fault=lambda why: json_response(VllmErrorResponse.saying(why, 500), 500),
    )
    return app
