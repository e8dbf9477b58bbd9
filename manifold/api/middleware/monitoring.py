"""Request ids, the request log, Prometheus metrics, and the 500 for an unexpected exception."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from fastapi import FastAPI, Response
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manifold.api.middleware import logs, responses
from manifold.store import Store

ROUTE_SCOPE_KEY = "manifold.route"
"""The ASGI scope key under which code that answers ahead of the router names its route."""

_VALID_REQUEST_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_CLIENT_CLOSED_REQUEST = 499  # As nginx has it. It is logged and counted, and never sent.
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


def add_monitoring(
    app: FastAPI,
    store: Store | None,
    *,
    sends_id: bool,
    fault: Callable[[str], Response] = responses.internal_error_response,
) -> None:
    """Log and count every request, and add the route `/metrics`.

    Call this after the guards are added, so that their refusals are seen too.

    Args:
        app: The application to monitor.
        store: The store whose States are counted, if the server has one.
        sends_id: Return the request id in X-Request-Id. False where that header belongs to the
            engine's protocol.
        fault: Makes the 500 response from its message.
    """
    metrics = _PrometheusMetrics(store)

    @app.get("/metrics", tags=["server"], response_class=Response)
    def prometheus_metrics() -> Response:
        """Requests, latency, memory and States, in Prometheus's text format.

        The metrics are `manifold_http_requests_total` by method, route and status, the histogram
        `manifold_http_request_duration_seconds` by method and route, `manifold_states` by model,
        and on Linux the usual `process_*`. A route is a template such as
        `/v1/states/{ref}/neighbors`, or `unrouted` for a request that fits none or that the
        server's guard refused. Status 499 means that the caller left before the reply began. The
        read key is enough.
        """
        return Response(metrics.render(), media_type=prometheus.CONTENT_TYPE_LATEST)

    app.add_middleware(_MonitoringMiddleware, metrics, sends_id, fault)


class _MonitoringMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        metrics: "_PrometheusMetrics",
        sends_id: bool,
        fault: Callable[[str], Response],
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._sends_id = sends_id
        self._fault = fault

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, request_id = time.perf_counter(), _request_id(scope)
        status: int | None = None
        failure: Exception | None = None

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._sends_id:
                    header = (b"x-request-id", request_id.encode())
                    message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error
            if status is None:  # Otherwise the unfinished reply closes its connection.
                reason = f"The server failed. Its log has the cause, under the id {request_id}."
                await self._fault(reason)(scope, receive, send_and_note_status)
        finally:
            seconds = time.perf_counter() - start
            self._record(scope, request_id, status or _CLIENT_CLOSED_REQUEST, seconds, failure)
        return None

    def _record(
        self, scope: Scope, request_id: str, status: int, seconds: float, failure: Exception | None
    ) -> None:
        self._metrics.observe(scope["method"], _route_template(scope), status, seconds)
        level = logging.ERROR if failure or status >= 500 else logging.INFO
        if logs.request_log.isEnabledFor(level):
            # Not the query or the headers, where callers put text and keys.
            fields = {
                "request_id": request_id,
                "client": (scope.get("client") or [None])[0],
                "method": scope["method"],
                "path": scope["path"],
                "status": status,
                "ms": round(seconds * 1000, 2),
            }
            logs.request_log.log(level, "%s", fields, exc_info=failure, extra={"fields": fields})


def _request_id(scope: Scope) -> str:
    """Return the caller's X-Request-Id if it is safe to log, or else a new id."""
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _VALID_REQUEST_ID.fullmatch(value):
            return str(value.decode())
    return os.urandom(8).hex()


def _route_template(scope: Scope) -> str:
    """Return the matched route with its placeholders, such as `/v1/states/{ref}`."""
    if (route := scope.get("route")) is None:
        return str(scope.get(ROUTE_SCOPE_KEY, "unrouted"))
    if isinstance(route, Mount):
        return route.path_format
    # A route of an included router may not know the prefix that it was included under.
    own_part = route.path_format.format_map(scope["path_params"])
    return str(scope["path"].rpartition(own_part)[0] + route.path_format)


class _PrometheusMetrics:
    """One server's metrics. No label holds a ref, a path or any other text from a request."""

    def __init__(self, store: Store | None) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "manifold_http_requests",
            "Requests answered.",
            ["method", "route", "status"],
            registry=self._registry,
        )
        self._latency = prometheus.Histogram(
            "manifold_http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            ["method", "route"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        prometheus.ProcessCollector(registry=self._registry)
        if store is not None:
            self._registry.register(_StatesByModel(store))

    def observe(self, method: str, route: str, status: int, seconds: float) -> None:
        method = method if method in _METHODS else "other"
        self._requests.labels(method, route, status).inc()
        self._latency.labels(method, route).observe(seconds)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class _StatesByModel(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauge = GaugeMetricFamily("manifold_states", "States in the store.", labels=["model"])
        for model in self._store.models():
            gauge.add_metric([model.name], model.states)
        yield gauge
