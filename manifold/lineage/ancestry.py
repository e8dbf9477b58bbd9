"""A State's ancestry, which follows from its parents' and is kept current as edges change."""

from collections import deque
from collections.abc import Iterable

from manifold.schemas.words import Ancestry
from manifold.storage import Storage

COMPLETE: tuple[Ancestry, ...] = ("root", "recorded")


def refresh(storage: Storage, ids: Iterable[str]) -> None:
    """Recompute these States, and their descendants for as far as anything changes."""
    queue = deque(dict.fromkeys(ids))
    waiting = set(queue)
    while queue:
        state_id = queue.popleft()
        waiting.remove(state_id)
        if storage.edges.set_ancestry(state_id, _ancestry(storage, state_id)):
            children = set(storage.edges.next_to(state_id, "down")) - waiting
            queue.extend(children)
            waiting |= children


def _ancestry(storage: Storage, state_id: str) -> Ancestry:
    parents = set(storage.edges.parent_ancestries(state_id))
    if not parents:
        # A root mark counts only here: a State with a recorded parent is never a root.
        return "root" if storage.edges.is_marked_root(state_id) else "unknown"
    if parents & {None, "broken"}:
        return "broken"
    return "recorded" if parents <= set(COMPLETE) else "partial"
