"""Walk the recorded edges. Each walk loads only the part of the graph that it reaches."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from manifold import validation
from manifold.errors import NoAncestry
from manifold.lineage.ancestry import COMPLETE, explain_gap, late_reply_gaps
from manifold.lineage.gc_pause import gc_paused
from manifold.schemas.lineage import Gap, Walk, edge_kinds
from manifold.schemas.states import State
from manifold.storage import Storage
from manifold.storage.catalog.edges import Direction, EdgeRow

Kinds = Iterable[str] | None

_GAPS_SHOWN = 3


class _Reach:
    """The edges that lead from a State in one direction, as far as each gap. It reads no State.

    Attributes:
        distances: The number of edges to each State, by id. The nearest come first.
        edges: The edges that were followed, nearest first.
    """

    def __init__(
        self, storage: Storage, start: State, direction: Direction, kinds: Kinds = None
    ) -> None:
        self._storage, self._start, self._direction = storage, start, direction
        self._dead_ends: list[EdgeRow] = []
        onward: defaultdict[str, list[EdgeRow]] = defaultdict(list)
        for edge, is_followable in storage.edges.reachable(start.id, direction, edge_kinds(kinds)):
            (onward[edge.ends(direction)[0]] if is_followable else self._dead_ends).append(edge)
        self.distances, self.edges = {start.id: 0}, list[EdgeRow]()
        level = [start.id]
        while level:
            distance = self.distances[level[0]] + 1
            edges = [edge for node in level for edge in sorted(onward.pop(node, ()))]
            fars = {edge.ends(direction)[1] for edge in edges}
            level = sorted(far for far in fars if far not in self.distances)
            self.distances.update(dict.fromkeys(level, distance))
            self.edges += edges

    def gaps(self) -> list[Gap]:
        gaps = (explain_gap(self._storage, edge, self._direction) for edge in self._dead_ends)
        return sorted(gaps, key=lambda gap: (self.distances[gap.state], gap.missing))

    def line_to(self, end: str) -> list[str]:
        """Return the ids on a shortest line from the start to a State that was reached."""
        reached_from = dict(edge.ends(self._direction)[::-1] for edge in reversed(self.edges))
        line = [end]
        while line[-1] != self._start.id:
            line.append(reached_from[line[-1]])
        return line[::-1]


@gc_paused()
def ancestors(storage: Storage, state: State, kinds: Kinds = None) -> Walk:
    """Walk up from a State. Raises NoAncestry if its ancestry is `unknown` or `broken`."""
    above = _above(storage, state, kinds)
    ids, is_complete = list(above.distances)[1:], state.ancestry in COMPLETE
    return _walk(storage, state, ids, above.edges, above.gaps(), is_complete=is_complete)


@gc_paused()
def ancestor_distances(storage: Storage, state: State) -> dict[str, int]:
    """Return the ids of a State and its `ancestors`, each with its distance in edges."""
    return _above(storage, state).distances


@gc_paused()
def descendants(storage: Storage, state: State, kinds: Kinds = None) -> Walk:
    """Walk down from a State. A child that is missing is listed as a gap."""
    followed = edge_kinds(kinds)
    below = _Reach(storage, state, "down", followed)
    gaps = below.gaps() + (late_reply_gaps(storage, below.distances) if "turn" in followed else [])
    return _walk(storage, state, list(below.distances)[1:], below.edges, gaps, is_complete=not gaps)


@gc_paused()
def common_ancestors(storage: Storage, a: State, b: State) -> Walk:
    """Return the ancestors that two States share, nearest first.

    As with git's merge base, one of the two counts if the other descends from it.
    """
    above_a, above_b = _above(storage, a), _above(storage, b)
    shared = _nearest_shared(above_a, above_b)
    edges = [edge for edge in above_a.edges if edge.child in above_b.distances]
    is_complete = a.ancestry in COMPLETE and b.ancestry in COMPLETE
    return _walk(storage, a, shared, edges, [], is_complete=is_complete)


@gc_paused()
def path(storage: Storage, a: State, b: State) -> Walk:
    """Return the direct line from `a` to `b`, or else one over their nearest common ancestor."""
    above_a, above_b = _Reach(storage, a, "up"), _Reach(storage, b, "up")
    shared = _nearest_shared(above_a, above_b)
    if not shared:
        raise NoAncestry(
            f"No recorded edges join {a} ({a.ancestry}) and {b} ({b.ancestry}). If they are "
            "related, link them or ingest the transcript that says so."
        )
    turning_point = next((end.id for end in (a, b) if end.id in shared), shared[0])
    up, down = above_a.line_to(turning_point), above_b.line_to(turning_point)
    steps = {*pairwise(up), *pairwise(down)}
    edges = dict.fromkeys(e for e in above_a.edges + above_b.edges if (e.child, e.parent) in steps)
    return _walk(storage, a, up + down[-2::-1], edges, [], is_complete=True)


def _above(storage: Storage, state: State, kinds: Kinds = None) -> _Reach:
    """Reach a State's ancestors, or raise NoAncestry if its ancestry is `unknown` or `broken`."""
    followed = edge_kinds(kinds)
    if state.ancestry == "unknown":
        raise NoAncestry(
            f"Nothing is recorded about where {state} came from. Ingest its transcript, link a "
            "parent, or declare it a root."
        )
    if state.ancestry == "broken":
        gaps = _Reach(storage, state, "up").gaps()
        shown = "; ".join(
            f"above {gap.state[:8]}, {gap.missing} {gap.reason}" for gap in gaps[:_GAPS_SHOWN]
        )
        raise NoAncestry(
            f"The ancestry of {state} has {validation.counted(len(gaps), 'gap')}: {shown}. "
            "Where the record itself is wrong, unlink the missing parent.",
            [gap.missing for gap in gaps],
        )
    return _Reach(storage, state, "up", followed)


def _nearest_shared(above_a: _Reach, above_b: _Reach) -> list[str]:
    from_a, from_b = above_a.distances, above_b.distances
    shared = from_a.keys() & from_b.keys()
    return sorted(shared, key=lambda node: (from_a[node] + from_b[node], node))


def _walk(
    storage: Storage,
    start: State,
    ids: list[str],
    edges: Iterable[EdgeRow],
    gaps: list[Gap],
    *,
    is_complete: bool,
) -> Walk:
    states, records = storage.states.by_ids(ids), [edge.record() for edge in edges]
    return Walk(start=start, states=states, edges=records, complete=is_complete, gaps=gaps)
