"""The one path by which States enter the store. Everything here runs inside a write."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from manifold.lineage import changes
from manifold.schemas.states import Draft
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow


def store(storage: Storage, admitted: Iterable[tuple[ModelRow, Draft]]) -> None:
    """Store drafts that are not in the store. Any that were removed come back."""
    by_model: defaultdict[int, list[Draft]] = defaultdict(list)
    for model, draft in admitted:
        by_model[model.key].append(draft)
    for key, drafts in by_model.items():
        _store(storage, storage.models.by_key(key), drafts)


def _store(storage: Storage, model: ModelRow, drafts: Sequence[Draft]) -> None:
    revived = storage.states.tombstones(draft.id for draft in drafts)
    storage.states.drop_tombstones(tombstone.id for tombstone in revived)
    storage.append(model, drafts)
    for tombstone in revived:
        if tombstone.name and not storage.states.by_name(tombstone.name):
            storage.states.set_name(tombstone.id, tombstone.name)
    changes.arrived(storage, drafts, [tombstone.id for tombstone in revived])
