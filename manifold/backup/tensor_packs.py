"""Tensor packs: build one, read one, and salvage single tensors from a backup's packs.

A pack is a line of JSON that lists its tensors, followed by their raw bytes. No store format
changes that, so snapshots of different formats share their packs.

Lance's own files are not sent, since each optimize would then upload a table again.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from manifold.backup.manifest import TensorPack, sha256
from manifold.storage import Storage
from manifold.storage.catalog.tensor_locations import TensorLocation

FIRST_BYTES = b'[["'
"""How every tensor pack begins, and no pack of the catalog does."""

# Each entry is matched alone, since a JSON parser would give up the whole listing for one bad byte.
_ENTRY = re.compile(rb'\["([0-9a-f]{32})","\w+",\d+,\d+,(\d{1,12})\]')


class PackRequest(NamedTuple):
    """The tensors that are wanted from a pack. `pack` is None if no manifest lists one for them."""

    pack: TensorPack | None
    locations: list[TensorLocation]


def pack(
    locations: Sequence[TensorLocation], contents: Sequence[bytes]
) -> tuple[TensorPack, bytes]:
    """Build a pack. The same States always make the same one, which is how a push resumes."""
    data = b"".join([_listing(locations), *contents])
    first, last = locations[0], locations[-1]
    where = {"model": first.model, "first_seq": first.seq, "last_seq": last.seq}
    return TensorPack(sha256=sha256(data), size=len(data), **where), data


def holds_only(pack: TensorPack, locations: Sequence[TensorLocation]) -> bool:
    """Tell by its size whether a pack that holds these tensors holds no other."""
    needed = len(_listing(locations)) + sum(each.size for each in locations)
    return pack.size - needed < 32  # A pack's tail is shorter than an id.


def listed_ids(data: bytes) -> list[str]:
    """Return the ids in a pack's listing."""
    return list(_read_listing(data)[0])


def extract(
    data: bytes, size: int, locations: Iterable[TensorLocation]
) -> Iterator[tuple[TensorLocation, bytes]]:
    """Yield those of these tensors that match their hashes, from a pack that may be damaged.

    A damaged entry in the listing misplaces all that follow it. So a tensor is looked for by
    counting from the pack's start, by counting back from its end at `size`, and right after the
    one before it.
    """
    offsets, end = _read_listing(data)
    after_last = data.find(b"\n") + 1
    for location in locations:
        listed, length = offsets.get(location.id), location.size
        starts = [after_last] if listed is None else [listed, listed + size - end, after_last]
        after_last = starts[0] + length
        for start in starts:
            if location.matches(tensor := data[start : start + length]):
                yield location, tensor
                after_last = start + length
                break


def match_with_packs(
    packs: Iterable[TensorPack], model: int, wanted: Iterable[TensorLocation]
) -> Iterator[PackRequest]:
    """Group a model's tensors by their packs. Both must come in the order of their seqs."""
    remaining = (pack for pack in packs if pack.model == model)
    ahead, request = next(remaining, None), PackRequest(None, [])
    for location in wanted:
        while ahead and ahead.last_seq < location.seq:
            ahead = next(remaining, None)
        holder = ahead if ahead and ahead.first_seq <= location.seq else None
        if holder is not request.pack:
            if request.locations:
                yield request
            request = PackRequest(holder, [])
        request.locations.append(location)
    if request.locations:
        yield request


def salvage_tensors(
    storage: Storage, locations: Iterable[TensorLocation]
) -> Iterator[tuple[TensorLocation, bytes]]:
    """Yield those of these tensors that the store's backup has, each checked against its hash.

    A backup that is damaged elsewhere still gives up its whole tensors. With no backup, none come.
    """
    wanted = sorted(locations)
    if not wanted or not storage.revisions.remotes():
        return
    from manifold.backup.repository import Repository  # boto3 takes long to import.
    from manifold.backup.tensor_download import TensorDownloader

    repository = Repository.for_store(storage, None, None, tolerant=True)
    if (newest := repository.newest_readable()) is None:
        return
    downloader = TensorDownloader(repository, repository.tensor_packs(newest, wanted[0].seq - 1))
    for model in {location.model for location in wanted}:
        for fetched in downloader.download(model, [w for w in wanted if w.model == model]):
            yield from fetched
    for fetched in downloader.search_unlisted_packs():
        yield from fetched


def _listing(locations: Sequence[TensorLocation]) -> bytes:
    entries = [[each.id, each.dtype, each.rows, each.width, each.size] for each in locations]
    return json.dumps(entries, separators=(",", ":")).encode() + b"\n"


def _read_listing(data: bytes) -> tuple[dict[str, int], int]:
    """Return each tensor's offset by its id, and the end of the last, going by the listing."""
    offsets, offset = {}, data.find(b"\n") + 1
    for state_id, size in _ENTRY.findall(data, 0, offset or len(data)):
        offsets[state_id.decode()] = offset
        offset += int(size)
    return offsets, offset
