"""Records of lineage: edges, gaps, and the result of a walk."""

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


class Edge(Record):
    """A recorded edge from a parent State to its child."""

    parent: str = Field(description="The parent's id.")
    child: str = Field(description="The child's id.")
    kind: EdgeKind = Field(description="How the edge was recorded.")


class Gap(Record):
    """A recorded relative that is not in the store."""

    state: str = Field(description="The id of the State next to the gap.")
    missing: str = Field(description="The id, request or turn that is not there.")
    relation: Literal["parent", "child"] = Field(description="What that is to `state`.")
    reason: str = Field(description="Why it is missing, and what would mend the gap.")


class Walk(Record):
    """The result of a walk along recorded edges."""

    start: State = Field(description="The State that the walk began at.")
    states: list[State] = Field(description="The States that it reached, nearest first.")
    edges: list[Edge] = Field(description="The edges that it followed.")
    complete: bool = Field(description="False if it stopped at an unknown State or a gap.")
    gaps: list[Gap] = Field(default=[], description="The missing relatives that it met.")

    def graph(self) -> "nx.DiGraph[str]":
        """Return the walk as a networkx graph of ids, with edges from parent to child."""
        return lineage_graph([self.start, *self.states], self.edges)


def edge_kinds(kinds: Iterable[str] | None) -> list[EdgeKind]:
    """Validate the kinds of edge that a walk should follow. None means all of them."""
    if kinds is None:
        return list(get_args(EdgeKind))
    listed = [kinds] if isinstance(kinds, str) else list(kinds)
    if not listed:
        raise InvalidInput("`kinds` is empty, so no edge could be followed. Name some, or none.")
    return [validation.one_of(kind, EdgeKind, "kind of edge") for kind in listed]


def lineage_graph(states: list[State], edges: list[Edge]) -> "nx.DiGraph[str]":
    """Build a networkx graph of State ids, with edges from parent to child."""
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
