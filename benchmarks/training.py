"""A shuffled epoch of `store.dataset`, against the same rows in a memory-mapped `.npy`.

Both files are in the page cache, so this does not measure a disk.
"""

import itertools
import warnings
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import manifold
from benchmarks.measure import Report, timed

SHAPES = [(20_000, 768), (10_000, 4096)]
BATCH = 256
ROUNDS = 5


class Mapped:
    """What one writes without a store. It gives a label, where the store's also gives its text."""

    def __init__(self, path: Path, labels: np.ndarray) -> None:
        self.rows, self.labels = np.load(path, mmap_mode="r"), labels.tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.rows[index], self.labels[index]


def epoch(dataset: object, workers: int) -> float:
    batches = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)  # type: ignore[arg-type, var-annotated]
    return timed(lambda: sum(1 for _ in batches))[0]


def loader(report: Report, folder: Path) -> None:
    warnings.simplefilter("ignore")  # Of the mapping's read-only rows, and Lance's of forks.
    for count, width in SHAPES:
        rng, what = np.random.default_rng(0), f"{count:,} x {width:,}"
        rows, labels = rng.standard_normal((count, width), np.float32), rng.integers(2, size=count)
        np.save(path := folder / f"{width}.npy", rows)
        with manifold.open(folder / f"{width}") as store:
            texts = [f"This is sentence number {number} of the set." for number in range(count)]
            store.add_many(rows, "m", 0, texts=texts, metadata={"label": labels})
            del rows
            seconds, dataset = timed(lambda s=store: s.dataset("model/m"))  # type: ignore[misc]
            report.note(f"{what}: making the dataset", f"{seconds:.1f} s")
            pair = dataset, Mapped(path, labels)
            for workers in (0, 2):
                times = [epoch(each, workers) for _, each in itertools.product(range(ROUNDS), pair)]
                ours, mapped = min(times[::2]), min(times[1::2])
                speeds = f"{count / ours:,.0f} against {count / mapped:,.0f} rows/s"
                report.figure(f"{what}, {workers} workers: {speeds}", mapped / ours)
