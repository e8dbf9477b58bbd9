"""The lab's routes: geometry analyses, and the stored experiments, studies, maps and adapters."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field, field_validator

import manifold
from manifold import limits
from manifold.api.middleware.responses import json_response
from manifold.backend import Request
from manifold.lab.adapters.records import AdapterList
from manifold.lab.experiments.records import ExperimentList, ExperimentReport
from manifold.lab.geometry import records
from manifold.lab.maps.records import MapList
from manifold.schemas.literals import Policy, Site
from manifold.store import Store

_HTML = "text/html"
_SVG = "image/svg+xml"
_SANDBOX_HEADERS = {
    "Content-Security-Policy": (
        "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    ),
    "X-Content-Type-Options": "nosniff",
}


class DivergenceQuery(Request):
    model: str | None = None
    against: str | None = None
    stem: list[str] = Field(default=[], description="A selection. Repeat it to pool stems.")
    layers: list[int] = Field(default=[], description="Such as 1,3. Default: all.")
    site: Site | None = None
    policy: Policy | None = None
    seed: int = 0

    @field_validator("layers", mode="before")
    @classmethod
    def _split_at_commas(cls, given: list[object]) -> list[str]:
        return [part for each in given for part in str(each).split(",")]


class SpaceQuery(Request):
    selection: list[str] = Field(default=[], max_length=limits.CURVES)
    model: str | None = None
    layer: int | None = None
    site: Site | None = None


class TrajectoriesQuery(SpaceQuery):
    group: list[str] = Field(default=[], max_length=limits.CURVES, description="NAME=SELECTION")
    method: records.ProjectionMethod = "pca"
    seed: int = 0


class HealthQuery(SpaceQuery):
    policy: Policy | None = None


class DimensionQuery(HealthQuery):
    k: int = 20
    seed: int = 0


def router(store: Store) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    routes.include_router(_geometry_router(store), prefix="/geometry", tags=["geometry"])
    routes.include_router(_results_router(store), tags=["lab"])
    return routes


def _geometry_router(store: Store) -> APIRouter:
    routes = APIRouter()

    def divergence(query: DivergenceQuery) -> records.Divergence:
        """Measure the mean pairwise cosine distance by layer, and its ratio between two models."""
        options = _options(query, but="stem")
        return manifold.geometry.divergence(store, stems=query.stem or None, **options)

    def trajectories(query: TrajectoriesQuery) -> records.Trajectories:
        """Project a space's traces as curves, and test for basins."""
        groups = records.parse_groups(query.group)
        return manifold.geometry.trajectories(store, groups=groups, **_options(query, but="group"))

    def dimension(query: DimensionQuery) -> records.Dimension:
        """Estimate each point's local intrinsic dimension."""
        return manifold.geometry.dimension(store, **_options(query))

    def health(query: HealthQuery) -> records.SpaceHealth:
        """Report a space's norms, outlier dimensions, background cosine, duplicates and flags."""
        return manifold.geometry.health(store, **_options(query))

    queue = _one_at_a_time()  # Each analysis may hold a gigabyte.
    for analysis in (divergence, trajectories, dimension, health):
        _add_analysis(routes, analysis, queue)

    @routes.get(
        "/projection", response_model=records.SpaceProjection, dependencies=[_one_at_a_time()]
    )
    def projection(
        model: str | None = None,
        layer: int | None = None,
        site: Site | None = None,
        include: str | None = None,
    ) -> Response:
        """Project a space on its first two principal components. A sample always has `include`."""
        found = manifold.geometry.projection(store, model, layer, site=site, include=include)
        return json_response(found)

    return routes


def _options(query: Request, but: str | None = None) -> dict[str, Any]:
    """Return the query as keyword arguments. An empty list means that none was given."""
    return {name: value for name, value in query if name != but and value != []}


def _add_analysis(
    routes: APIRouter, analyse: Callable[[Any], records.AnalysisResult], queue: Any
) -> None:
    """Add two routes for an analysis: its data as JSON, and its figure as SVG."""
    name, (query_model, result_model) = analyse.__name__, analyse.__annotations__.values()

    def data(query: Request) -> Response:
        return json_response(analyse(query))

    def figure(query: Request) -> Response:
        """Draw the same analysis."""
        from manifold.lab import figures

        return _sandboxed(figures.to_svg(manifold.geometry.figure(analyse(query))), _SVG)

    data.__doc__ = analyse.__doc__
    for endpoint in (data, figure):
        endpoint.__annotations__["query"] = Annotated[query_model, Query()]
    routes.get(f"/{name}", name=name, dependencies=[queue], response_model=result_model)(data)
    routes.get(f"/{name}.svg", name=f"{name}_figure", dependencies=[queue], **_answers(_SVG))(
        figure
    )


def _results_router(store: Store) -> APIRouter:
    routes = APIRouter()
    queue = [_one_at_a_time()]

    @routes.get("/experiments", response_model=ExperimentList)
    def list_experiments() -> Response:
        """List the experiments, finished or not, oldest first."""
        return json_response(ExperimentList(experiments=manifold.experiments.ls(store)))

    @routes.get("/experiments/{ref:path}/page", dependencies=queue, **_answers(_HTML))
    def experiment_page(ref: str) -> Response:
        """Get an experiment's report as a page. It needs the `plot` extra."""
        report = manifold.experiments.report(store, ref)
        return _sandboxed(manifold.experiments.html(report), _HTML)

    @routes.get("/experiments/{ref:path}", dependencies=queue, response_model=ExperimentReport)
    def experiment_report(ref: str) -> Response:
        """Get an experiment's report. `ref` is a title, or the start of a hash."""
        return json_response(manifold.experiments.report(store, ref))

    @routes.get("/studies", response_model=records.StudyList)
    def list_studies() -> Response:
        """List the geometry studies, oldest first."""
        return json_response(records.StudyList(studies=manifold.geometry.ls(store)))

    @routes.get("/studies/{ref}/page", dependencies=queue, **_answers(_HTML))
    def study_page(ref: str) -> Response:
        """Get a study as a page. It needs the `plot` extra."""
        return _sandboxed(manifold.geometry.html(manifold.geometry.get(store, ref)), _HTML)

    @routes.get("/studies/{ref}", response_model=records.Study)
    def get_study(ref: str) -> Response:
        """Get a study. `ref` is a name, or the start of an id."""
        return json_response(manifold.geometry.get(store, ref))

    @routes.get("/maps", response_model=MapList)
    def list_maps() -> Response:
        """List the maps, accepted or not, oldest first."""
        return json_response(MapList(maps=manifold.maps.ls(store)))

    @routes.get("/adapters", response_model=AdapterList)
    def list_adapters() -> Response:
        """List the adapters, oldest first."""
        return json_response(AdapterList(adapters=manifold.adapters.ls(store)))

    return routes


def _one_at_a_time() -> Any:
    """Return a dependency that queues its routes. Waiting in it takes no thread from search."""
    lock = asyncio.Lock()

    async def hold_lock() -> AsyncIterator[None]:
        async with lock:
            yield

    return Depends(hold_lock)


def _sandboxed(markup: str, media_type: str) -> Response:
    """Serve a page or a figure, which holds users' text, so that a browser runs nothing in it."""
    return Response(markup, headers=_SANDBOX_HEADERS, media_type=media_type)


def _answers(media_type: str) -> dict[str, Any]:
    """Return the route arguments that tell OpenAPI of a reply that is not JSON."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}
