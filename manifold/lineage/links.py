"""Add and cut lineage edges, and declare roots. Call all of these inside a write."""

from collections.abc import Iterable

from manifold import validation
from manifold.errors import Conflict, Incompatible, NotFound
from manifold.lineage import ancestry
from manifold.schemas import names
from manifold.schemas.lineage import Edge
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import Ref, ref_text
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import Direction, EdgeRow, GapCode


def link(storage: Storage, parent: Ref, child: Ref, kind: EdgeKind = "declared") -> Edge:
    """Add an edge that the user asked for. A parent given by its full id may arrive later.

    Raises NotFound if that id is a stored State's with a typo, Incompatible if the edge joins two
    models, and Conflict if it would close a cycle.
    """
    child_state = refs.resolve(storage, child)
    parent_text = ref_text(parent)
    parent_state = refs.lookup(storage, parent_text)
    if parent_state is None and not _may_arrive(storage, parent_text):
        raise refs.not_found(storage, parent_text)
    edge = EdgeRow(child_state.id, parent_state.id if parent_state else parent_text, kind)
    match _gap_code(storage, edge):
        case "model" if parent_state:
            raise Incompatible(
                f"{parent_state} is from {parent_state.model} and {child_state} from "
                f"{child_state.model}, and lineage stays within a model. Link States of one model."
            )
        case "cycle":
            raise Conflict(
                f"That would make {child_state} its own ancestor. Check the order (parent "
                "first), or unlink an edge between the two."
            )
    storage.edges.put(edge)
    ancestry.refresh(storage, [edge.child])
    return Edge(parent=edge.parent, child=edge.child, kind=kind)


def missing_parent_warnings(storage: Storage, edges: Iterable[tuple[str, str]]) -> list[str]:
    """Return a warning for each of these (parent id, child id) whose parent is not stored."""
    listed = list(dict.fromkeys(edges))
    present = storage.states.present(parent for parent, _ in listed)
    return [
        f"No State in this store has the id {parent}. With it as a parent, {child[:8]} and its "
        "descendants have `broken` ancestry until it arrives or is unlinked."
        for parent, child in listed
        if parent not in present
    ]


def unlink(storage: Storage, parent: Ref, child: Ref) -> None:
    """Cut every edge between two States for good. The parent may be one that is missing."""
    child_state, text = refs.resolve(storage, child), ref_text(parent)
    incoming = storage.edges.into(child_state.id)
    edges = [edge for edge in incoming if edge.parent == text]
    if not edges:
        parent_state = refs.lookup(storage, text)
        parent_ids = (
            [parent_state.id]
            if parent_state
            else [t.id for t in storage.states.tombstones_by_ref(text)]
        )
        edges = [edge for edge in incoming if edge.parent in parent_ids]
    if not edges:
        parents = ", ".join(edge.parent for edge in incoming) or "none"
        raise NotFound(
            f"{validation.quoted(text)} is not a parent of {child_state}. "
            f"Its parents are: {parents}."
        )
    for edge in edges:
        storage.edges.cut(edge)
    freed = [
        edge.child for edge in storage.edges.cycle_gaps() if record_edge(storage, edge) is None
    ]
    ancestry.refresh(storage, [child_state.id, *freed])


def declare_root(storage: Storage, ref: Ref) -> None:
    """Record that a State has no parents. Raises Conflict if it has one."""
    state = refs.resolve(storage, ref)
    if parents := [edge.parent for edge in storage.edges.into(state.id)]:
        raise Conflict(
            f"{state} has a recorded parent ({', '.join(parents)}), so it is not a root. "
            "If the record is wrong, unlink the parent first."
        )
    storage.edges.mark_root(state.id, "declared")
    ancestry.refresh(storage, [state.id])


def record_edge(storage: Storage, edge: EdgeRow) -> GapCode | None:
    """Store an edge without raising: one that `link` would refuse is stored as a gap.

    Returns the gap's code, if there is one. The caller refreshes the child's ancestry.
    """
    gap = _gap_code(storage, edge)
    storage.edges.put(edge._replace(gap=gap))
    return gap


def _may_arrive(storage: Storage, ref: str) -> bool:
    is_unheard_of = names.FULL_ID.fullmatch(ref) and not storage.states.tombstones([ref])
    return bool(is_unheard_of) and not refs.similar_ids(storage, ref)


def _gap_code(storage: Storage, edge: EdgeRow) -> GapCode | None:
    """Return why an edge cannot be followed, or None if it can."""
    if edge.kind != "mapped" and storage.edges.crosses_models(edge):
        return "model"
    return "cycle" if _descends_from(storage, edge.parent, edge.child) else None


def _descends_from(storage: Storage, node: str, ancestor: str) -> bool:
    """Return whether `node` is `ancestor` or one of its descendants.

    The search alternates between both ends, so that growing a long chain at either end stays cheap.
    It passes through removed and awaited States, since they may yet be stored.
    """
    seen: dict[Direction, set[str]] = {"up": {node}, "down": {ancestor}}
    frontier: dict[Direction, list[str]] = {"up": [node], "down": [ancestor]}
    side: Direction = "down"
    other: Direction = "up"
    while node != ancestor and frontier[side] and frontier[other]:
        fresh = set(storage.edges.neighbors(frontier[side].pop(), side)) - seen[side]
        if not fresh.isdisjoint(seen[other]):
            return True
        seen[side] |= fresh
        frontier[side].extend(fresh)
        side, other = other, side
    return node == ancestor
