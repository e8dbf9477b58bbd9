"""Remove the States that were captured before a time, and give their disk back."""

from collections import Counter
from collections.abc import Sequence

from manifold import validation
from manifold.lineage import edge_sync
from manifold.schemas.retention import Removal
from manifold.schemas.where import Where
from manifold.storage import Storage, pending_scrubs, refs
from manifold.validation import TimeLike

_NAMES_SHOWN = 10


def remove_until(
    storage: Storage,
    until: TimeLike,
    selection: Sequence[str] | None,
    where: Where,
    *,
    dry_run: bool,
) -> Removal:
    """Remove the unnamed States from before `until`, in one commit, and then scrub the files.

    If the scrub is cut off, the next call finishes it.
    """
    seconds = validation.unix_seconds(until, "until")
    if not dry_run:
        pending_scrubs.scrub_marked(storage)  # First too, as a selection may fit nothing by now.
    with storage.read() if dry_run else storage.write():
        among = None
        if selection is not None or where:
            among = refs.select_ids(storage, selection, where)
        old = storage.states.captured_before(seconds, among)
        ids = [state_id for state_id, is_spared in old if not is_spared]
        models = {model.key: model.name for model in storage.models.all()}
        counts, spaces, size = Counter[str](), set[int](), 0
        for batch in storage.tensor_locations.batches_of(ids):
            counts[models[batch[0].model]] += len(batch)
            spaces.update(each.space for each in batch)
            size += sum(4 * each.width + each.size * each.is_file for each in batch)
        broken = storage.edges.unbroken_descendants(ids)
        if not dry_run:
            pending_scrubs.mark(storage, spaces)
            storage.remove_unswept(ids, [storage.models.get(name) for name in counts])
            edge_sync.on_states_removed(storage, ids)
    if not dry_run:
        pending_scrubs.scrub_marked(storage)
    return Removal(
        states=len(ids),
        models=counts,
        tensor_bytes=size,
        spared=len(old) - len(ids),
        broken=len(broken),
        broken_names=sorted(filter(None, broken))[:_NAMES_SHOWN],
    )
