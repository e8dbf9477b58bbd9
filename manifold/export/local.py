"""Read what an export needs from a local store. A remote store fetches the same over HTTP."""

from collections.abc import Sequence

from manifold.codecs import sigcap
from manifold.schemas.exports import ExportedLineage, Place
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs
from manifold.storage.storage import removed_error


def read_tensors(storage: Storage, states: Sequence[State]) -> list[Array]:
    """Read these States' tensors from one snapshot of the store."""
    return storage.read_tensors(lambda: list(storage.tensors([state.id for state in states])))


def read_places(storage: Storage, states: Sequence[State]) -> list[Place]:
    """Look up where each State's rows came from."""
    details, found = storage.states.details(state.id for state in states), []
    for state in states:
        if state.id not in details:
            raise removed_error(str(state))
        _, metadata, tokens = details[state.id]
        ids = None if tokens is None else tokens.tolist()
        found.append(Place(key=metadata.get("key"), place=metadata.get("place"), token_ids=ids))
    return found


def read_deposit(storage: Storage, state: State) -> bytes:
    """Encode a State as a sigcap file, with its current name and lineage."""

    def encode() -> bytes:
        current = refs.resolve(storage, state)
        return sigcap.encode(current, storage.payload(current), _exported_lineage(storage, current))

    return storage.read_tensors(encode)


def _exported_lineage(storage: Storage, state: State) -> ExportedLineage:
    parents: dict[EdgeKind, list[str]] = {}
    gaps = []
    for edge in storage.edges.into(state.id):
        if edge.gap in (None, "cycle", "model"):  # The next store judges those two for itself.
            parents.setdefault(edge.kind, []).append(edge.parent)
        else:
            gaps.append(edge.parent)
    root = storage.edges.root_kind(state.id) if state.ancestry == "root" else None
    return ExportedLineage(id=state.id, name=state.name, root=root, parents=parents, gaps=gaps)
