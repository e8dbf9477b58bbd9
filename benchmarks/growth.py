"""A store that grows one State at a time, and one that grows to a million."""

import shutil
import threading
from pathlib import Path

import numpy as np

import manifold
from benchmarks import data
from benchmarks.measure import Contender, Report, Run, timed

MODEL = "bench"
_SINGLES = 3_000
_MILLION = 1_000_000
_BATCH = 10_000


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _asking(store: manifold.Store) -> Contender:
    queries = data.activations()[1].astype(np.float32)
    return lambda query: store.search(query, MODEL, 0), queries


def singles(report: Report, folder: Path) -> None:
    rows = np.array(data.activations()[0][:_SINGLES])
    grown, batch = manifold.open(folder / "grown"), manifold.open(folder / "batch")
    adds, searches, found = [], [], 0
    for row in rows:
        add, state = timed(lambda row=row: grown.add(row, MODEL, 0))
        search, hits = timed(lambda row=row: grown.search(row, MODEL, 0))
        found += state.id in [hit.state.id for hit in hits]
        adds.append(1e3 * add), searches.append(1e3 * search)
    for name, times in [("add", adds), ("query after each", searches)]:
        figures = f"median {np.median(times):.1f} ms, slowest {max(times[1:]):.0f} ms"
        report.note(f"{_SINGLES:,} single adds: {name}", figures)
    report.at_least("each new State found at once", 100 * found / len(rows), 100, "%")
    batch.add_many(rows, MODEL, 0)
    piecemeal, at_once = Run.interleaved([_asking(grown), _asking(batch)])
    report.at_most("query time, over one batch's", piecemeal.median / at_once.median, 2)
    grown.close(), batch.close()
    report.at_most("disk, over one batch's", disk_bytes(grown.path) / disk_bytes(batch.path), 2)


class _PeakMemory:
    """Anonymous memory only: mapped cache files are the kernel's to drop. Linux."""

    def __init__(self) -> None:
        self.gigabytes = 0.0
        self.done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            kilobytes = int(status.partition("RssAnon:")[2].split()[0])
            self.gigabytes = max(self.gigabytes, kilobytes * 1024 / 1e9)


def million(report: Report, folder: Path) -> None:
    bf16_bytes = _MILLION * data.WIDTH * 2
    if shutil.disk_usage(folder).free < 4.5 * bf16_bytes:
        report.note("a million States", f"not run: needs {4.5 * bf16_bytes / 1e9:.0f} GB of disk")
        return
    rows, memory, store = data.activations()[0], _PeakMemory(), manifold.open(folder)
    adding, costs = 0.0, []
    for seed in range(_MILLION // _BATCH):
        batch = data.mixtures(rows, _BATCH, seed)
        adding += timed(lambda batch=batch: store.add_many(batch, MODEL, 0))[0]
        if len(store) in (_MILLION // 10, _MILLION):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            build, _ = timed(lambda: store.search(rows[0], MODEL, 0))
            run = Run.of(*_asking(store))
            costs.append(np.array([adding, build, run.median]))
            report.note(f"{len(store):,} States", f"add {adding:.0f} s, build {build:.0f} s, {run}")
    memory.done.set()
    for name, growth in zip(("add", "build", "query"), costs[1] / costs[0], strict=True):
        report.at_most(f"{name} time, for 10x the States", growth, 10)
    report.at_most("peak anonymous memory", memory.gigabytes, 4, " GB")
    report.at_most("disk with caches, over the BF16 bytes", disk_bytes(folder) / bf16_bytes, 4)
