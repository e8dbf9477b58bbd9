"""A replica's server: the store's own, with every write refused."""

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from manifold.api.serving.replies import refusal
from manifold.api.store.app import READING_POSTS
from manifold.schemas.errors import Forbidden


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
        return await refusal(error)(scope, receive, send)
