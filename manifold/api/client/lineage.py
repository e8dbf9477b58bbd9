"""`remote.lineage`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from manifold.api.bodies import Link, Links
from manifold.api.client.transport import Transport, state_path
from manifold.schemas.lineage import Edge, Walk, edge_kinds, lineage_graph
from manifold.schemas.responses import EdgeList, Graph
from manifold.schemas.states import Ref, State, ref_text

if TYPE_CHECKING:
    import networkx as nx


class RemoteLineage:
    """The calls of `Store.lineage`, over HTTP."""

    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    def link(self, parent: Ref, child: Ref) -> Edge:
        return self.link_many([(parent, child)])[0]

    def link_many(self, pairs: Iterable[tuple[Ref, Ref]]) -> list[Edge]:
        edges = [Link(parent=ref_text(parent), child=ref_text(child)) for parent, child in pairs]
        return self._call(EdgeList, "POST", "/v1/edges", send=Links(edges=edges)).edges

    def unlink(self, parent: Ref, child: Ref) -> State:
        ends = {"parent": ref_text(parent), "child": ref_text(child)}
        return self._call(State, "DELETE", "/v1/edges", ends)

    def declare_root(self, ref: Ref) -> State:
        return self._call(State, "POST", state_path(ref, "/root"))

    def ancestors(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        return self._call(Walk, "GET", state_path(ref, "/ancestors"), {"kinds": edge_kinds(kinds)})

    def descendants(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        path = state_path(ref, "/descendants")
        return self._call(Walk, "GET", path, {"kinds": edge_kinds(kinds)})

    def path(self, a: Ref, b: Ref) -> Walk:
        return self._call(Walk, "GET", "/v1/lineage/path", {"a": ref_text(a), "b": ref_text(b)})

    def common_ancestors(self, a: Ref, b: Ref) -> Walk:
        ends = {"a": ref_text(a), "b": ref_text(b)}
        return self._call(Walk, "GET", "/v1/lineage/common-ancestors", ends)

    def graph(self) -> "nx.DiGraph[str]":
        whole = self._call(Graph, "GET", "/v1/lineage")
        return lineage_graph(whole.states, whole.edges)
