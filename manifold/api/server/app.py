"""The store's HTTP service."""

from fastapi import Depends, FastAPI, Request
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

import manifold
from manifold import validation
from manifold.api import explorer
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import add_error_handlers, error_response
from manifold.api.server.fast_path import NeighborsFastPath
from manifold.api.server.routes import (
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
from manifold.errors import Forbidden, InvalidInput
from manifold.schemas.responses import ErrorResponse
from manifold.store import Store

READING_POSTS = search.READING_POSTS | recall.READING_POSTS | derive.READING_POSTS
"""They change nothing, so a read key and a replica allow them."""


def create_app(store: Store, keys: ApiKeys) -> FastAPI:
    app = FastAPI(
        title="Manifold",
        summary="A store and retrieval service for residual-stream activations.",
        version=manifold.__version__,
        redoc_url=None,
        dependencies=[Depends(refuse_unknown_parameters)],
        responses={
            "4XX": {"model": ErrorResponse, "description": "A refusal, with its cause and cure."}
        },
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
    explorer.add_routes(app)
    add_error_handlers(app)
    app.add_middleware(NeighborsFastPath, store)
    # What is added last runs first.
    app.add_middleware(
        GuardMiddleware,
        keys,
        READING_POSTS,
        uploads.PATHS | recall.UPLOADS,
        explorer.static_paths(),
    )
    add_monitoring(app, store, sends_id=True)
    return app


# MERGED: Unknown query parameters are refused: `DELETE ...?layer=9` must not remove another layer.


async def refuse_unknown_parameters(request: Request) -> None:
    if not request.query_params:
        return
    known: list[str] = []
    for parameter in request.scope["route"].dependant.query_params:
        grouped = getattr(parameter.field_info.annotation, "model_fields", None)
        known += grouped or [parameter.alias]
    for name in request.query_params:
        if name not in known:
            raise InvalidInput(
                f"This route has no parameter {validation.quoted(name)}. "
                f"It takes {', '.join(known) or 'none'}."
            )


# MERGED: A replica's server: the store's own, with every write refused.


def refuse_writes(app: FastAPI) -> None:
    """Behind the guards, so that a caller without a key learns nothing from it."""
    app.user_middleware.append(Middleware(_ReadOnly))


class _ReadOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") in ("GET", "HEAD") or scope["path"] in READING_POSTS:
            return await self._app(scope, receive, send)
        error = Forbidden(
            "This server is a read-only replica of a backup. Write to the store that pushes to "
            "that backup, and the change will arrive here."
        )
        return await error_response(error)(scope, receive, send)
