"""Keep each State's ancestry (`root`, `broken` and so on) current, and explain its gaps."""

from collections import deque
from collections.abc import Iterable
from typing import Literal

from manifold.schemas.lineage import Gap
from manifold.schemas.literals import Ancestry
from manifold.storage import Storage
from manifold.storage.catalog.edges import Direction, EdgeRow

COMPLETE: tuple[Ancestry, ...] = ("root", "recorded")

_GAP_REASONS = {
    "late": "has no State of this model; ingest its deposit",
    "unresolved": "is a transcript's `parent`, and no one State fits it yet; ingest or name it",
    "unrecorded": "is a reply with no request id; add one to the transcript",
    "ambiguous": "fits several requests; give the full request id in the transcript",
    "cycle": "would close a cycle; unlink the edge that is wrong",
    "model": "belongs to another model",
    "exported": "was a gap in the store that exported it; ingest the transcript or a newer export",
}


def refresh(storage: Storage, ids: Iterable[str]) -> None:
    """Recompute these States' ancestry, and their descendants' for as far as anything changes.

    Call it inside the write that changed their edges.
    """
    queue = deque(dict.fromkeys(ids))
    queued = set(queue)
    while queue:
        state_id = queue.popleft()
        queued.remove(state_id)
        if storage.edges.set_ancestry(state_id, _from_parents(storage, state_id)):
            children = set(storage.edges.neighbors(state_id, "down")) - queued
            queue.extend(children)
            queued |= children


def explain_gap(storage: Storage, edge: EdgeRow, direction: Direction) -> Gap:
    """Describe an edge that leads to no State, and say what would mend it."""
    near, far = edge.ends(direction)
    if edge.gap:
        reason = _GAP_REASONS[edge.gap]
    elif removed := storage.states.tombstones([far]):
        called = f" (it was {removed[0].name})" if removed[0].name else ""
        reason = f"was removed{called}; ingest its file with --restore, or repeat its `add`"
    else:
        reason = "has not arrived; ingest it"
    relation: Literal["parent", "child"] = "parent" if direction == "up" else "child"
    return Gap(state=near, missing=far, relation=relation, reason=reason)


def late_reply_gaps(storage: Storage, states: Iterable[str]) -> list[Gap]:
    """Return a gap for each reply that follows one of these States and has no State of its own."""
    return [
        Gap(
            state=before,
            missing=storage.turns.label(reply),
            relation="child",
            reason="has no State at this layer of this model; ingest its deposit",
        )
        for before, reply in storage.turns.replies_without_state_after(states)
    ]


def _from_parents(storage: Storage, state_id: str) -> Ancestry:
    parents = set(storage.edges.parent_ancestries(state_id))
    if not parents:
        # A root mark counts only here: a State with a recorded parent is never a root.
        return "root" if storage.edges.is_marked_root(state_id) else "unknown"
    if parents & {None, "broken"}:
        return "broken"
    return "recorded" if parents <= set(COMPLETE) else "partial"
