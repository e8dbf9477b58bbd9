"""A store that grows one State at a time, one that grows to a million, and their first queries.

The million are random blends of two real rows. Their files outgrow the page cache, as those of the
first 100,000 do not. The figure for disk is for BF16: F16 and F32 States take twice the room in the
row cache, and a refit briefly keeps two sketches.
"""

import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np

import manifold
from benchmarks import data, versions
from benchmarks.measure import Contender, Report, Run, medians, timed

MODEL = "bench"
_SINGLES = 3_000
_COMMANDS = 7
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
    report.figure("each new State found at once", 100 * found / len(rows), "%")
    batch.add_many(rows, MODEL, 0)
    for store in (grown, batch):
        store.search_many(rows[:2], MODEL, 0)
        store.backend.searcher.indexes.wait()
    piecemeal, at_once = Run.interleaved([_asking(grown), _asking(batch)])
    report.figure("query time, over one batch's", piecemeal.median / at_once.median)
    grown.close(), batch.close()
    report.figure("disk, over one batch's", disk_bytes(grown.path) / disk_bytes(batch.path))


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


def million(report: Report, folder: Path, size: int = 1_000_000) -> None:
    bf16_bytes, count = size * data.WIDTH * 2, min(_BATCH, size // 10)
    if shutil.disk_usage(folder).free < 4.5 * bf16_bytes:
        report.note("a million States", f"not run: needs {4.5 * bf16_bytes / 1e9:.0f} GB of disk")
        return
    rows, memory, store = data.activations()[0], _PeakMemory(), manifold.open(folder)
    adding, costs = 0.0, []
    for seed in range(size // count):
        batch = data.mixtures(rows, count, seed)
        adding += timed(lambda batch=batch: store.add_many(batch, MODEL, 0))[0]
        if len(store) in (size // 10, size):
            ask, queries = _asking(store)
            first, *early = (timed(partial(ask, query))[0] for query in queries[:5])
            settling, _ = timed(store.backend.searcher.indexes.wait)
            run = Run.of(ask, queries)
            costs.append(np.array([adding, run.median]))
            report.note(f"{len(store):,} States: adding", f"{adding:.1f} s")
            report.note("the first query, at once", f"{first:.2f} s")
            report.note("the slowest of the next four", f"{max(early):.2f} s")
            report.note(f"queries after {settling:.1f} s more in the background", run)
            store.close()  # so that the next rows meet no open index, as the first did not
    memory.done.set()
    for name, growth in zip(("add", "query"), costs[1] / costs[0], strict=True):
        report.note(f"{name} time, for 10x the States", f"{growth:.3g}x")
    report.note("peak anonymous memory", f"{memory.gigabytes:.2g} GB")
    report.note("disk with caches, over the BF16 bytes", f"{disk_bytes(folder) / bf16_bytes:.2g}x")


def first_query(report: Report, folder: Path, size: int = data.ROWS, rounds: int = 2) -> None:
    """Add and ask, in turn with the first release, and then ask from a new process."""
    turns = [("0.1.0", versions.released()), ("now", versions.CURRENT)]
    seconds: dict[str, list[tuple[float, ...]]] = {name: [] for name, _ in turns}
    for count in [2_000] + [size] * rounds:  # The small round compiles each version's kernels.
        for name, version in turns:
            shutil.rmtree(folder / name, ignore_errors=True)
            with versions.process(version) as process:
                seconds[name].append(process.submit(_add_and_ask, folder / name, count).result())
        turns.reverse()
    typical = {name: np.median(own[1:], axis=0) for name, own in seconds.items()}
    for name, (add, ask, close) in typical.items():
        figures = f"adding {add:.1f} s, first query {ask:.2f} s, closing {close:.1f} s"
        report.note(f"{size:,} States, {name}", figures)
    ratio = typical["now"].sum() / typical["0.1.0"].sum()
    report.note("those three together, over 0.1.0's", f"{ratio:.2f}x")

    def command(version: Path, store: str, *arguments: str) -> None:
        line = [sys.executable, "-m", "manifold", "--store", folder / store, *arguments]
        subprocess.run(line, env=versions.environment(version), check=True, capture_output=True)

    command(versions.CURRENT, "demo", "demo", "--no-serve")
    names = {name: iter(range(_COMMANDS + 1)) for name, _ in turns}

    def ask_next(name: str, version: Path) -> None:
        command(version, name, "neighbors", f"State {next(names[name])}")

    asking = {name: partial(ask_next, name, version) for name, version in turns}
    asking["demo"] = partial(command, versions.CURRENT, "demo", "neighbors", "Hamburger")
    taken = medians(asking, _COMMANDS)
    for name, median in taken.items():
        report.note(f"`manifold neighbors`, {name}", f"{median:.2f} s")
    report.note(f"on {size:,} States, over the demo", f"{taken['now'] / taken['demo']:.2f}x")


def _add_and_ask(folder: Path, count: int) -> tuple[float, float, float]:
    """Return the seconds to add, to ask once, and to close, which finishes any building."""
    rows, queries = data.activations()
    batches = [np.array(rows[at : min(at + _BATCH, count)]) for at in range(0, count, _BATCH)]
    store = manifold.open(folder)
    add, ids = timed(lambda: [each for part in batches for each in store.add_many(part, MODEL, 0)])
    ask, _ = timed(lambda: store.search(queries[0].astype(np.float32), MODEL, 0))
    close, _ = timed(store.close)
    for number, state_id in enumerate(ids[7 :: count // (_COMMANDS + 1)]):
        store.name(state_id, f"State {number}")
    store.search_many(queries[:2].astype(np.float32), MODEL, 0)
    store.close()
    return add, ask, close
