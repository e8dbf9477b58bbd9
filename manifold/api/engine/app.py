"""The engine's HTTP service: wires the parts together."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Response

import manifold
from manifold.api.engine import completions, signals
from manifold.api.engine.errors import Failure, shape_errors
from manifold.api.engine.injector import Injector
from manifold.api.engine.recorder import Recorder
from manifold.api.engine.sources import Sources
from manifold.api.engine.worker import Worker
from manifold.api.serving.guards import Guards, Keys
from manifold.api.serving.observer import observe
from manifold.api.serving.replies import reply

if TYPE_CHECKING:
    from manifold.engines.local import TorchEngine


def create_engine_app(
    engine: "TorchEngine",
    captures: Path,
    keys: Keys,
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
    recorder = Recorder(captures, card.blocks, layers=layers, tokens=tokens)
    injector = Injector(Sources([captures, *sources]), card.blocks, card.width)

    app = FastAPI(
        title="Manifold engine",
        summary="A Hugging Face model behind the patched vLLM's protocol.",
        version=manifold.__version__,
        redoc_url=None,
        responses={"4XX": {"model": Failure, "description": "A refusal, with its cause and cure."}},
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
    worker = Worker(engine, recorder, injector)
    app.include_router(completions.router(worker, name, card.model), prefix="/v1")
    shape_errors(app)
    app.add_middleware(Guards, keys, reading_posts=(), uploads=())
    observe(app, None, sends_id=False, fault=lambda why: reply(Failure.saying(why, 500), 500))
    return app
