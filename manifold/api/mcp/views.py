"""The views that are routes but no calls of a store, from either kind of store."""

from manifold.api.client import RemoteStore
from manifold.api.client.transport import state_path
from manifold.lineage.family import family as local_family
from manifold.schemas.responses import StateList
from manifold.schemas.states import Ref
from manifold.schemas.views import BoundTurns, Family
from manifold.storage import browse
from manifold.store import Store

AnyStore = Store | RemoteStore


def called(store: AnyStore, text: str, limit: int) -> StateList:
    if isinstance(store, RemoteStore):
        return store._call(StateList, "GET", "/v1/names", {"text": text, "limit": limit})
    return StateList(states=browse.find_by_name(store.storage, text, limit))


def family(store: AnyStore, ref: Ref, limit: int) -> Family:
    if isinstance(store, RemoteStore):
        return store._call(Family, "GET", state_path(ref, "/family"), {"limit": limit})
    return local_family(store.storage, ref, limit)


def turns(store: AnyStore, ref: Ref) -> BoundTurns:
    if isinstance(store, RemoteStore):
        return store._call(BoundTurns, "GET", state_path(ref, "/turns"))
    from manifold.propositions import stored

    return stored.turns_of_state(store.storage, ref)
