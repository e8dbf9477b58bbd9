"""Neighbours by name, answered ahead of FastAPI's router.

This call is on an engine's request path, and routing and parsing it would cost a third as much as
the search. The route in `routes.search` still documents it, and explains any malformed request.
"""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

from fastapi import Response
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from manifold.api.bodies import NeighborsQuestion
from manifold.api.middleware.monitoring import ROUTE_SCOPE_KEY
from manifold.api.middleware.responses import error_response
from manifold.api.server.routes.search import answer_neighbors
from manifold.errors import ManifoldError
from manifold.store import Store

_PATH = re.compile(r"/v1/states/(.+)/neighbors")
_THREADS = 16


class NeighborsFastPath:
    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app = app
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="manifold-neighbors")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("method") == "GET" and _PATH.fullmatch(scope["path"])
        if path and (question := _question(scope["query_string"])):
            scope[ROUTE_SCOPE_KEY] = "/v1/states/{ref}/neighbors"
            loop = asyncio.get_running_loop()
            response = await loop.run_in_executor(self._threads, self._answer, path[1], question)
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _answer(self, ref: str, question: NeighborsQuestion) -> Response:
        try:
            return answer_neighbors(self._store, ref, question)
        except ManifoldError as error:
            return error_response(error)


def _question(query: bytes) -> NeighborsQuestion | None:
    try:
        return NeighborsQuestion.model_validate(dict(parse_qsl(query.decode(), True)))
    except (ValidationError, UnicodeDecodeError):
        return None
