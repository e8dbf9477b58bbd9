"""Telling apart the requests of a client that chooses its ids, and so may repeat one.

Only the deposit has the suffix that makes such an id unique. An exchange is therefore pinned to its
deposit's full id as soon as that comes, and its id is not used again until it is.
"""

from collections.abc import Iterable, Mapping

from manifold.lineage import edge_sync
from manifold.schemas.exchanges import AWAITED, Recording
from manifold.storage import Storage


def is_held(storage: Storage, completion_id: str) -> bool:
    """Whether something goes by this id alone, so that a second use would be confused with it."""
    first = [f"{n}{completion_id}{prompt}" for n in ("", "0_") for prompt in ("", "-0")]
    spellings = first + [each + AWAITED for each in first]
    with storage.read():
        return bool(
            storage.turns.replies_for_requests(spellings)
            or storage.receipts.mounted_requests(spellings)
            or any(
                each.request_id in first for each in storage.turns.captured_states(completion_id)
            )
        )


def awaiting(recording: Recording) -> Recording:
    """Under ids that no State has, lest it be bound to an earlier use's States meanwhile."""
    return renamed(recording, {request: request + AWAITED for request in requests(recording)})


def requests(recording: Recording) -> list[str]:
    named = [exchange.request_id for exchange in recording.exchanges]
    named += [request for mount in recording.mounts for request in mount.request_ids]
    return list(dict.fromkeys(named))


def pin(storage: Storage, recording: Recording, full_ids: Mapping[str, str]) -> Recording:
    """Rename what is stored of the recording already, and return it under the new ids."""
    with storage.write():
        for old, new in full_ids.items():
            storage.exchanges.rename_request(old, new)
            storage.receipts.rename_request(old, new)
        _relink(storage, full_ids.values())
    return renamed(recording, full_ids)


def _relink(storage: Storage, full_ids: Iterable[str]) -> None:
    """Someone may have ingested the deposits first."""
    listed = list(full_ids)
    edge_sync.relink_mounts(storage, listed)
    edge_sync.relink_around(storage, listed)


def renamed(recording: Recording, new: Mapping[str, str]) -> Recording:
    exchanges = [
        e.model_copy(update={"request_id": new[e.request_id]}) for e in recording.exchanges
    ]
    mounts = [
        mount.model_copy(update={"request_ids": [new[request] for request in mount.request_ids]})
        for mount in recording.mounts
    ]
    return recording.model_copy(update={"exchanges": exchanges, "mounts": mounts})
