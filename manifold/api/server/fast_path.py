"""Neighbours by name, answered ahead of FastAPI's router.

This call is on an engine's request path, and routing and parsing it would cost a third as much as
the search. The ordinary route still documents it, and explains any malformed request.
"""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

from fastapi import Response
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from manifold import operations
from manifold.api.middleware.monitoring import ROUTE_SCOPE_KEY
from manifold.api.middleware.responses import error_response, json_response
from manifold.errors import ManifoldError
from manifold.store import Store

_PATH = re.compile(r"/v1/states/(.+)/neighbors")
_THREADS = 16


class NeighborsFastPath:
    """ASGI middleware that answers well-formed requests for neighbours, and passes on the rest."""

    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app = app
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="manifold-neighbors")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("method") == "GET" and _PATH.fullmatch(scope["path"])
        if path and (request := _parse_query(scope["query_string"])):
            scope[ROUTE_SCOPE_KEY] = operations.neighbors.path
            loop = asyncio.get_running_loop()
            response = await loop.run_in_executor(self._threads, self._answer, path[1], request)
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _answer(self, ref: str, request: BaseModel) -> Response:
        try:
            return json_response(
                self._store.backend.call(operations.neighbors, ref, **vars(request))
            )
        except ManifoldError as error:
            return error_response(error)


def _parse_query(query: bytes) -> BaseModel | None:
    try:
        pairs = parse_qsl(query.decode(), True)
        where = [value for name, value in pairs if name == "where"]
        return operations.neighbors.request.model_validate(dict(pairs) | {"where": where or None})
    except (ValidationError, UnicodeDecodeError, ManifoldError):
        return None
