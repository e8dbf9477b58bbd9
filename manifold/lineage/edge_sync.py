"""Keep recorded edges in step with the transcripts, receipts and States in the store.

A transcript joins one reply's request to the next, a verified receipt joins its source to its
requests, and recall joins a quoted turn to the request that was given it. This module turns those
into edges between States, layer by layer. The edges are worked out afresh whenever either side
changes, so the order in which deposits, transcripts and receipts arrive makes no difference. Call
all of these inside a write.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from manifold.errors import Conflict, NotFound
from manifold.lineage import ancestry, links
from manifold.schemas import names
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import StateDraft
from manifold.storage import Storage, refs, scopes
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.turns import CapturedState


def on_states_added(
    storage: Storage, drafts: Sequence[StateDraft], revived: Collection[str]
) -> None:
    """Close the gaps that new States fill, and give them the parents that were waiting.

    `revived` holds the ids of those that had been removed before.
    """
    edges = storage.edges.out_of(draft.id for draft in drafts)
    edges += [edge for state_id in revived for edge in storage.edges.into(state_id)]
    for edge in edges:
        if edge.gap in (None, "model"):
            links.record_edge(storage, edge)  # Only now can its two models be compared.
    ancestry.refresh(storage, [*revived, *(edge.child for edge in edges)])
    requests = {draft.request_id for draft in drafts if draft.request_id}
    if requests and storage.edges.may_follow_from_requests():
        id_forms = {form for request in requests for form in names.request_id_forms(request)}
        relink_mounts(storage, id_forms)
        relink_around(storage, id_forms)
    # A revived State may have its name back.
    resolve_branches(storage, None if revived else storage.turns.waiting_for(requests))


def on_states_removed(storage: Storage, ids: Sequence[str]) -> None:
    """Mark the children of removed States `broken`. The edges stay, so none becomes a root."""
    ancestry.refresh(storage, [edge.child for edge in storage.edges.out_of(ids)])


def relink_mounts(storage: Storage, requests: Iterable[str]) -> None:
    """Add an edge from each verified receipt's source to every State of these requests.

    `requests` must hold every form of each id that a receipt might use.
    """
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


def relink_around(storage: Storage, requests: Collection[str]) -> None:
    """Relink the replies of requests that have new States, and the replies that follow them."""
    own = [turn for turn, _ in storage.turns.replies_for_requests(requests)]
    later = storage.turns.following(own) + storage.turns.replies_branching_from(requests)
    later += storage.recalls.last_passes_given(own) if own else []
    relink_replies(storage, own + later)


def relink_replies(storage: Storage, replies: Iterable[int]) -> None:
    """Relink the States of every pass of these replies."""
    relink_requests(
        storage, [r for reply in sorted(set(replies)) for r in storage.turns.requests(reply)]
    )


def relink_requests(storage: Storage, requests: Iterable[str]) -> None:
    """Bring the turn edges of these requests' States in line with the transcripts."""
    linker = _TurnLinker(storage)
    captures = {
        capture.id: capture for request in requests for capture in linker.captured_states(request)
    }
    for capture in captures.values():
        linker.relink(capture)
    for capture in captures.values():  # Only now is every source among them bound to its turns.
        _link_recalled(storage, capture)
    ancestry.refresh(storage, captures)


def resolve_branches(storage: Storage, among: Iterable[int] | None = None) -> None:
    """Pin each `parent` ref that has come to mean a State, so that no later rename moves it.

    With `among`, only those of these turns are looked at.
    """
    waiting = storage.turns.unresolved_branches(among)
    scope_of = storage.conversations.scopes_of(turn for turn, _, _ in waiting)
    replies = {}
    for turn, reply, ref in waiting:
        if target := _branch_target(storage, ref, Viewer(scope_of.get(turn))):
            storage.turns.resolve_branch(turn, *target)
            replies[turn] = reply
    relink_replies(storage, filter(None, replies.values()))
    join_forks(storage, replies)


def join_forks(storage: Storage, turns: Iterable[int]) -> None:
    """Make branches of the conversations that these turns open with a `parent`, where it is known.

    The parent's own turns may come later, so this is safe to repeat.
    """
    for name, ref, state in storage.conversations.loose_forks(turns):
        if origin := state and storage.turns.reply_of(state):
            storage.conversations.set_origin(name, origin.key)
        elif len(replies := storage.turns.replies_for_requests([ref])) == 1:
            storage.conversations.set_origin(name, replies[0][0])


def _link_recalled(storage: Storage, child: CapturedState) -> None:
    """Add an edge from each turn that a State's request got as text, if that has a State."""
    sources = storage.recalls.text_sources(child.id)
    cut = {parent for _, parent in storage.edges.cuts([child.id])} if sources else set()
    for turn in sources:
        if (parent := storage.turns.deepest_state(turn, child.model)) and parent not in cut:
            links.record_edge(storage, EdgeRow(child.id, parent, "recalled"))


def _branch_target(
    storage: Storage, ref: str, viewer: Viewer
) -> tuple[str | None, str | None] | None:
    """Return the (request, State) that a `parent` ref means, or None if it is not yet clear.

    A removed State counts, so that no other takes its place.
    """
    try:
        state = refs.lookup(storage, ref, viewer)
    except NotFound:
        state = None
    except Conflict:
        return None
    removed = [] if state else storage.states.tombstones_by_ref(ref)
    found = [state] if state else scopes.visible(storage, removed, viewer)
    if len({s.request_id or s.id for s in found}) != 1:
        return None
    return found[0].request_id, found[0].id


class _TurnLinker:
    """Works out States' turn edges, and caches each request's States while it does."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._turns = storage.turns
        self.captured_states = lru_cache(maxsize=1024)(storage.turns.captured_states)

    def relink(self, child: CapturedState) -> None:
        """Bind a State to its replies, and replace its turn edges and its root mark."""
        edges = self._storage.edges
        id_forms = names.request_id_forms(child.request_id)
        replies = {
            turn: request
            for turn, request in self._turns.replies_for_requests(id_forms)
            if self._request_ids(request, child.model) == {child.request_id}
        }
        self._turns.bind(child, replies)

        recorded = [pair for reply in replies for pair in self._wanted_edges(reply, child)]
        is_first = bool(replies) and not recorded
        edges.mark_root(child.id, "turn", is_root=is_first and self._may_be_root(replies, id_forms))
        cut = {parent for _, parent in edges.cuts([child.id])}
        wanted = {edge.parent: edge for ref, edge in recorded if cut.isdisjoint((ref, edge.parent))}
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

    def _may_be_root(self, replies: Iterable[int], id_forms: set[str]) -> bool:
        """Return false if the request ran under a mount, or after a history that is unrecorded."""
        storage = self._storage
        return not (
            storage.receipts.mounted_requests(id_forms) or storage.exchanges.any_rootless(replies)
        )

    def _request_ids(self, request: str, model: int) -> set[str]:
        """Return the request ids under an id. Several make it ambiguous, as with `n` above 1."""
        return {c.request_id for c in self.captured_states(request) if c.model == model}

    def _wanted_edges(self, reply: int, child: CapturedState) -> Iterator[tuple[str, EdgeRow]]:
        """Yield each edge that the transcript calls for, after the ref by which it does so."""
        branches = self._turns.branches(reply)
        named_parents = {
            b.request: b.state for b in branches if b.is_named and b.request and b.state
        }
        if (previous := self._turns.previous(reply)) is not None:
            label = self._turns.label(previous)
            requests = self._turns.requests(previous)
            if not requests:
                yield label, EdgeRow(child.id, label, "turn", "unrecorded")
            for request in requests:
                yield from (
                    (request, edge)
                    for edge in self._edges_from_request(request, child, named_parents)
                )
        for branch in branches:
            if branch.request:
                edges = self._edges_from_request(branch.request, child, named_parents)
                yield from ((branch.ref, edge) for edge in edges)
            elif branch.state:
                yield branch.ref, EdgeRow(child.id, branch.state, "turn")
            else:
                yield branch.ref, EdgeRow(child.id, branch.ref, "turn", "unresolved")

    def _edges_from_request(
        self, request: str, child: CapturedState, named_parents: dict[str, str]
    ) -> list[EdgeRow]:
        """Return the edges from a request's States to `child`, or a gap if there are none.

        The parents are in the child's space. If the request has none there, they are the States
        that a run's caller named, which `named_parents` holds by request id, or else its deepest.
        """
        if len(self._request_ids(request, child.model)) > 1:
            return [EdgeRow(child.id, request, "turn", "ambiguous")]
        captures = [each for each in self.captured_states(request) if each.model == child.model]
        given = [
            state
            for full_id, state in named_parents.items()
            if request in names.request_id_forms(full_id)
        ]
        parents = [each for each in captures if each.is_like(child)]
        if given and not parents:
            return [EdgeRow(child.id, state, "declared") for state in given]
        if not captures:
            return [EdgeRow(child.id, request, "turn", "late")]
        deepest = max(
            captures, key=lambda c: (not c.is_memory, c.layer, c.site == "residual", c.site)
        )
        parents = parents or [each for each in captures if each.is_like(deepest)]
        return [EdgeRow(child.id, parent.id, "turn") for parent in parents]
