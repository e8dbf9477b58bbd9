"""The geometry analyses, each as JSON and as a figure."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field, field_validator

import manifold
from manifold import limits
from manifold.api.bodies import Body
from manifold.api.middleware.responses import json_response
from manifold.api.server import inert
from manifold.api.server.routes.queues import one_at_a_time
from manifold.lab.geometry import records
from manifold.schemas.literals import Policy, Site
from manifold.store import Store


class DivergenceQuestion(Body):
    model: str | None = None
    against: str | None = None
    stem: list[str] = Field(default=[], description="A selection. Repeat it to pool stems.")
    layers: list[int] = Field(default=[], description="Such as 1,3. Default: all.")
    site: Site | None = None
    policy: Policy | None = None
    seed: int = 0

    @field_validator("layers", mode="before")
    @classmethod
    def _as_in_the_shell(cls, given: list[object]) -> list[str]:
        return [part for each in given for part in str(each).split(",")]


class OneSpace(Body):
    selection: list[str] = Field(default=[], max_length=limits.CURVES)
    model: str | None = None
    layer: int | None = None
    site: Site | None = None


class TrajectoriesQuestion(OneSpace):
    group: list[str] = Field(default=[], max_length=limits.CURVES, description="NAME=SELECTION")
    method: records.ProjectionMethod = "pca"
    seed: int = 0


class HealthQuestion(OneSpace):
    policy: Policy | None = None


class DimensionQuestion(HealthQuestion):
    k: int = 20
    seed: int = 0


def router(store: Store) -> APIRouter:
    # Each may hold a gigabyte.
    routes = APIRouter(prefix="/geometry", tags=["geometry"], dependencies=[one_at_a_time()])

    def divergence(asked: DivergenceQuestion) -> records.Divergence:
        """The mean pairwise cosine distance at each layer, and its ratio between two models."""
        return manifold.geometry.divergence(store, stems=asked.stem or None, **_rest(asked, "stem"))

    def trajectories(asked: TrajectoriesQuestion) -> records.Trajectories:
        """A space's traces as curves, and their basins."""
        groups = records.parse_groups(asked.group)
        return manifold.geometry.trajectories(store, groups=groups, **_rest(asked, "group"))

    def dimension(asked: DimensionQuestion) -> records.Dimension:
        """Each point's local intrinsic dimension, and their distribution."""
        return manifold.geometry.dimension(store, **_rest(asked))

    def health(asked: HealthQuestion) -> records.SpaceHealth:
        """A space's norms, outlier dimensions, background cosine, duplicates and flagged States."""
        return manifold.geometry.health(store, **_rest(asked))

    for analysis in (divergence, trajectories, dimension, health):
        _add(routes, analysis)
    return routes


def _rest(asked: Body, *but: str) -> dict[str, Any]:
    """A query cannot tell an empty list from none."""
    return {name: value for name, value in asked if name not in but and value != []}


def _add(routes: APIRouter, analyse: Callable[[Any], records.AnalysisResult]) -> None:
    name, (question, finding) = analyse.__name__, analyse.__annotations__.values()

    def data(asked: Body) -> Response:
        return json_response(analyse(asked))

    def figure(asked: Body) -> Response:
        from manifold.lab import figures

        return inert.reply(figures.to_svg(manifold.geometry.figure(analyse(asked))), inert.SVG)

    data.__annotations__["asked"] = figure.__annotations__["asked"] = Annotated[question, Query()]
    routes.get(f"/{name}", name=name, description=analyse.__doc__, response_model=finding)(data)
    routes.get(
        f"/{name}.svg",
        name=f"{name}_figure",
        description="The same, drawn.",
        **inert.documented(inert.SVG),
    )(figure)
