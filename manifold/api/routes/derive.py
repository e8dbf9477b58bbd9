"""Selections, derivations, and the rows of traces."""

from fastapi import APIRouter, Response

from manifold.api.bodies import Selection
from manifold.api.replies import reply
from manifold.schemas.documents import StateList
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.search import PositionHits
from manifold.schemas.words import RowMetric
from manifold.store import Store

READING_POSTS = {"/v1/select"}


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["derive"])

    @routes.post("/select", response_model=StateList)
    def select(body: Selection) -> Response:
        """The States that refs and patterns such as `conversation/happy*@12` mean."""
        return reply(StateList(states=store.select(body.selection)))

    @routes.post("/derive", response_model=Derived)
    def derive(body: Derivation) -> Response:
        """Store the State that a recipe gives, with its inputs as parents."""
        return reply(store._derive(body))

    @routes.get("/states/{ref:path}/positions", response_model=PositionHits)
    def positions(ref: str, row: int = -1, k: int = 10, metric: RowMetric = "cosine") -> Response:
        """The rows, in all the traces of its space, that are nearest to one row of a State."""
        return reply(store.search_positions(ref, row, k, metric))

    return routes
