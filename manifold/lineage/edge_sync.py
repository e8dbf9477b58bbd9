"""Keeping lineage true as States arrive and leave. Everything here runs inside a write."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from manifold.errors import Conflict, NotFound
from manifold.lineage import ancestry, links
from manifold.schemas import names
from manifold.schemas.states import StateDraft
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.turns import CapturedState


def on_states_added(
    storage: Storage, drafts: Sequence[StateDraft], revived: Collection[str]
) -> None:
    """Close the gaps that these States fill, and give them the parents that were waiting."""
    edges = storage.edges.out_of(draft.id for draft in drafts)
    edges += [edge for state_id in revived for edge in storage.edges.into(state_id)]
    for edge in edges:
        if edge.gap in (None, "model"):
            links.record_edge(storage, edge)  # Only now can its two models be compared.
    ancestry.refresh(storage, [*revived, *(edge.child for edge in edges)])
    requests = {draft.request_id for draft in drafts if draft.request_id}
    spellings = {spelling for request in requests for spelling in names.request_id_forms(request)}
    relink_mounts(storage, spellings)
    relink_around(storage, spellings)
    resolve_branches(storage)


def on_states_removed(storage: Storage, ids: Sequence[str]) -> None:
    """The edges stay, so the children become `broken` and never roots."""
    ancestry.refresh(storage, [edge.child for edge in storage.edges.out_of(ids)])


# MERGED: Turn edges. A transcript joins requests; this shows that on their States, layer by layer.
# MERGED:
# MERGED: A State's turn edges are worked out afresh from the transcript whenever either side changes, so
# MERGED: the order in which deposits and transcripts arrive makes no difference.


def relink_around(storage: Storage, requests: Collection[str]) -> None:
    """These requests have new States: relink their replies, and the replies that follow."""
    own = [turn for turn, _ in storage.turns.replies_for_requests(requests)]
    later = storage.turns.following(own) + storage.turns.replies_branching_from(requests)
    relink_replies(storage, own + later)


def relink_replies(storage: Storage, replies: Iterable[int]) -> None:
    relink_requests(
        storage, [r for reply in sorted(set(replies)) for r in storage.turns.requests(reply)]
    )


def relink_requests(storage: Storage, requests: Iterable[str]) -> None:
    """Bring the States of these requests in line with what the transcripts say now."""
    linker = _Linker(storage)
    captures = {
        capture.id: capture for request in requests for capture in linker.captured_states(request)
    }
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
    found = [state] if state else storage.states.tombstones_by_ref(ref)
    if len({s.request_id or s.id for s in found}) != 1:
        return None
    return found[0].request_id, found[0].id


class _Linker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._turns = storage.turns
        self.captured_states = lru_cache(maxsize=1024)(storage.turns.captured_states)

    def relink(self, child: CapturedState) -> None:
        edges = self._storage.edges
        spellings = names.request_id_forms(child.request_id)
        replies = dict.fromkeys(
            turn
            for turn, request in self._turns.replies_for_requests(spellings)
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
                links.record_edge(self._storage, edge)

    def _is_clean(self, replies: Iterable[int], spellings: set[str]) -> bool:
        """A request is no root if a mount, or a history that nobody can place, may be in it."""
        storage = self._storage
        return not (
            storage.receipts.mounted_requests(spellings) or storage.exchanges.any_rootless(replies)
        )

    def _request_ids(self, request: str, model: int) -> set[str]:
        """More than one means that a completion id is ambiguous, as it is with `n` above 1."""
        return {c.request_id for c in self.captured_states(request) if c.model == model}

    def _parents(self, reply: int, child: CapturedState) -> Iterator[tuple[str, EdgeRow]]:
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

    def _from_request(
        self, request: str, child: CapturedState, named: dict[str, str]
    ) -> list[EdgeRow]:
        """`named` has the States that the caller gave as parents, by their requests."""
        if len(self._request_ids(request, child.model)) > 1:
            return [EdgeRow(child.id, request, "turn", "ambiguous")]
        beside = [
            capture for capture in self.captured_states(request) if capture.space == child.space
        ]
        edges = [EdgeRow(child.id, parent.id, "turn") for parent in beside]
        given = [
            state for full_id, state in named.items() if request in names.request_id_forms(full_id)
        ]
        declared = [EdgeRow(child.id, state, "declared") for state in given]
        return edges or declared or [EdgeRow(child.id, request, "turn", "late")]


# MERGED: Mount edges: from a verified receipt's source to every State of its requests.
# MERGED:
# MERGED: A receipt names requests, so it makes no difference whether it or the deposit comes first.


def relink_mounts(storage: Storage, requests: Iterable[str]) -> None:
    """Inside a write. `requests` are spelt as the receipts might spell them."""
    for mount in storage.receipts.mounted_requests(requests):
        if not mount.verified:
            continue
        children = storage.turns.captured_states(mount.request)
        # A client can reuse a completion id, and then nothing says which request was mounted.
        is_certain = len({child.request_id for child in children}) == 1
        cuts = storage.edges.cuts(child.id for child in children)
        for child in children:
            edge = EdgeRow(child.id, mount.source, "mount")
            if not is_certain:
                storage.edges.delete(edge)
            elif (edge.child, edge.parent) not in cuts:
                links.record_edge(storage, edge)
        ancestry.refresh(storage, [child.id for child in children])
