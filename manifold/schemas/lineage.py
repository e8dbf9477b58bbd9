"""What a walk along recorded lineage returns."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, get_args

from pydantic import Field

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas.base import Record
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import State

if TYPE_CHECKING:
    import networkx as nx


def edge_kinds(kinds: Iterable[str] | None) -> list[EdgeKind]:
    """Check the kinds of edge that a walk follows. None means all."""
    if kinds is None:
        return list(get_args(EdgeKind))
    listed = [kinds] if isinstance(kinds, str) else list(kinds)
    if not listed:
        raise InvalidInput("`kinds` is empty, so no edge could be followed. Name some, or none.")
    return [validation.one_of(kind, EdgeKind, "kind of edge") for kind in listed]


class Edge(Record):
    parent: str
    child: str
    kind: EdgeKind


class Gap(Record):
    """A recorded relative that is not in the store."""

    state: str = Field(description="The id of the State next to the gap.")
    missing: str = Field(description="The id, request or turn that is not there.")
    relation: Literal["parent", "child"] = Field(description="What that is to `state`.")
    reason: str


class Walk(Record):
    """The States that a walk reached, nearest first, and the edges that it followed."""

    start: State
    states: list[State]
    edges: list[Edge]
    complete: bool = Field(description="False where the record stops short; see docs/lineage.md.")
    gaps: list[Gap] = Field(default=[], description="Where it does.")

    def graph(self) -> "nx.DiGraph[str]":
        """The walk as a networkx graph of ids, with edges from parent to child."""
        return lineage_graph([self.start, *self.states], self.edges)


def lineage_graph(states: list[State], edges: list[Edge]) -> "nx.DiGraph[str]":
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    for state in states:
        graph.add_node(
            state.id,
            label=str(state),
            model=state.model,
            layer=state.layer,
            ancestry=state.ancestry,
        )
    for edge in sorted(edges, key=lambda edge: edge.kind):
        # Two States may be joined in more than one way; a DiGraph has room for one edge.
        known = graph.get_edge_data(edge.parent, edge.child)
        kind = f"{known['kind']},{edge.kind}" if known else edge.kind
        graph.add_edge(edge.parent, edge.child, kind=kind)
    return graph
