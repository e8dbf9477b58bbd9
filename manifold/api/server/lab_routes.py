"""The lab's figures and pages. Its other routes are operations, which the lab itself declares."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from manifold.api.server.store_routes import Queues
from manifold.backend import Operation
from manifold.lab import adapters, experiments, figures, geometry, maps  # noqa: F401 - routes
from manifold.lab.geometry import operations as analyses
from manifold.store import Store

_HTML = "text/html"
_SVG = "image/svg+xml"
_SANDBOX_HEADERS = {
    "Content-Security-Policy": (
        "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    ),
    "X-Content-Type-Options": "nosniff",
}


def router(store: Store, queues: Queues) -> APIRouter:
    routes = APIRouter()
    page = {"tags": ["lab"], "dependencies": queues.of("reports"), **_answers(_HTML)}

    @routes.get("/v1/experiments/{ref:path}/page", **page)
    def experiment_page(ref: str) -> Response:
        """Get an experiment's report as a page. It needs the `plot` extra."""
        return _sandboxed(experiments.html(experiments.report(store, ref)), _HTML)

    @routes.get("/v1/studies/{ref}/page", **page)
    def study_page(ref: str) -> Response:
        """Get a study as a page. It needs the `plot` extra."""
        return _sandboxed(geometry.html(geometry.get(store, ref)), _HTML)

    def add_figure(analysis: Operation[..., Any]) -> None:
        def figure(query: Any) -> Response:
            """Draw the same analysis."""
            result = store.backend.call(analysis, **analysis.arguments(query))
            return _sandboxed(figures.to_svg(geometry.figure(result)), _SVG)

        figure.__annotations__["query"] = Annotated[analysis.request, Query()]
        routes.get(
            f"{analysis.path}.svg",
            name=f"{analysis.function.__name__}_figure",
            tags=[analysis.tag],
            dependencies=queues.of(analysis.queue),
            **_answers(_SVG),
        )(figure)

    for each in (analyses.divergence, analyses.trajectories, analyses.dimension, analyses.health):
        add_figure(each)
    return routes


def _sandboxed(markup: str, media_type: str) -> Response:
    """Serve a page or a figure, which holds users' text, so that a browser runs nothing in it."""
    return Response(markup, headers=_SANDBOX_HEADERS, media_type=media_type)


def _answers(media_type: str) -> dict[str, Any]:
    """Return the route arguments that tell OpenAPI of a reply that is not JSON."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}
