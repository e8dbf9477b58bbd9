"""What a server tells Prometheus. No label holds a ref, a path or anything else of a request's."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from manifold.store import Store

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


class Metrics:
    def __init__(self, store: Store | None) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "manifold_http_requests",
            "Requests answered.",
            ["method", "route", "status"],
            registry=self._registry,
        )
        self._seconds = prometheus.Histogram(
            "manifold_http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            ["method", "route"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        prometheus.ProcessCollector(registry=self._registry)
        if store is not None:
            self._registry.register(_StatesByModel(store))

    def count(self, method: str, route: str, status: int, seconds: float) -> None:
        method = method if method in _METHODS else "other"
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class _StatesByModel(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauge = GaugeMetricFamily("manifold_states", "States in the store.", labels=["model"])
        for model in self._store.models():
            gauge.add_metric([model.name], model.states)
        yield gauge
