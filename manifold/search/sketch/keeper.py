"""A space's sketch on disk: topped up as rows arrive, and fitted anew each time they double.

A refit runs in a thread while queries go on with the old sketch. It appends as it goes, so a
process that ends early leaves work that the next one continues.
"""

import logging
import threading
from pathlib import Path

import numpy as np

from manifold.schemas.errors import ManifoldError
from manifold.search.rows import Rows
from manifold.search.sketch import pruning, tiers
from manifold.search.sketch.basis import Basis
from manifold.search.sketch.tiers import Sketch
from manifold.storage.columns import Columns

_log = logging.getLogger("manifold")
_STEP_VALUES = 2**23


class _Edition:
    """The sketch that was fitted when the space had about 2^level rows. Not thread-safe."""

    def __init__(self, folder: Path, level: int, rows: Rows) -> None:
        self.level = level
        self.generation = rows.generation
        recipe = f"sketch 1 of {rows.generation}"
        self.columns = Columns(folder / f"sketch-{level}", tiers.shapes(rows.width), recipe)
        self.sketch: Sketch | None = None

    def lacks(self, rows: Rows) -> int:
        return len(rows.live) - len(self.columns["along"])

    def load(self) -> "_Edition":
        with self.columns.editing():
            return self

    def advance(self, rows: Rows) -> bool:
        """Do one bounded step of the work that `rows` calls for, and say whether more is left."""
        with self.columns.editing():
            if not len(self.columns["axis"]):
                self.columns.append(**vars(Basis.fit(rows)))
            done = len(self.columns["along"])
            step = max(1, _STEP_VALUES // rows.width)
            if len(numbers := np.arange(done, min(done + step, len(rows.live)))):
                self.columns.append(**tiers.encode(rows, numbers, Sketch.of(self.columns).frame))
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
        if held and held.generation == rows.generation and held.columns.is_untouched():
            return held
        if held and held.generation == rows.generation and held.load().lacks(rows) <= 0:
            held.sketch = None
            return held
        if self._is_refitting():
            return None  # It holds the lock of the edition that would be found.
        on_disk = [
            _Edition(self._folder, level, rows).load()
            for level in range(len(rows.live).bit_length() + 1, 0, -1)
            if Columns.exists(self._folder / f"sketch-{level}")
        ]
        return min(on_disk, key=lambda edition: max(0, edition.lacks(rows)), default=None)

    def _is_refitting(self) -> bool:
        return self._refit is not None and self._refit.is_alive()

    def _start_refit(self, level: int, rows: Rows) -> None:
        def refit() -> None:
            edition = _Edition(self._folder, level, rows)
            try:
                while edition.advance(rows):
                    if self._closed or not threading.main_thread().is_alive():
                        return
                pruning.rehearse(Sketch.of(edition.columns))
                self._refitted = edition
            except (OSError, ManifoldError) as error:
                self._closed = True
                _log.warning("The search sketch in %s was not refitted: %s", self._folder, error)

        if not (self._closed or self._refitted or self._is_refitting()):
            self._refit = threading.Thread(target=refit, name="manifold-refit")
            self._refit.start()
