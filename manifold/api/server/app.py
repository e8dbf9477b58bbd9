"""Put the store's HTTP service together: its routes, the explorer and the middleware."""

import warnings

from fastapi import Depends, FastAPI, Request
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

import manifold
from manifold import validation
from manifold.api import explorer, swagger
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import add_error_handlers, error_response
from manifold.api.server import lab_routes, store_routes
from manifold.api.server.fast_path import NeighborsFastPath
from manifold.errors import Forbidden, InvalidInput
from manifold.operations import OPERATIONS
from manifold.schemas.responses import ErrorResponse
from manifold.store import Store

_READ_ONLY_POSTS = {each.path for each in OPERATIONS if each.read_only and each.method == "POST"}
_UPLOAD_PATHS = {each.path for each in OPERATIONS if each.upload}


def create_app(store: Store, keys: ApiKeys) -> FastAPI:
    """Build the application that `manifold serve` runs."""
    # FastAPI silences this for the aliases that it adds, but a `Record` is built only on first use.
    warnings.filterwarnings("ignore", "The 'alias' attribute", UnsupportedFieldAttributeWarning)
    refusal = {"model": ErrorResponse, "description": "A refusal, with its cause and cure."}
    app = FastAPI(
        title="Manifold",
        summary="A store and retrieval service for residual-stream activations.",
        version=manifold.__version__,
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(_refuse_unknown_parameters)],
        responses={"4XX": refusal},
    )

    @app.get("/healthz", tags=["server"])
    def health() -> dict[str, str | int]:
        """Check that the catalog answers."""
        len(store)
        return {"status": "ok", "version": manifold.__version__}

    queues = store_routes.Queues()
    app.include_router(lab_routes.router(store, queues))  # First, or a ref would take in `/page`.
    app.include_router(store_routes.router(store, queues))
    explorer.PAGE.add_routes(app)
    swagger.add_docs(app, keys)
    add_error_handlers(app)
    # The middleware that is added last runs first.
    app.add_middleware(NeighborsFastPath, store)
    pages = explorer.PAGE.paths() | swagger.PAGE.paths()
    app.add_middleware(GuardMiddleware, keys, _READ_ONLY_POSTS, _UPLOAD_PATHS, pages)
    add_monitoring(app, store, sends_id=True)
    return app


def refuse_writes(app: FastAPI) -> None:
    """Make the application read-only, for a replica."""
    # It goes behind the guards, so that a caller without a key learns nothing from it.
    app.user_middleware.append(Middleware(_ReadOnlyMiddleware))


class _ReadOnlyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") in ("GET", "HEAD") or scope["path"] in _READ_ONLY_POSTS:
            return await self._app(scope, receive, send)
        error = Forbidden(
            "This server is a read-only replica of a backup. Write to the store that pushes to "
            "that backup, and the change will arrive here."
        )
        return await error_response(error)(scope, receive, send)


async def _refuse_unknown_parameters(request: Request) -> None:
    """Refuse what FastAPI would ignore: `DELETE ...?layer=9` must not remove another layer."""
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
