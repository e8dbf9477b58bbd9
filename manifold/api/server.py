"""The store's HTTP service."""

import socket

import uvicorn
from fastapi import Depends, FastAPI
from starlette.types import ASGIApp

import manifold
from manifold.api import explorer
from manifold.api.fast_lane import FastLane
from manifold.api.guards import Guards, Keys, is_loopback
from manifold.api.heads import BoundedHeads
from manifold.api.observer import observe
from manifold.api.replies import shape_errors
from manifold.api.routes import (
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
from manifold.api.strict_query import refuse_unknown_parameters
from manifold.schemas.documents import Failure
from manifold.schemas.errors import Forbidden, Unavailable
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


def listen(host: str, port: int, keys: Keys) -> socket.socket:
    """Bind now, so that a port in use is a clear error and port 0 has a known number."""
    if not keys and not is_loopback(host):
        raise Forbidden(
            f"Serving on {host} would open the store to the network. Set MANIFOLD_API_KEY (and, "
            "for readers, MANIFOLD_READ_KEY), or leave --host out."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {host} port {port} ({error.strerror}). Choose another with --port."
        ) from None
    # Without this a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=BoundedHeads,
            ws="none",  # The guards know only HTTP.
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=30,
        )
    )
