"""A State's nearest relatives. Unlike a walk, it reads a bounded part of the graph."""

import functools
from collections.abc import Callable
from itertools import chain, islice, zip_longest
from typing import get_args

from manifold import limits, validation
from manifold.lineage.ancestry import awaited_replies, gap_at
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import Ref
from manifold.schemas.views import Family
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import Direction, EdgeRow

Steps = Callable[[str, Direction], list[tuple[EdgeRow, bool]]]


def family(storage: Storage, ref: Ref, limit: int) -> Family:
    """At most `limit` States and as many gaps. Ancestors and descendants share the room."""
    limit = validation.whole_number(limit, "The limit", 1, limits.FAMILY)
    # A State with this many edges has more relatives or more gaps than can be shown.
    enough = limit * (len(get_args(EdgeKind)) + 1) + 1
    steps = functools.cache(lambda node, direction: storage.edges.steps(node, direction, enough))
    with storage.read():
        start = refs.resolve(storage, ref).id
        above, below = _nearest(steps, start, "up", limit), _nearest(steps, start, "down", limit)
        ids = [start, *filter(None, chain(*zip_longest(above, below)))]
        shown = ids[:limit]
        ways: list[tuple[str, Direction]] = [(start, "up"), (start, "down")]
        ways += [(node, "up" if node in above else "down") for node in shown[1:]]
        dead_ends = (
            gap_at(storage, edge, direction)
            for node, direction in ways
            for edge, leads_on in steps(node, direction)
            if not leads_on
        )
        late = awaited_replies(storage, (node for node in shown if node not in above))
        gaps = list(islice(chain(dead_ends, late), limit + 1))
        # The edges by which the States were reached go first, so that a cut leaves none adrift.
        reached_by = above | below
        others = storage.edges.among(shown, limits.EDGES_SHOWN + 1)
        edges = list(dict.fromkeys([reached_by[node] for node in shown[1:]] + others))
        return Family(
            states=storage.states.by_ids(shown),
            edges=[edge.record() for edge in edges[: limits.EDGES_SHOWN]],
            gaps=gaps[:limit],
            truncated=max(len(ids), len(gaps)) > limit or len(edges) > limits.EDGES_SHOWN,
        )


def _nearest(steps: Steps, start: str, direction: Direction, limit: int) -> dict[str, EdgeRow]:
    """Up to `limit` relatives, breadth first, each with the edge that led to it."""
    found: dict[str, EdgeRow] = {}
    queue = [start]
    for node in queue:
        for edge, leads_on in steps(node, direction):
            if leads_on and (far := edge.ends(direction)[1]) not in found:
                found[far] = edge
                queue.append(far)
                if len(found) == limit:
                    return found
    return found
