"""The store's HTTP service."""

from fastapi import Depends, FastAPI

import manifold
from manifold.api import explorer
from manifold.api.serving.guards import Guards, Keys
from manifold.api.serving.observer import observe
from manifold.api.serving.replies import shape_errors
from manifold.api.store.fast_lane import FastLane
from manifold.api.store.routes import (
    derive,
    geometry,
    integrity,
    lab,
    lineage,
    models,
    recall,
    receipts,
    search,
    states,
    status,
    uploads,
    views,
)
from manifold.api.store.strict_query import refuse_unknown_parameters
from manifold.schemas.documents import Failure
from manifold.store import Store

READING_POSTS = search.READING_POSTS | recall.READING_POSTS | derive.READING_POSTS
"""They change nothing, so a read key and a replica allow them."""


def create_app(store: Store, keys: Keys) -> FastAPI:
    app = FastAPI(
        title="Manifold",
        summary="A store and retrieval service for residual-stream activations.",
        version=manifold.__version__,
        redoc_url=None,
        dependencies=[Depends(refuse_unknown_parameters)],
        responses={"4XX": {"model": Failure, "description": "A refusal, with its cause and cure."}},
    )

    @app.get("/healthz", tags=["server"])
    def health() -> dict[str, str | int]:
        """Whether the catalog answers."""
        len(store)
        return {"status": "ok", "version": manifold.__version__}

    # `states` goes last, since its `{ref}` would take the others' suffixes for part of a ref.
    for part in (
        search,
        recall,
        derive,
        geometry,
        integrity,
        receipts,
        lineage,
        uploads,
        models,
        status,
        views,
        lab,
        states,
    ):
        app.include_router(part.router(store), prefix="/v1")
    explorer.serve(app)
    shape_errors(app)
    app.add_middleware(FastLane, store)
    # What is added last runs first.
    app.add_middleware(
        Guards, keys, READING_POSTS, uploads.PATHS | recall.UPLOADS, explorer.paths()
    )
    observe(app, store, sends_id=True)
    return app
