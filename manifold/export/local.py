"""What a local store hands to an export. A remote one fetches the same over HTTP."""

from collections.abc import Sequence

from manifold.codecs import sigcap
from manifold.schemas.exports import Heritage
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.schemas.words import EdgeKind
from manifold.storage import Storage, refs


def tensors(storage: Storage, states: Sequence[State]) -> list[Array]:
    return storage.read_tensors(lambda: list(storage.tensors([state.id for state in states])))


def deposit(storage: Storage, state: State) -> bytes:
    """The sigcap file of a State, with its name and lineage as they are now."""

    def encode() -> bytes:
        current = refs.resolve(storage, state)
        return sigcap.encode(current, storage.payload(current), _heritage(storage, current))

    return storage.read_tensors(encode)


def _heritage(storage: Storage, state: State) -> Heritage:
    parents: dict[EdgeKind, list[str]] = {}
    gaps = []
    for edge in storage.edges.into(state.id):
        if edge.gap in (None, "cycle", "model"):  # The next store judges those two for itself.
            parents.setdefault(edge.kind, []).append(edge.parent)
        else:
            gaps.append(edge.parent)
    root = storage.edges.root_kind(state.id) if state.ancestry == "root" else None
    return Heritage(id=state.id, name=state.name, root=root, parents=parents, gaps=gaps)
