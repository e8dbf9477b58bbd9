"""Find a State's nearest relatives. Unlike a walk, this reads a bounded part of the graph."""

import functools
from collections.abc import Callable
from itertools import chain, islice, zip_longest
from typing import get_args

from manifold import limits, validation
from manifold.lineage.ancestry import explain_gap, late_reply_gaps
from manifold.schemas.literals import EdgeKind
from manifold.schemas.responses import Family
from manifold.schemas.states import Ref
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import Direction, EdgeRow

_Adjacent = Callable[[str, Direction], list[tuple[EdgeRow, bool]]]


def family(storage: Storage, ref: Ref, limit: int) -> Family:
    """Return up to `limit` States and as many gaps. Ancestors and descendants share the limit."""
    limit = validation.whole_number(limit, "The limit", 1, limits.FAMILY)
    # A State with this many edges has more relatives or more gaps than can be shown.
    edge_limit = limit * (len(get_args(EdgeKind)) + 1) + 1
    adjacent = functools.cache(
        lambda node, direction: storage.edges.adjacent(node, direction, edge_limit)
    )
    with storage.read():
        start = refs.resolve(storage, ref).id
        above, below = (
            _nearest(adjacent, start, "up", limit),
            _nearest(adjacent, start, "down", limit),
        )
        ids = [start, *filter(None, chain(*zip_longest(above, below)))]
        shown = ids[:limit]
        directions: list[tuple[str, Direction]] = [(start, "up"), (start, "down")]
        directions += [(node, "up" if node in above else "down") for node in shown[1:]]
        dead_ends = (
            explain_gap(storage, edge, direction)
            for node, direction in directions
            for edge, is_followable in adjacent(node, direction)
            if not is_followable
        )
        late = late_reply_gaps(storage, (node for node in shown if node not in above))
        gaps = list(islice(chain(dead_ends, late), limit + 1))
        # The edges by which the States were reached go first, so none is left unconnected.
        reached_by = above | below
        others = storage.edges.among(shown, limits.EDGES_SHOWN + 1)
        edges = list(dict.fromkeys([reached_by[node] for node in shown[1:]] + others))
        return Family(
            states=storage.states.by_ids(shown),
            edges=[edge.record() for edge in edges[: limits.EDGES_SHOWN]],
            gaps=gaps[:limit],
            truncated=max(len(ids), len(gaps)) > limit or len(edges) > limits.EDGES_SHOWN,
        )


def _nearest(
    adjacent: _Adjacent, start: str, direction: Direction, limit: int
) -> dict[str, EdgeRow]:
    """Return up to `limit` relatives, breadth first, each with the edge that led to it."""
    found: dict[str, EdgeRow] = {}
    queue = [start]
    for node in queue:
        for edge, is_followable in adjacent(node, direction):
            if is_followable and (far := edge.ends(direction)[1]) not in found:
                found[far] = edge
                queue.append(far)
                if len(found) == limit:
                    return found
    return found
