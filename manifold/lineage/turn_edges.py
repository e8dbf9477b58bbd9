"""Turn edges. A transcript joins requests; this shows that on their States, layer by layer.

A State's turn edges are worked out afresh from the transcript whenever either side changes, so
the order in which deposits and transcripts arrive makes no difference.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from manifold.lineage import ancestry, links
from manifold.schemas import names
from manifold.schemas.errors import Conflict, NotFound
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.turns import Capture


def relink_around(storage: Storage, requests: Collection[str]) -> None:
    """These requests have new States: relink their replies, and the replies that follow."""
    own = [turn for turn, _ in storage.turns.replies_naming(requests)]
    later = storage.turns.following(own) + storage.turns.replies_branching_from(requests)
    relink_replies(storage, own + later)


def relink_replies(storage: Storage, replies: Iterable[int]) -> None:
    relink(storage, [r for reply in sorted(set(replies)) for r in storage.turns.requests(reply)])


def relink(storage: Storage, requests: Iterable[str]) -> None:
    """Bring the States of these requests in line with what the transcripts say now."""
    linker = _Linker(storage)
    captures = {capture.id: capture for request in requests for capture in linker.captures(request)}
    for capture in captures.values():
        linker.relink(capture)
    ancestry.refresh(storage, captures)


def resolve_branches(storage: Storage) -> None:
    """Pin each `parent` ref that now means a State. Later renames do not move it."""
    replies = []
    for turn, reply, ref in storage.turns.unresolved_branches():
        if target := _target(storage, ref):
            storage.turns.resolve_branch(turn, *target)
            replies.append(reply)
    relink_replies(storage, filter(None, replies))


def _target(storage: Storage, ref: str) -> tuple[str | None, str | None] | None:
    """Its request and its State. A removed State counts, lest another take its place."""
    try:
        state = refs.lookup(storage, ref)
    except NotFound:
        state = None
    except Conflict:
        return None
    found = [state] if state else storage.states.tombstones_called(ref)
    if len({s.request_id or s.id for s in found}) != 1:
        return None
    return found[0].request_id, found[0].id


class _Linker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._turns = storage.turns
        self.captures = lru_cache(maxsize=1024)(storage.turns.captures)

    def relink(self, child: Capture) -> None:
        edges = self._storage.edges
        spellings = names.spellings(child.request_id)
        replies = dict.fromkeys(
            turn
            for turn, request in self._turns.replies_naming(spellings)
            if self._request_ids(request, child.model) == {child.request_id}
        )
        self._turns.bind(child, list(replies))

        recorded = [pair for reply in replies for pair in self._parents(reply, child)]
        is_first = bool(replies) and not recorded
        edges.mark_root(child.id, "turn", is_root=is_first and self._is_clean(replies, spellings))
        cut = {parent for _, parent in edges.cuts([child.id])}
        wanted = {
            edge.parent: edge for said, edge in recorded if cut.isdisjoint((said, edge.parent))
        }
        for edge in edges.into(child.id):
            if edge == wanted.get(edge.parent):
                del wanted[edge.parent]
            elif edge.kind == "turn":
                edges.delete(edge)
        for edge in wanted.values():
            if edge.gap:
                edges.put(edge)
            else:
                links.record(self._storage, edge)

    def _is_clean(self, replies: Iterable[int], spellings: set[str]) -> bool:
        """A request is no root if a mount, or a history that nobody can place, may be in it."""
        storage = self._storage
        return not (
            storage.receipts.mounts_on(spellings) or storage.exchanges.any_rootless(replies)
        )

    def _request_ids(self, request: str, model: int) -> set[str]:
        """More than one means that a completion id is ambiguous, as it is with `n` above 1."""
        return {c.request_id for c in self.captures(request) if c.model == model}

    def _parents(self, reply: int, child: Capture) -> Iterator[tuple[str, EdgeRow]]:
        """Each edge that the transcript calls for, after what the transcript said."""
        branches = self._turns.branches(reply)
        named = {b.request: b.state for b in branches if b.is_named and b.request and b.state}
        if (previous := self._turns.previous(reply)) is not None:
            label = self._turns.label(previous)
            requests = self._turns.requests(previous)
            if not requests:
                yield label, EdgeRow(child.id, label, "turn", "unrecorded")
            for request in requests:
                yield from ((request, edge) for edge in self._from_request(request, child, named))
        for branch in branches:
            if branch.request:
                edges = self._from_request(branch.request, child, named)
                yield from ((branch.ref, edge) for edge in edges)
            elif branch.state:
                yield branch.ref, EdgeRow(child.id, branch.state, "turn")
            else:
                yield branch.ref, EdgeRow(child.id, branch.ref, "turn", "unresolved")

    def _from_request(self, request: str, child: Capture, named: dict[str, str]) -> list[EdgeRow]:
        """`named` has the States that the caller gave as parents, by their requests."""
        if len(self._request_ids(request, child.model)) > 1:
            return [EdgeRow(child.id, request, "turn", "ambiguous")]
        beside = [capture for capture in self.captures(request) if capture.space == child.space]
        edges = [EdgeRow(child.id, parent.id, "turn") for parent in beside]
        given = [state for full_id, state in named.items() if request in names.spellings(full_id)]
        declared = [EdgeRow(child.id, state, "declared") for state in given]
        return edges or declared or [EdgeRow(child.id, request, "turn", "late")]
