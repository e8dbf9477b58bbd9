"""Search bytes for any number of needles in one pass.

As a script, it reads hex strings as JSON and prints the files under a folder that hold any of them.
It imports nothing of Manifold's, so that it starts quickly.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Key = TypeVar("Key")

_WORD = 8
_SLOT_BITS = 22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_BYTES = 8 * 2**20


class Needles:
    """Byte strings to search for.

    Wherever a needle of 15 bytes or more lies, it covers an aligned 8-byte word. So each word of
    the data is looked up among the eight that each needle could give, and only hits are compared.
    """

    def __init__(self, needles: Iterable[bytes]) -> None:
        distinct = set(needles)
        self._longest = max(map(len, distinct), default=0)
        self._short = [needle for needle in distinct if len(needle) < 2 * _WORD - 1]
        self._by_word: defaultdict[int, list[tuple[bytes, int]]] = defaultdict(list)
        for needle in distinct.difference(self._short):
            middle = (len(needle) - 2 * _WORD + 1) // 2  # Sentences often begin and end alike.
            for start in range(middle, middle + _WORD):
                word = int.from_bytes(needle[start : start + _WORD], "little")
                self._by_word[word].append((needle, start))
        self._is_used = np.zeros(2**_SLOT_BITS, bool)
        self._is_used[_slots(np.array(list(self._by_word), np.uint64))] = True

    def __bool__(self) -> bool:
        return bool(self._longest)

    def in_file(self, path: Path) -> bool:
        """Return whether a file holds any of the needles. One that has just gone holds none."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            overlap = b""
            while block := file.read(_BLOCK_BYTES):
                if any(self._matches(data := overlap + block)):
                    return True
                overlap = data[-self._longest :]
        return False

    def in_rows(self, rows: Iterable[tuple[Key, bytes]]) -> dict[Key, set[bytes]]:
        """Return the needles that each (key, bytes) holds, for those that hold any."""
        found: defaultdict[Key, set[bytes]] = defaultdict(set)
        for batch in _batches(rows) if self else ():
            ends = np.cumsum([len(data) for _, data in batch])
            for offset, needle in self._matches(b"".join(data for _, data in batch)):
                row = ends.searchsorted(offset, "right")
                if offset + len(needle) <= ends[row]:
                    found[batch[row][0]].add(needle)
        return dict(found)

    def _matches(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the offset of each occurrence of a needle, and the needle."""
        words = np.frombuffer(data, "<u8", len(data) // _WORD)
        indexes = np.flatnonzero(self._is_used[_slots(words)])
        for index, word in zip(indexes.tolist(), words[indexes].tolist(), strict=True):
            for needle, start in self._by_word.get(word, ()):
                if (offset := index * _WORD - start) >= 0 and data.startswith(needle, offset):
                    yield offset, needle
        for needle in self._short:
            offset = -1
            while (offset := data.find(needle, offset + 1)) >= 0:
                yield offset, needle


def _slots(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return np.asarray(words * _MULTIPLIER >> np.uint64(64 - _SLOT_BITS))


def _batches(rows: Iterable[tuple[Key, bytes]]) -> Iterator[list[tuple[Key, bytes]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row[1])
        if size >= _BLOCK_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


if __name__ == "__main__":
    wanted = Needles(map(bytes.fromhex, json.load(sys.stdin)))
    paths = sorted(Path(sys.argv[1]).rglob("*"))
    json.dump([str(path) for path in paths if path.is_file() and wanted.in_file(path)], sys.stdout)
