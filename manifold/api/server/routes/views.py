"""Bounded views, for the explorer and for agents."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

import manifold
from manifold.api.middleware.responses import json_response
from manifold.api.server.routes.queues import one_at_a_time
from manifold.lab.geometry.records import SpaceProjection
from manifold.lineage.family import family
from manifold.schemas.literals import Metric, Site
from manifold.schemas.responses import StateList
from manifold.schemas.views import BoundTurns, Excerpts, Family, Histogram, Norms
from manifold.storage import browse
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["views"])
    storage = store.storage

    @routes.get("/names", response_model=StateList)
    def find_names(text: str, limit: int = 20) -> Response:
        """What the text may mean as a ref, and then the States whose names hold it."""
        return json_response(StateList(states=browse.find_by_name(storage, text, limit)))

    @routes.get("/excerpts", response_model=Excerpts)
    def prompts_in_brief(state: Annotated[list[str], Query(description="A full id.")]) -> Response:
        """A line for each State: the start of the prompt that it was captured on."""
        return json_response(Excerpts(excerpts=browse.excerpts(storage, state)))

    @routes.get("/states/{ref:path}/turns", response_model=BoundTurns)
    def bound_turns(ref: str) -> Response:
        """The prompts and the reply that the State was captured on, with their propositions."""
        from manifold.propositions import stored

        return json_response(stored.turns_of_state(storage, ref))

    @routes.get("/states/{ref:path}/norms", response_model=Norms)
    def row_norms(ref: str) -> Response:
        """The length of each row."""
        return json_response(browse.row_norms(storage, ref))

    @routes.get("/states/{ref:path}/background", response_model=Histogram)
    def background(ref: str, metric: Metric = "cosine") -> Response:
        """The scores between the States of its space in general."""
        return json_response(store._searcher.background(ref, metric))

    @routes.get("/states/{ref:path}/family", response_model=Family)
    def nearest_relatives(ref: str, limit: int = 60) -> Response:
        """Its nearest recorded ancestors and descendants, with the gaps, whatever its ancestry."""
        return json_response(family(storage, ref, limit))

    @routes.get(
        "/geometry/projection", response_model=SpaceProjection, dependencies=[one_at_a_time()]
    )
    def projection(
        model: str | None = None,
        layer: int | None = None,
        site: Site | None = None,
        include: str | None = None,
    ) -> Response:
        """A space on its first two principal components. A sample always has `include`."""
        return json_response(
            manifold.geometry.projection(store, model, layer, site=site, include=include)
        )

    return routes
