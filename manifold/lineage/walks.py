"""Walk the recorded edges. Each walk loads only the part of the graph that it reaches."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import networkx as nx

from manifold import validation
from manifold.errors import NoAncestry
from manifold.lineage.ancestry import COMPLETE, explain_gap, late_reply_gaps
from manifold.schemas.lineage import Walk, edge_kinds
from manifold.schemas.states import State
from manifold.storage import Storage
from manifold.storage.catalog.edges import Direction

Kinds = Iterable[str] | None

_GAPS_SHOWN = 3


def ancestors(storage: Storage, state: State, kinds: Kinds = None) -> Walk:
    """Walk up from a State. Raises NoAncestry if its ancestry is `unknown` or `broken`."""
    followed = edge_kinds(kinds)
    if state.ancestry == "unknown":
        raise NoAncestry(
            f"Nothing is recorded about where {state} came from. Ingest its transcript, link a "
            "parent, or declare it a root."
        )
    if state.ancestry == "broken":
        gaps = _walk(storage, state, "up", edge_kinds(None)).gaps
        shown = "; ".join(
            f"above {gap.state[:8]}, {gap.missing} {gap.reason}" for gap in gaps[:_GAPS_SHOWN]
        )
        raise NoAncestry(
            f"The ancestry of {state} has {validation.counted(len(gaps), 'gap')}: {shown}. "
            "Where the record itself is wrong, unlink the missing parent.",
            [gap.missing for gap in gaps],
        )
    walk = _walk(storage, state, "up", followed)
    return walk.model_copy(update={"complete": state.ancestry in COMPLETE})


def descendants(storage: Storage, state: State, kinds: Kinds = None) -> Walk:
    """Walk down from a State. A child that is missing is listed as a gap."""
    followed = edge_kinds(kinds)
    walk = _walk(storage, state, "down", followed)
    if "turn" not in followed:
        return walk
    reached = [state.id, *(descendant.id for descendant in walk.states)]
    gaps = walk.gaps + late_reply_gaps(storage, reached)
    return walk.model_copy(update={"gaps": gaps, "complete": not gaps})


def common_ancestors(storage: Storage, a: State, b: State) -> Walk:
    """Return the ancestors that two States share, nearest first.

    As with git's merge base, one of the two counts if the other descends from it.
    """
    first, second = ancestors(storage, a), ancestors(storage, b)
    states = {state.id: state for state in (a, *first.states)}
    shared = _nearest_shared(_child_to_parent_graph(first), a, _child_to_parent_graph(second), b)
    kept = set(shared)
    return Walk(
        start=a,
        states=[states[state_id] for state_id in shared],
        edges=[edge for edge in first.edges if edge.child in kept],
        complete=first.complete and second.complete,
    )


def path(storage: Storage, a: State, b: State) -> Walk:
    """Return the direct line from `a` to `b`, or else one over their nearest common ancestor."""
    first, second = (_walk(storage, end, "up", edge_kinds(None)) for end in (a, b))
    above_a, above_b = _child_to_parent_graph(first), _child_to_parent_graph(second)
    shared = _nearest_shared(above_a, a, above_b, b)
    if not shared:
        raise NoAncestry(
            f"No recorded edges join {a} ({a.ancestry}) and {b} ({b.ancestry}). If they are "
            "related, link them or ingest the transcript that says so."
        )
    turning_point = next((end.id for end in (a, b) if end.id in shared), shared[0])
    up, down = (
        nx.shortest_path(above_a, a.id, turning_point),
        nx.shortest_path(above_b, b.id, turning_point),
    )
    steps = {*pairwise(up), *pairwise(down)}
    states = {state.id: state for state in (a, b, *first.states, *second.states)}
    edges = dict.fromkeys(e for e in first.edges + second.edges if (e.child, e.parent) in steps)
    ids = up + down[-2::-1]
    return Walk(start=a, states=[states[i] for i in ids], edges=list(edges), complete=True)


def _walk(storage: Storage, start: State, direction: Direction, kinds: Sequence[str]) -> Walk:
    """Follow edges in one direction, stopping at each gap and listing it."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_node(start.id)
    followed, gaps = [], []
    for edge, is_followable in storage.edges.reachable(start.id, direction, kinds):
        near, far = edge.ends(direction)
        if is_followable:
            graph.add_edge(near, far)
            followed.append((near, far, edge))
        else:
            gaps.append(explain_gap(storage, edge, direction))
    distance = nx.single_source_shortest_path_length(graph, start.id)
    order = sorted(distance, key=lambda node: (distance[node], node))
    followed.sort(key=lambda step: (distance[step[0]], step[0], step[1], step[2].kind))
    return Walk(
        start=start,
        states=storage.states.by_ids(order[1:]),
        edges=[edge.record() for _, _, edge in followed],
        complete=not gaps,
        gaps=sorted(gaps, key=lambda gap: (distance[gap.state], gap.missing)),
    )


def _child_to_parent_graph(walk: Walk) -> "nx.DiGraph[str]":
    graph: nx.DiGraph[str] = nx.DiGraph((edge.child, edge.parent) for edge in walk.edges)
    graph.add_node(walk.start.id)
    return graph


def _nearest_shared(
    above_a: "nx.DiGraph[str]", a: State, above_b: "nx.DiGraph[str]", b: State
) -> list[str]:
    from_a = nx.single_source_shortest_path_length(above_a, a.id)
    from_b = nx.single_source_shortest_path_length(above_b, b.id)
    shared = from_a.keys() & from_b.keys()
    return sorted(shared, key=lambda node: (from_a[node] + from_b[node], node))
