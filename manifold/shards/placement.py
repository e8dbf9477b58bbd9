"""Decide which shard downloads which of a backup's packs, and remember who holds each State.

A pack holds all of a model's layers and goes whole to one shard. So every space is loaded, and a
backup with fewer packs than shards leaves some idle.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from manifold.backup.manifest import TensorPack
from manifold.schemas.tensors import Array

NOWHERE = -1


class Download(NamedTuple):
    """A pack, and the seqs of the States that are wanted from it."""

    pack: TensorPack
    seqs: Array


class Placement:
    """The shard that holds each State. It takes one writer at a time, and any number of readers."""

    def __init__(self, shards: int) -> None:
        self._owners = np.zeros(0, np.int16)  # by seq
        self._last_seqs = [dict[int, int]() for _ in range(shards)]  # by model

    def reserve(self, last_seq: int) -> None:
        """Make room for the seqs up to this one."""
        if (more := last_seq + 1 - len(self._owners)) > 0:
            self._owners = np.pad(self._owners, (0, more), constant_values=NOWHERE)

    def owners(self, seqs: Array) -> Array:
        """Return each State's shard, or NOWHERE."""
        return np.asarray(self._owners[seqs])

    def held_except(self, seqs: Iterable[Array], last_seq: int) -> Array:
        """Return the seqs up to `last_seq` that some shard holds, but for these."""
        is_held = self._owners[: last_seq + 1] != NOWHERE
        for each in seqs:
            is_held[each] = False
        return np.flatnonzero(is_held)

    def assign(self, downloads: Iterable[Download]) -> list[list[Download]] | None:
        """Give each pack whole to the emptiest shard, and return what each is to download.

        A shard takes a model's States only in order of arrival. So a lost shard's packs go to its
        replacement, unless another shard has none that came later. Returns None if no shard can
        take one of the packs.
        """
        shards = range(len(self._last_seqs))
        sizes = np.bincount(self._owners + 1, minlength=len(shards) + 1)[1:]
        assigned: list[list[Download]] = [[] for _ in shards]
        for each in downloads:
            able = (n for n in shards if self._last_seqs[n].get(each.pack.model, 0) < each.seqs[0])
            if (shard := min(able, key=lambda n: sizes[n], default=None)) is None:
                return None
            assigned[shard].append(each)
            sizes[shard] += len(each.seqs)
        return assigned

    def add(self, shard: int, model: int, seqs: Array) -> None:
        self._owners[seqs] = shard
        self._last_seqs[shard][model] = int(seqs[-1])

    def remove(self, seqs: Array) -> None:
        self._owners[seqs] = NOWHERE

    def clear(self, shard: int) -> None:
        self._owners[self._owners == shard] = NOWHERE
        self._last_seqs[shard] = {}


def downloads(packs: Iterable[TensorPack], wanted: dict[int, Array]) -> Iterator[Download]:
    """Split each model's sorted seqs by pack. Those that no pack is listed for stay in `wanted`."""
    for pack in sorted(packs, key=lambda pack: (pack.model, pack.first_seq)):
        seqs = wanted.get(pack.model, np.zeros(0, np.int64))
        if count := np.searchsorted(seqs, pack.last_seq, side="right"):
            taken, wanted[pack.model] = np.split(seqs, [count])
            yield Download(pack, taken)
