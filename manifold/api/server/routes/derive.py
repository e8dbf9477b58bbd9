"""Selections, derivations, and the rows of traces."""

from fastapi import APIRouter, Response

from manifold import limits
from manifold.api.bodies import Selection
from manifold.api.middleware.responses import json_response
from manifold.errors import TooLarge
from manifold.schemas.exports import Places
from manifold.schemas.literals import RowMetric
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.responses import StateList
from manifold.schemas.search import PositionHits
from manifold.store import Store

READING_POSTS = {"/v1/select", "/v1/places"}


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["derive"])

    @routes.post("/select", response_model=StateList)
    def select(body: Selection) -> Response:
        """The States that refs and patterns such as `conversation/happy*@12` mean."""
        return json_response(StateList(states=store.select(body.selection)))

    @routes.post("/places", response_model=Places)
    def places(body: Selection) -> Response:
        """Where in its file each of these States was, and its token ids."""
        states = store.select(body.selection)
        if len(states) > limits.FETCHED:
            raise TooLarge(f"That is over {limits.FETCHED} States. Ask for fewer.")
        return json_response(Places(places=store._places(states)))

    @routes.post("/remove", response_model=StateList)
    def remove_many(body: Selection) -> Response:
        """Remove every State of a selection, all or none."""
        return json_response(StateList(states=store.remove_many(body.selection)))

    @routes.post("/derive", response_model=Derived)
    def derive(body: Derivation) -> Response:
        """Store the State that a recipe gives, with its inputs as parents."""
        return json_response(store._derive(body))

    @routes.get("/states/{ref:path}/positions", response_model=PositionHits)
    def positions(ref: str, row: int = -1, k: int = 10, metric: RowMetric = "cosine") -> Response:
        """The rows, in all the traces of its space, that are nearest to one row of a State."""
        return json_response(store.search_positions(ref, row, k, metric))

    return routes
