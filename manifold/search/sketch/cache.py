"""A space's sketch on disk: topped up as rows arrive, and fitted anew each time they double.

A refit runs in a thread while queries go on with the old sketch. It appends as it goes, so a
process that ends early leaves work that the next one continues.
"""

import logging
import threading
from pathlib import Path

import numpy as np

from manifold.errors import ManifoldError
from manifold.search.rows import RowSnapshot, map_ahead
from manifold.search.sketch import encoding, pruning
from manifold.search.sketch.encoding import Basis, Sketch
from manifold.storage.column_cache import ColumnCache

_log = logging.getLogger("manifold")
_CHUNK_VALUES = 2**22
_CHUNKS_IN_A_STEP = 16


class _SketchFiles:
    """The sketch that was fitted when the space had about 2^level rows. Not thread-safe."""

    def __init__(self, folder: Path, level: int, rows: RowSnapshot) -> None:
        self.level = level
        self.generation = rows.generation
        self.columns = ColumnCache(
            folder / f"sketch-{level}",
            encoding.shapes(rows.width),
            recipe=f"sketch 1 of {rows.generation}",
            hot=encoding.hot(rows.width),
        )
        self.sketch: Sketch | None = None

    def lacks(self, rows: RowSnapshot) -> int:
        return len(rows.live) - len(self.columns["along"])

    def load(self) -> "_SketchFiles":
        with self.columns.editing():
            self.sketch = None
            return self

    def advance(self, rows: RowSnapshot) -> bool:
        """Do one bounded step of the work that `rows` calls for, and say whether more is left."""
        with self.columns.editing():
            if not len(self.columns["axis"]):
                self.columns.append(vars(Basis.fit(rows)))
            frame, size = Sketch.of(self.columns).frame, max(1, _CHUNK_VALUES // rows.width)
            due = np.arange(len(self.columns["along"]), len(rows.live))[: size * _CHUNKS_IN_A_STEP]
            chunks = (due[start : start + size] for start in range(0, len(due), size))
            for encoded in map_ahead(lambda numbers: encoding.encode(rows, numbers, frame), chunks):
                self.columns.append(encoded, expected=len(rows.live))
            self.sketch = Sketch.of(self.columns)
        return self.lacks(rows) > 0


class SketchCache:
    """One caller at a time; its own refit thread is the only other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._edition: _SketchFiles | None = None
        self._refit: threading.Thread | None = None
        self._refitted: _SketchFiles | None = None
        self._closed = False

    def sketch(self, rows: RowSnapshot, *, wait: bool) -> Sketch | None:
        """A sketch that covers `rows`. If there is none to top up, `wait` builds one now."""
        level = len(rows.live).bit_length()
        edition = self._edition = self._best_edition(rows)
        if edition is None or edition.lacks(rows) > len(rows.live) // 2:
            if not wait or self._is_refitting():
                self._start_refit(level, rows)
                return None
            edition = self._edition = _SketchFiles(self._folder, level, rows)
        if edition.sketch is None or edition.lacks(rows) > 0:
            while edition.advance(rows):
                pass
            ColumnCache.discard(self._folder / f"sketch-{older}" for older in range(edition.level))
        if edition.level < level:
            self._start_refit(level, rows)
        return edition.sketch

    def close(self) -> None:
        self._closed = True
        if self._refit is not None:
            self._refit.join()

    def _best_edition(self, rows: RowSnapshot) -> _SketchFiles | None:
        if self._refitted is not None:
            self._edition, self._refitted = self._refitted, None
            self._edition.sketch = None  # so that it is topped up, and the older ones go
        held = self._edition
        if held is not None and held.generation == rows.generation:
            usable = held.columns.is_unchanged() or held.load().lacks(rows) <= len(rows.live) // 2
            if usable:
                return held
        levels = range(len(rows.live).bit_length() + 1, 0, -1)
        editions = [_SketchFiles(self._folder, level, rows) for level in levels]
        fullest = max(editions, key=lambda edition: edition.columns.claimed_rows("along"))
        # A refit that is under way holds its edition's lock, and no query should wait for that.
        if self._is_refitting() or not fullest.columns.claimed_rows("along"):
            return None
        return fullest.load()

    def _is_refitting(self) -> bool:
        return self._refit is not None and self._refit.is_alive()

    def _start_refit(self, level: int, rows: RowSnapshot) -> None:
        def refit() -> None:
            edition = _SketchFiles(self._folder, level, rows)
            try:
                while edition.advance(rows):
                    if self._closed or not threading.main_thread().is_alive():
                        return
                pruning.warm_up(Sketch.of(edition.columns), rows)
                self._refitted = edition
            except (OSError, ManifoldError) as error:
                self._closed = True
                _log.warning("The search sketch in %s was not refitted: %s", self._folder, error)

        if not (self._closed or self._refitted or self._is_refitting()):
            self._refit = threading.Thread(target=refit, name="manifold-refit")
            self._refit.start()
