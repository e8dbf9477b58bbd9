"""What a local store hands to an export. A remote one fetches the same over HTTP."""

from collections.abc import Sequence

from manifold.codecs import sigcap
from manifold.schemas.exports import ExportedLineage, Place
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs
from manifold.storage.storage import removed_error


def read_tensors(storage: Storage, states: Sequence[State]) -> list[Array]:
    return storage.read_tensors(lambda: list(storage.tensors([state.id for state in states])))


def read_places(storage: Storage, states: Sequence[State]) -> list[Place]:
    details, found = storage.states.details(state.id for state in states), []
    for state in states:
        if state.id not in details:
            raise removed_error(str(state))
        _, noted, tokens = details[state.id]
        ids = None if tokens is None else tokens.tolist()
        found.append(Place(key=noted.get("key"), place=noted.get("place"), token_ids=ids))
    return found


def read_deposit(storage: Storage, state: State) -> bytes:
    """The sigcap file of a State, with its name and lineage as they are now."""

    def encode() -> bytes:
        current = refs.resolve(storage, state)
        return sigcap.encode(current, storage.payload(current), _heritage(storage, current))

    return storage.read_tensors(encode)


def _heritage(storage: Storage, state: State) -> ExportedLineage:
    parents: dict[EdgeKind, list[str]] = {}
    gaps = []
    for edge in storage.edges.into(state.id):
        if edge.gap in (None, "cycle", "model"):  # The next store judges those two for itself.
            parents.setdefault(edge.kind, []).append(edge.parent)
        else:
            gaps.append(edge.parent)
    root = storage.edges.root_kind(state.id) if state.ancestry == "root" else None
    return ExportedLineage(id=state.id, name=state.name, root=root, parents=parents, gaps=gaps)
