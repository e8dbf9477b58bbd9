"""Keep a space's sketch on disk: extend it as rows arrive, and refit it if they drift from it.

Rows are encoded outside every lock and appended in chunks. So no query waits for a build, and a
process that ends early leaves work that the next one continues.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search import rows as row_cache
from manifold.search.rows import RowSnapshot
from manifold.search.sketch import encoding
from manifold.search.sketch.encoding import Basis, Sketch
from manifold.storage.column_cache import ColumnCache, RowChecks

_CHUNK_VALUES = 2**22
_VALUES_FOR_A_LASTING_FIT = 2**26
_DRIFT_TOLERATED = 1.1


@dataclass(frozen=True, eq=False)
class CachedSketch:
    """What a sketch's files held when they were last read."""

    generation: str
    count: int = 0
    """It covers the rows before this one."""
    sketch: Sketch | None = None
    checks: Collection[RowChecks] = ()


class _SketchFiles:
    """The files of the sketch fitted when the space had about 2^level rows. Thread-safe."""

    def __init__(self, folder: Path, level: int, rows: RowSnapshot) -> None:
        self.level = level
        self.generation = rows.generation
        self._folder = folder / f"sketch-{level}"
        self._width = rows.width
        self._lock = threading.Lock()
        self._loaded: CachedSketch | None = None
        self._drift: tuple[int, bool] = level, False

    def claimed_rows(self) -> int:
        return self._columns.claimed_rows("along") if self._folder.exists() else 0

    def current(self) -> CachedSketch:
        """Return the sketch, after loading whatever others have added."""
        with self._lock:
            if self._loaded is not None and self._columns.is_unchanged():
                return self._loaded
        with self._editing():
            return self._read()

    def extend(self, rows: RowSnapshot, limit: int) -> int:
        """Encode about `limit` of the missing rows at most, and return how many."""
        done, size = 0, min(limit, max(1, _CHUNK_VALUES // rows.width))
        for _ in range(2 + limit // size):  # One turn may go to the fit.
            if done >= limit or (held := self.current()).count >= len(rows.live):
                break
            numbers = np.arange(held.count, min(held.count + size, len(rows.live)))
            if held.sketch is None:
                columns = vars(Basis.fit(rows))
            else:
                columns = encoding.encode(rows.trusting(numbers), numbers, held.sketch.basis)
                done += len(numbers)
            if not self._append(held, columns, len(rows.live)):
                break
        return done

    def is_outdated(self) -> bool:
        """Return whether its rows have doubled since the fit, and a new fit would do better."""
        held = self._loaded
        if held is None or held.sketch is None:
            return False
        if self._drift[0] < (level := held.count.bit_length()):
            fitted, later = slice(2 ** (self.level - 1)), slice(held.count // 2, None)
            saw_few = 2**self.level * self._width < _VALUES_FOR_A_LASTING_FIT
            growth = _left_out(held.sketch, later) - _DRIFT_TOLERATED * _left_out(
                held.sketch, fitted
            )
            self._drift = level, saw_few or growth > 0
        return self._drift[1]

    @cached_property
    def _columns(self) -> ColumnCache:
        shapes, hot = encoding.column_shapes(self._width), encoding.hot_columns(self._width)
        recipe = f"sketch 2 of {self.generation}"
        return ColumnCache(self._folder, shapes, recipe, hot, lazy=shapes.keys() - hot)

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._lock:
            self._loaded = None
            with self._columns.editing():
                yield

    def _read(self) -> CachedSketch:
        columns = self._columns
        sketch = Sketch.of(columns) if len(columns["axis"]) else None
        checks = list(columns.checks.values())
        self._loaded = CachedSketch(columns.generation, len(columns["along"]), sketch, checks)
        return self._loaded

    def _append(self, held: CachedSketch, columns: dict[str, Array], expected: int) -> bool:
        """Append what follows `held`, unless another did. Returns false if the rows are gone."""
        with self._editing():
            # An erasure deletes the row cache, and then every sketch folder that it finds. So the
            # folder is made first: either the erasure finds it, or this finds the rows gone.
            self._folder.mkdir(exist_ok=True)
            rows_folder = self._folder.with_name(row_cache.FOLDER)
            if ColumnCache.claimed_generation(rows_folder) != self.generation:
                self._columns.clear()
                return False
            now = self._read()
            if held.sketch is None:
                is_next = now.sketch is None
            else:
                is_next = (now.generation, now.count) == (held.generation, held.count)
            if is_next:
                self._columns.append(columns, expected if held.sketch else 0)
                self._read()
        return True


def _left_out(sketch: Sketch, rows: slice) -> float:
    """Return how much of these rows the first tier's codes miss, on average."""
    return float(sketch.tiers[0].terms[rows, 1].mean(dtype=np.float64))


class SketchCache:
    """One space's sketch in use, and the one that is being fitted to replace it.

    It is thread-safe, but only one thread may `refit`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: _SketchFiles | None = None
        self._refit: _SketchFiles | None = None

    def current(self, rows: RowSnapshot) -> CachedSketch:
        """Return the best sketch that there is of these rows. It may cover only some, or none."""
        return self._best(rows)[1]

    def extend(self, rows: RowSnapshot, limit: int) -> int:
        """Encode about `limit` of the missing rows at most, and return how many."""
        return self._best(rows)[0].extend(rows, limit)

    def is_outdated(self) -> bool:
        """Return whether the sketch in use is worth refitting."""
        return self._files is not None and self._files.is_outdated()

    def refit(self, rows: RowSnapshot, limit: int) -> int:
        """Encode or check about `limit` rows of a new sketch, and return how many.

        The new sketch takes over once both are complete.
        """
        files, level = self._refit, len(rows.live).bit_length()
        if files is None or files.generation != rows.generation or files.level < level:
            files = self._refit = _SketchFiles(self._folder, level, rows)
        done = files.extend(rows, limit)
        held = files.current()
        for checks in held.checks:
            done = max(done, min(limit, checks.pending))
            checks.check_rest(limit)
        if held.count >= len(rows.live) and not any(checks.pending for checks in held.checks):
            self._files, self._refit = files, None
            self._discard_before(files.level)
        return done

    def _best(self, rows: RowSnapshot) -> tuple[_SketchFiles, CachedSketch]:
        """Pick the files in use, else the fullest on disk, else new ones."""
        files, enough = self._files, len(rows.live) // 4
        if files and files.generation != rows.generation:
            files = None
        if files and (held := files.current()).count > enough:
            return files, held
        level = len(rows.live).bit_length()
        on_disk = {n: _SketchFiles(self._folder, n, rows) for n in range(level + 1, 0, -1)}
        fullest = max(on_disk.values(), key=_SketchFiles.claimed_rows)
        best = fullest if fullest.claimed_rows() > enough else on_disk[level]
        if files is None or files.level != best.level:
            files = self._files = best
            self._discard_before(best.level)
        return files, files.current()

    def _discard_before(self, level: int) -> None:
        ColumnCache.discard(self._folder / f"sketch-{older}" for older in range(level))
