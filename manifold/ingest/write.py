"""The one path by which States enter the store. Everything here runs inside a write."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from manifold.lineage import edge_sync
from manifold.schemas.states import StateDraft
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow


def insert_states(storage: Storage, admitted: Iterable[tuple[ModelRow, StateDraft]]) -> None:
    """Store drafts that are not in the store. Any that were removed come back."""
    by_model: defaultdict[int, list[StateDraft]] = defaultdict(list)
    for model, draft in admitted:
        by_model[model.key].append(draft)
    for key, drafts in by_model.items():
        _store(storage, storage.models.by_key(key), drafts)


def _store(storage: Storage, model: ModelRow, drafts: Sequence[StateDraft]) -> None:
    revived = storage.states.tombstones(draft.id for draft in drafts)
    storage.states.drop_tombstones(tombstone.id for tombstone in revived)
    storage.append(model, drafts)
    for tombstone in revived:
        if tombstone.name and not storage.states.by_name(tombstone.name):
            storage.states.set_name(tombstone.id, tombstone.name)
    edge_sync.on_states_added(storage, drafts, [tombstone.id for tombstone in revived])
