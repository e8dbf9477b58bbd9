"""Recorded lineage."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from manifold.api.bodies import Links
from manifold.api.middleware.responses import json_response
from manifold.schemas.lineage import Walk
from manifold.schemas.literals import EdgeKind
from manifold.schemas.responses import Count, EdgeList, Graph
from manifold.schemas.states import State
from manifold.store import Store

Kinds = Annotated[list[EdgeKind] | None, Query(description="Follow only these kinds of edge.")]


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["lineage"])
    lineage = store.lineage

    @routes.get("/states/{ref:path}/ancestors", response_model=Walk)
    def ancestors(ref: str, kinds: Kinds = None) -> Response:
        """Nearest first. 409 `no_ancestry` if the ancestry is unknown or broken."""
        return json_response(lineage.ancestors(ref, kinds))

    @routes.get("/states/{ref:path}/descendants", response_model=Walk)
    def descendants(ref: str, kinds: Kinds = None) -> Response:
        """Nearest first."""
        return json_response(lineage.descendants(ref, kinds))

    @routes.post("/states/{ref:path}/root", response_model=State)
    def declare_root(ref: str) -> Response:
        """Record that a State has no parents."""
        return json_response(lineage.declare_root(ref))

    @routes.post("/edges", response_model=EdgeList)
    def link(body: Links) -> Response:
        """Declare edges: all of them, or none."""
        return json_response(
            EdgeList(edges=lineage.link_many((e.parent, e.child) for e in body.edges))
        )

    @routes.delete("/edges", response_model=State)
    def unlink(parent: str, child: str) -> Response:
        """Cut the edges between two States. The reply is the child."""
        return json_response(lineage.unlink(parent, child))

    @routes.delete("/conversations", response_model=Count)
    def forget(conversation: str) -> Response:
        """Drop a conversation's turns and turn edges. Its States stay."""
        return json_response(Count(count=store.forget(conversation)))

    @routes.get("/lineage", response_model=Graph)
    def graph() -> Response:
        """Every State and every edge."""
        return json_response(lineage._whole())

    @routes.get("/lineage/path", response_model=Walk)
    def path(a: str, b: str) -> Response:
        """The States from `a` to `b`, both included."""
        return json_response(lineage.path(a, b))

    @routes.get("/lineage/common-ancestors", response_model=Walk)
    def common_ancestors(a: str, b: str) -> Response:
        """Nearest first."""
        return json_response(lineage.common_ancestors(a, b))

    return routes
