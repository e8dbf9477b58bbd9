"""Exact search."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from manifold import limits, validation
from manifold.api.bodies import MutualQuestion, NeighborsQuestion, SpaceQuestion, VectorQuestion
from manifold.api.middleware.responses import json_response
from manifold.api.server.files import BINARY, Upload, only_tensor
from manifold.schemas.responses import Neighbors, NeighborsList, PairList
from manifold.schemas.search import Comparison
from manifold.store import Store

READING_POSTS = {"/v1/search", "/v1/search/rows"}


def answer_neighbors(store: Store, ref: str, question: NeighborsQuestion) -> Response:
    return json_response(Neighbors.of(store.neighbors(ref, **vars(question))))


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["search"])

    @routes.get("/states/{ref:path}/neighbors", response_model=Neighbors)
    def neighbors(ref: str, question: Annotated[NeighborsQuestion, Query()]) -> Response:
        """The k nearest States in the same space."""
        return answer_neighbors(store, ref, question)

    @routes.post("/search", response_model=Neighbors)
    def search(question: VectorQuestion) -> Response:
        """The k States nearest to a vector."""
        return json_response(Neighbors.of(store.search(**dict(question))))

    @routes.post("/search/rows", response_model=NeighborsList, openapi_extra=BINARY)
    def search_many(body: Upload, question: Annotated[SpaceQuestion, Query()]) -> Response:
        """A search for each row of the one tensor in a safetensors file."""
        k = validation.whole_number(question.k, "k", 1, limits.NEIGHBORS)
        queries = only_tensor(body, limits.REPLY_HITS // k)
        results = store.search_many(queries, **dict(question))
        return json_response(NeighborsList(results=[Neighbors.of(hits) for hits in results]))

    @routes.get("/mutual-neighbors", response_model=PairList)
    def mutual_neighbors(question: Annotated[MutualQuestion, Query()]) -> Response:
        """Pairs in which each State is among the other's k nearest."""
        return json_response(PairList(pairs=store.mutual_neighbors(**dict(question))))

    @routes.get("/compare", response_model=Comparison)
    def compare(a: str, b: str) -> Response:
        """Two States of one space, under every metric."""
        return json_response(store.compare(a, b))

    return routes
