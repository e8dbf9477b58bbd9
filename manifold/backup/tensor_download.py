"""Download tensors from a backup's packs, and keep track of those that it cannot give."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from manifold.backup import tensor_packs
from manifold.backup.manifest import TensorPack
from manifold.backup.repository import Repository, grouped, parallel_map
from manifold.backup.tensor_packs import PackRequest
from manifold.schemas.backup import DamagedBackup
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.snapshot_catalog import FetchedTensors

_BYTES_PER_BATCH = 8 * 2**20
"""Small packs, such as pushes in the background leave, are read and stored together."""


class TensorDownloader:
    """Reads tensors out of `packs`, in batches of one model, each checked against its hash.

    Attributes:
        lost: The tensors that were wanted and have not been found, by their States' ids.
    """

    def __init__(self, repository: Repository, packs: list[TensorPack]) -> None:
        self._repository = repository
        self._packs = packs
        self.lost: dict[str, TensorLocation] = {}

    def download(self, model: int, wanted: Iterable[TensorLocation]) -> Iterator[FetchedTensors]:
        """Yield a model's tensors, which must be given in the order of their seqs."""
        return self.read(tensor_packs.match_with_packs(self._packs, model, wanted))

    def read(self, requests: Iterable[PackRequest]) -> Iterator[FetchedTensors]:
        """Yield the tensors that these requests ask for."""
        for group in grouped(requests, lambda r: r.pack.size if r.pack else 0, _BYTES_PER_BATCH):
            fetched = list(chain.from_iterable(parallel_map(self._read_pack, group)))
            found = {location.id for location, _ in fetched}
            self.lost |= {w.id: w for each in group for w in each.locations if w.id not in found}
            yield fetched

    def search_unlisted_packs(self) -> Iterator[FetchedTensors]:
        """Look for lost tensors in the packs that a damaged manifest may have listed."""
        if not (self.lost and self._repository.has_damaged_manifest):
            return
        known = {pack.sha256 for pack in self._packs}
        for name, listed in self._repository.list_packs().items():
            if self.lost and name not in known and self._holds_tensors(name):
                data = self._repository.read_whole_pack(name, listed.size)
                wanted = [self.lost[i] for i in tensor_packs.listed_ids(data) if i in self.lost]
                fetched = list(tensor_packs.extract(data, listed.size, wanted))
                for location, _ in fetched:
                    del self.lost[location.id]
                yield fetched

    def _read_pack(self, request: PackRequest) -> FetchedTensors:
        if (pack := request.pack) is None:
            return []
        data = self._repository.read_whole_pack(pack.sha256, pack.size)
        return list(tensor_packs.extract(data, pack.size, request.locations))

    def _holds_tensors(self, name: str) -> bool:
        with suppress(DamagedBackup):
            first = self._repository.read_pack(name, range(len(tensor_packs.FIRST_BYTES)))
            return first == tensor_packs.FIRST_BYTES
        return False
