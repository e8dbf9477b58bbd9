"""Exact search."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from manifold.api.bodies import MutualQuestion, NeighborsQuestion, VectorQuestion
from manifold.api.replies import reply
from manifold.schemas.documents import Neighbors, PairList
from manifold.schemas.search import Comparison
from manifold.store import Store

READING_POSTS = {"/v1/search"}


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["search"])

    @routes.get("/states/{ref:path}/neighbors", response_model=Neighbors)
    def neighbors(ref: str, question: Annotated[NeighborsQuestion, Query()]) -> Response:
        """The k nearest States in the same space."""
        return reply(Neighbors.of(store.neighbors(ref, **dict(question))))

    @routes.post("/search", response_model=Neighbors)
    def search(question: VectorQuestion) -> Response:
        """The k States nearest to a vector."""
        return reply(Neighbors.of(store.search(**dict(question))))

    @routes.get("/mutual-neighbors", response_model=PairList)
    def mutual_neighbors(question: Annotated[MutualQuestion, Query()]) -> Response:
        """Pairs in which each State is among the other's k nearest."""
        return reply(PairList(pairs=store.mutual_neighbors(**dict(question))))

    @routes.get("/compare", response_model=Comparison)
    def compare(a: str, b: str) -> Response:
        """Two States of one space, under every metric."""
        return reply(store.compare(a, b))

    return routes
