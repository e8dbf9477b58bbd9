"""Making and cutting edges. Everything here runs inside a write."""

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
    """A parent that is given by its full id may arrive later."""
    younger = refs.resolve(storage, child)
    parent_text = ref_text(parent)
    older = refs.lookup(storage, parent_text)
    if older is None and not _may_arrive(storage, parent_text):
        raise refs.not_found(storage, parent_text)
    edge = EdgeRow(younger.id, older.id if older else parent_text, kind)
    match obstacle(storage, edge):
        case "model" if older:
            raise Incompatible(
                f"{older} is from {older.model} and {younger} from {younger.model}, and lineage "
                "stays within a model. Link States of one model."
            )
        case "cycle":
            raise Conflict(
                f"That would make {younger} its own ancestor. Check the order (parent first), "
                "or unlink an edge between the two."
            )
    storage.edges.put(edge)
    ancestry.refresh(storage, [edge.child])
    return Edge(parent=edge.parent, child=edge.child, kind=kind)


def _may_arrive(storage: Storage, ref: str) -> bool:
    return bool(names.FULL_ID.fullmatch(ref)) and not storage.states.tombstones([ref])


def unlink(storage: Storage, parent: Ref, child: Ref) -> None:
    """Cut every edge between two States. The parent may be one that is missing."""
    younger, text = refs.resolve(storage, child), ref_text(parent)
    incoming = storage.edges.into(younger.id)
    edges = [edge for edge in incoming if edge.parent == text]
    if not edges:
        older = refs.lookup(storage, text)
        meant = [older.id] if older else [t.id for t in storage.states.tombstones_by_ref(text)]
        edges = [edge for edge in incoming if edge.parent in meant]
    if not edges:
        parents = ", ".join(edge.parent for edge in incoming) or "none"
        raise NotFound(
            f"{validation.quoted(text)} is not a parent of {younger}. Its parents are: {parents}."
        )
    for edge in edges:
        storage.edges.cut(edge)
    freed = [
        edge.child for edge in storage.edges.in_a_cycle() if record_edge(storage, edge) is None
    ]
    ancestry.refresh(storage, [younger.id, *freed])


def declare_root(storage: Storage, ref: Ref) -> None:
    state = refs.resolve(storage, ref)
    if parents := [edge.parent for edge in storage.edges.into(state.id)]:
        raise Conflict(
            f"{state} has a recorded parent ({', '.join(parents)}), so it is not a root. "
            "If the record is wrong, unlink the parent first."
        )
    storage.edges.mark_root(state.id, "declared")
    ancestry.refresh(storage, [state.id])


def record_edge(storage: Storage, edge: EdgeRow) -> GapCode | None:
    """Store an edge that nobody is there to refuse. One that cannot stand is stored as a gap."""
    gap = obstacle(storage, edge)
    storage.edges.put(edge._replace(gap=gap))
    return gap


def obstacle(storage: Storage, edge: EdgeRow) -> GapCode | None:
    if edge.kind != "mapped" and storage.edges.crosses_models(edge):
        return "model"
    return "cycle" if _descends(storage, edge.parent, edge.child) else None


def _descends(storage: Storage, node: str, ancestor: str) -> bool:
    """Search from both ends in turn, so that growing a long chain at either end stays cheap.

    Removed and awaited States are passed through, since they may yet come back.
    """
    seen: dict[Direction, set[str]] = {"up": {node}, "down": {ancestor}}
    frontier: dict[Direction, list[str]] = {"up": [node], "down": [ancestor]}
    side: Direction = "down"
    other: Direction = "up"
    while node != ancestor and frontier[side] and frontier[other]:
        fresh = set(storage.edges.next_to(frontier[side].pop(), side)) - seen[side]
        if not fresh.isdisjoint(seen[other]):
            return True
        seen[side] |= fresh
        frontier[side].extend(fresh)
        side, other = other, side
    return node == ancestor
