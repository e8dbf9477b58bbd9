"""Single tensors out of the backup, to mend a store with."""

from collections.abc import Iterable, Iterator

from manifold.backup import tensor_packs
from manifold.schemas.errors import Damaged
from manifold.storage import Storage
from manifold.storage.catalog.holdings import Holding


def tensors(
    storage: Storage,
    holdings: Iterable[Holding],
    url: str | None = None,
    endpoint_url: str | None = None,
) -> Iterator[tuple[Holding, bytes]]:
    """Those that the backup has, each checked against its hash. Nothing if there is no backup.

    A pack that is damaged elsewhere still gives up the tensors that are whole.
    """
    wanted = list(holdings)
    if not wanted or (url is None and not storage.revisions.remotes()):
        return
    from manifold.backup.archive import Archive  # boto3 takes long to import.

    archive = Archive.of(storage, url, endpoint_url)
    if (newest := archive.newest()) is None:
        return
    for pack in archive.tensor_packs(newest, min(each.seq for each in wanted) - 1):
        seqs = range(pack.first_seq, pack.last_seq + 1)
        if not (here := [h for h in wanted if h.model == pack.model and h.seq in seqs]):
            continue
        try:
            contents = tensor_packs.unpack(archive.read_pack(pack.sha256, range(pack.size)))
        except Damaged:
            continue
        for holding in here:
            if holding.is_held_by(data := contents.get(holding.id, b"")):
                yield holding, data
