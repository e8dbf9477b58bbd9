"""Keeping lineage true as States arrive and leave. Everything here runs inside a write."""

from collections.abc import Collection, Sequence

from manifold.lineage import ancestry, links, mount_edges, turn_edges
from manifold.schemas import names
from manifold.schemas.states import Draft
from manifold.storage import Storage


def arrived(storage: Storage, drafts: Sequence[Draft], revived: Collection[str]) -> None:
    """Close the gaps that these States fill, and give them the parents that were waiting."""
    edges = storage.edges.out_of(draft.id for draft in drafts)
    edges += [edge for state_id in revived for edge in storage.edges.into(state_id)]
    for edge in edges:
        if edge.gap in (None, "model"):
            links.record(storage, edge)  # Only now can its two models be compared.
    ancestry.refresh(storage, [*revived, *(edge.child for edge in edges)])
    requests = {draft.request_id for draft in drafts if draft.request_id}
    spellings = {spelling for request in requests for spelling in names.spellings(request)}
    mount_edges.relink(storage, spellings)
    turn_edges.relink_around(storage, spellings)
    turn_edges.resolve_branches(storage)


def left(storage: Storage, ids: Sequence[str]) -> None:
    """The edges stay, so the children become `broken` and never roots."""
    ancestry.refresh(storage, [edge.child for edge in storage.edges.out_of(ids)])
