"""The analyses of stored States as operations, which the server offers and the commands call."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from manifold import limits
from manifold.backend import LocalBackend
from manifold.lab import geometry
from manifold.lab.geometry import records
from manifold.lab.geometry.selection import store_on
from manifold.operations import operation
from manifold.schemas.literals import Policy, Site
from manifold.schemas.where import Where, WithExperiments


def _split_at_commas(given: list[object] | None) -> list[str] | None:
    return [part for each in given for part in str(each).split(",")] if given else None


Selection = Annotated[list[str] | None, Field(max_length=limits.CURVES)]
Groups = Annotated[list[str] | None, Field(max_length=limits.CURVES, description="NAME=SELECTION")]
Stems = Annotated[list[str] | None, Field(description="A selection. Repeat it to pool stems.")]
Layers = Annotated[
    list[int] | None,
    BeforeValidator(_split_at_commas),
    Field(description="Such as 1,3. Default: all."),
]


@operation("GET", "/v1/geometry/divergence", "geometry", queue="analyses")
def divergence(
    local: LocalBackend,
    model: str | None = None,
    against: str | None = None,
    stem: Stems = None,
    layers: Layers = None,
    site: Site | None = None,
    policy: Policy | None = None,
    seed: int = 0,
    where: Where = None,
) -> records.Divergence:
    """Measure the mean pairwise cosine distance by layer, and its ratio between two models."""
    return geometry.divergence(
        store_on(local),
        model,
        against,
        stems=stem,
        layers=layers,
        site=site,
        policy=policy,
        where=where,
        seed=seed,
    )


@operation("GET", "/v1/geometry/trajectories", "geometry", queue="analyses")
def trajectories(
    local: LocalBackend,
    selection: Selection = None,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    group: Groups = None,
    method: records.ProjectionMethod = "pca",
    seed: int = 0,
    where: Where = None,
) -> records.Trajectories:
    """Project a space's traces as curves, and test for basins."""
    return geometry.trajectories(
        store_on(local),
        selection,
        model=model,
        layer=layer,
        site=site,
        where=where,
        groups=records.parse_groups(group or []),
        method=method,
        seed=seed,
    )


@operation("GET", "/v1/geometry/dimension", "geometry", queue="analyses")
def dimension(
    local: LocalBackend,
    selection: Selection = None,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    k: int = 20,
    seed: int = 0,
    where: Where = None,
) -> records.Dimension:
    """Estimate each point's local intrinsic dimension."""
    return geometry.dimension(
        store_on(local),
        selection,
        model=model,
        layer=layer,
        site=site,
        policy=policy,
        where=where,
        k=k,
        seed=seed,
    )


@operation("GET", "/v1/geometry/health", "geometry", queue="analyses")
def health(
    local: LocalBackend,
    selection: Selection = None,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    where: Where = None,
) -> records.SpaceHealth:
    """Report a space's norms, outlier dimensions, background cosine, duplicates and flags."""
    return geometry.health(
        store_on(local), selection, model=model, layer=layer, site=site, policy=policy, where=where
    )


@operation("GET", "/v1/geometry/projection", "geometry", queue="projections")
def projection(
    local: LocalBackend,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    include: str | None = None,
    where: Where = None,
    experiments: WithExperiments = False,
) -> records.SpaceProjection:
    """Project a space on its first two principal components. A sample always has `include`."""
    return geometry.projection(
        store_on(local),
        model,
        layer,
        site=site,
        include=include,
        where=where,
        experiments=experiments,
    )
