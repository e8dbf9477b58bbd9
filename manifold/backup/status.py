"""Report what is not yet backed up, from the store's own records and without the network."""

from manifold.schemas.backup import Status
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.catalog.revisions import Remote


def status(storage: Storage) -> Status:
    """Compare the store with the last snapshot that it pushed or pulled."""
    revisions = storage.revisions
    with storage.read():
        remote = next(iter(revisions.remotes()), Remote("", None))
        new_states, new_turns = revisions.added_since(remote.last_seq, remote.last_turn)
        is_current = remote.revision is not None and remote.revision == revisions.current()
        is_damaged = transfer_status.is_damaged(storage.root, remote.url)
        pulled = revisions.partial_pull()
        return Status(
            url=remote.url or None,
            snapshot=remote.snapshot,
            backed_up=is_current and not is_damaged,
            damaged=is_damaged,
            lost=pulled.lost if pulled and pulled.url == remote.url else [],
            states=storage.states.count(),
            new_states=new_states,
            new_turns=new_turns,
            spooled=snapshot_export.count_spooled(storage),
            **dict(transfer_status.last_contact(storage.root)),
        )
