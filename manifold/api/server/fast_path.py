"""Neighbours by name, answered ahead of FastAPI's router, and in batches when the server is busy.

This call is on an engine's request path, and routing and parsing it would cost a third as much as
the search. The ordinary route still documents it, and explains any malformed request.
"""

import asyncio
import functools
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl

from fastapi import Response
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from manifold import operations
from manifold.api.middleware.monitoring import ROUTE_SCOPE_KEY
from manifold.api.middleware.responses import error_response, json_response
from manifold.api.server.batcher import Batcher
from manifold.errors import ManifoldError
from manifold.schemas.responses import Neighbors
from manifold.schemas.search import SearchQuery
from manifold.store import Store

_PATH = re.compile(r"/v1/states/(.+)/neighbors")
_THREADS = 16


class NeighborsFastPath:
    """ASGI middleware that answers well-formed requests for neighbours, and passes on the rest.

    Only requests with the same options share a batch. One that fails there is asked again alone,
    so that each error reaches only its own caller.
    """

    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app = app
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="manifold-neighbors")
        self._batcher = Batcher(self._answer_together, self._threads)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("method") == "GET" and _PATH.fullmatch(scope["path"])
        if not (path and (options := _parse_query(scope["query_string"]))):
            return await self._app(scope, receive, send)
        scope[ROUTE_SCOPE_KEY] = operations.neighbors.path
        response = None
        if not (options["conversation"] or options["approximate"]):
            response = await self._batcher.submit(scope["query_string"], path[1])
        if response is None:
            loop = asyncio.get_running_loop()
            response = await loop.run_in_executor(self._threads, self._answer, path[1], options)
        return await response(scope, receive, send)

    def _answer(self, ref: str, options: Mapping[str, Any]) -> Response:
        try:
            return json_response(self._store.backend.call(operations.neighbors, ref, **options))
        except ManifoldError as error:
            return error_response(error)

    def _answer_together(self, query_string: bytes, refs: list[str]) -> list[Response | None]:
        options = _parse_query(query_string)
        assert options is not None
        if len(refs) == 1:
            return [self._answer(refs[0], options)]
        try:
            query = SearchQuery.of(options["k"], options["metric"], options["named_only"], options)
            found = self._store.backend.searcher.neighbors_together(refs, query)
        except Exception:  # Whichever request caused it meets it again, alone.
            return [None] * len(refs)
        return [None if hits is None else json_response(Neighbors.of(hits)) for hits in found]


@functools.lru_cache(maxsize=64)
def _parse_query(query: bytes) -> Mapping[str, Any] | None:
    try:
        pairs = parse_qsl(query.decode(), True)
        where = [value for name, value in pairs if name == "where"]
        fields = dict(pairs) | {"where": where or None}
        return vars(operations.neighbors.request.model_validate(fields))
    except (ValidationError, UnicodeDecodeError, ManifoldError):
        return None
