"""A space's sketch on disk: topped up as rows arrive, and fitted anew each time they double.

A refit runs in a thread while queries go on with the old sketch. It appends as it goes, so a
process that ends early leaves work that the next one continues.
"""

import logging
import threading
from pathlib import Path

import numpy as np

from manifold.schemas.errors import ManifoldError
from manifold.search.pipeline import ahead
from manifold.search.rows import Rows
from manifold.search.sketch import pruning, tiers
from manifold.search.sketch.basis import Basis
from manifold.search.sketch.tiers import Sketch
from manifold.storage.columns import Columns

_log = logging.getLogger("manifold")
_CHUNK_VALUES = 2**22
_CHUNKS_IN_A_STEP = 16


class _Edition:
    """The sketch that was fitted when the space had about 2^level rows. Not thread-safe."""

    def __init__(self, folder: Path, level: int, rows: Rows) -> None:
        self.level = level
        self.generation = rows.generation
        self.columns = Columns(
            folder / f"sketch-{level}",
            tiers.shapes(rows.width),
            recipe=f"sketch 1 of {rows.generation}",
            hot=tiers.hot(rows.width),
        )
        self.sketch: Sketch | None = None

    def lacks(self, rows: Rows) -> int:
        return len(rows.live) - len(self.columns["along"])

    def load(self) -> "_Edition":
        with self.columns.editing():
            self.sketch = None
            return self

    def advance(self, rows: Rows) -> bool:
        """Do one bounded step of the work that `rows` calls for, and say whether more is left."""
        with self.columns.editing():
            if not len(self.columns["axis"]):
                self.columns.append(vars(Basis.fit(rows)))
            frame, size = Sketch.of(self.columns).frame, max(1, _CHUNK_VALUES // rows.width)
            due = np.arange(len(self.columns["along"]), len(rows.live))[: size * _CHUNKS_IN_A_STEP]
            chunks = (due[start : start + size] for start in range(0, len(due), size))
            for encoded in ahead(lambda numbers: tiers.encode(rows, numbers, frame), chunks):
                self.columns.append(encoded, expected=len(rows.live))
            self.sketch = Sketch.of(self.columns)
        return self.lacks(rows) > 0


class Keeper:
    """One caller at a time; its own refit thread is the only other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._edition: _Edition | None = None
        self._refit: threading.Thread | None = None
        self._refitted: _Edition | None = None
        self._closed = False

    def sketch(self, rows: Rows, *, wait: bool) -> Sketch | None:
        """A sketch that covers `rows`. If there is none to top up, `wait` builds one now."""
        level = len(rows.live).bit_length()
        edition = self._edition = self._best_edition(rows)
        if edition is None or edition.lacks(rows) > len(rows.live) // 2:
            if not wait or self._is_refitting():
                self._start_refit(level, rows)
                return None
            edition = self._edition = _Edition(self._folder, level, rows)
        if edition.sketch is None or edition.lacks(rows) > 0:
            while edition.advance(rows):
                pass
            Columns.discard(self._folder / f"sketch-{older}" for older in range(edition.level))
        if edition.level < level:
            self._start_refit(level, rows)
        return edition.sketch

    def close(self) -> None:
        self._closed = True
        if self._refit is not None:
            self._refit.join()

    def _best_edition(self, rows: Rows) -> _Edition | None:
        if self._refitted is not None:
            self._edition, self._refitted = self._refitted, None
            self._edition.sketch = None  # so that it is topped up, and the older ones go
        held = self._edition
        if held is not None and held.generation == rows.generation:
            usable = held.columns.is_untouched() or held.load().lacks(rows) <= len(rows.live) // 2
            if usable:
                return held
        levels = range(len(rows.live).bit_length() + 1, 0, -1)
        editions = [_Edition(self._folder, level, rows) for level in levels]
        fullest = max(editions, key=lambda edition: edition.columns.claimed_rows("along"))
        # A refit that is under way holds its edition's lock, and no query should wait for that.
        if self._is_refitting() or not fullest.columns.claimed_rows("along"):
            return None
        return fullest.load()

    def _is_refitting(self) -> bool:
        return self._refit is not None and self._refit.is_alive()

    def _start_refit(self, level: int, rows: Rows) -> None:
        def refit() -> None:
            edition = _Edition(self._folder, level, rows)
            try:
                while edition.advance(rows):
                    if self._closed or not threading.main_thread().is_alive():
                        return
                pruning.rehearse(Sketch.of(edition.columns), rows)
                self._refitted = edition
            except (OSError, ManifoldError) as error:
                self._closed = True
                _log.warning("The search sketch in %s was not refitted: %s", self._folder, error)

        if not (self._closed or self._refitted or self._is_refitting()):
            self._refit = threading.Thread(target=refit, name="manifold-refit")
            self._refit.start()
