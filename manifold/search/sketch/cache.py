"""Keep a space's sketch on disk: extend it as rows arrive, and refit it each time they double.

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
    """The files of the sketch fitted when the space had about 2^level rows. Not thread-safe."""

    def __init__(self, folder: Path, level: int, rows: RowSnapshot) -> None:
        self.level = level
        self.generation = rows.generation
        self.columns = ColumnCache(
            folder / f"sketch-{level}",
            encoding.column_shapes(rows.width),
            recipe=f"sketch 2 of {rows.generation}",
            hot=encoding.hot_columns(rows.width),
        )
        self.sketch: Sketch | None = None

    def missing_rows(self, rows: RowSnapshot) -> int:
        return len(rows.live) - len(self.columns["along"])

    def load(self) -> "_SketchFiles":
        """Open and verify the files, and forget the sketch that was read from them before."""
        with self.columns.editing():
            self.sketch = None
            return self

    def advance(self, rows: RowSnapshot) -> bool:
        """Encode a bounded number of the missing rows, and return whether any are left."""
        with self.columns.editing():
            if not len(self.columns["axis"]):
                self.columns.append(vars(Basis.fit(rows)))
            basis, size = Sketch.of(self.columns).basis, max(1, _CHUNK_VALUES // rows.width)
            missing = np.arange(len(self.columns["along"]), len(rows.live))
            pending = missing[: size * _CHUNKS_IN_A_STEP]
            chunks = (pending[start : start + size] for start in range(0, len(pending), size))
            for encoded in map_ahead(lambda numbers: encoding.encode(rows, numbers, basis), chunks):
                self.columns.append(encoded, expected=len(rows.live))
            self.sketch = Sketch.of(self.columns)
        return self.missing_rows(rows) > 0


class SketchCache:
    """One space's sketches. It takes one caller at a time, besides its own refit thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: _SketchFiles | None = None
        self._refit: threading.Thread | None = None
        self._refitted: _SketchFiles | None = None
        self._closed = False

    def sketch(self, rows: RowSnapshot, *, wait: bool) -> Sketch | None:
        """Return a sketch that covers `rows`, or None while one is being built in the background.

        Where there is no sketch to extend, `wait` builds one in the calling thread.
        """
        level = len(rows.live).bit_length()
        files = self._files = self._best_files(rows)
        if files is None or files.missing_rows(rows) > len(rows.live) // 2:
            if not wait or self._is_refitting():
                self._start_refit(level, rows)
                return None
            files = self._files = _SketchFiles(self._folder, level, rows)
        if files.sketch is None or files.missing_rows(rows) > 0:
            while files.advance(rows):
                pass
            ColumnCache.discard(self._folder / f"sketch-{older}" for older in range(files.level))
        if files.level < level:
            self._start_refit(level, rows)
        return files.sketch

    def close(self) -> None:
        """Stop the refit thread after its current step, and wait for it."""
        self._closed = True
        if self._refit is not None:
            self._refit.join()

    def _best_files(self, rows: RowSnapshot) -> _SketchFiles | None:
        """Pick a finished refit, else the files in use, else the fullest on disk."""
        if self._refitted is not None:
            self._files, self._refitted = self._refitted, None
            self._files.sketch = None  # so that it is extended, and the older files go
        held = self._files
        if held is not None and held.generation == rows.generation:
            usable = (
                held.columns.is_unchanged() or held.load().missing_rows(rows) <= len(rows.live) // 2
            )
            if usable:
                return held
        levels = range(len(rows.live).bit_length() + 1, 0, -1)
        on_disk = [_SketchFiles(self._folder, level, rows) for level in levels]
        fullest = max(on_disk, key=lambda files: files.columns.claimed_rows("along"))
        # A refit that is under way holds the lock of its files, and no query should wait for that.
        if self._is_refitting() or not fullest.columns.claimed_rows("along"):
            return None
        return fullest.load()

    def _is_refitting(self) -> bool:
        return self._refit is not None and self._refit.is_alive()

    def _start_refit(self, level: int, rows: RowSnapshot) -> None:
        def refit() -> None:
            files = _SketchFiles(self._folder, level, rows)
            try:
                while files.advance(rows):
                    if self._closed or not threading.main_thread().is_alive():
                        return
                pruning.warm_up(Sketch.of(files.columns), rows)
                self._refitted = files
            except (OSError, ManifoldError) as error:
                self._closed = True
                _log.warning("The search sketch in %s was not refitted: %s", self._folder, error)

        if not (self._closed or self._refitted or self._is_refitting()):
            self._refit = threading.Thread(target=refit, name="manifold-refit")
            self._refit.start()
