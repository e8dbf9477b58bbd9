"""`search_positions` on a million trace rows, beside the first release.

The rows are the real activations, cut into ten runs of 576 columns, as traces of 256 rows.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

import manifold
from benchmarks import data, versions
from benchmarks.measure import K, Report, timed

_WIDTH, _CUTS, _TRACE_ROWS = 576, 10, 256
_QUERIES = 10
_open = cache(manifold.open)


def positions(report: Report, folder: Path, rows: int = data.ROWS) -> None:
    with versions.process(versions.released()) as old, versions.process(versions.CURRENT) as new:
        stores = {old: folder / "old", new: folder / "new"}
        for filling in [each.submit(_fill, path, rows) for each, path in stores.items()]:
            filling.result()

        def ask(process: ProcessPoolExecutor, number: int, metric: str) -> tuple[float, list]:
            return process.submit(_ask, stores[process], number, metric).result()

        def compare(what: str, answers: list[list[tuple[float, list]]]) -> None:
            before, now = np.median([[seconds for seconds, _ in pair] for pair in answers], axis=0)
            report.note(
                what, f"{1e3 * now:.0f} ms, 0.1.0 {1e3 * before:.0f} ms: {before / now:.3g}x"
            )
            same.extend(first[1] == second[1] for first, second in answers)

        same: list[bool] = []
        what = f"positions among {rows * _CUTS:,} rows"
        compare(f"{what}, first query", [[ask(each, 0, "cosine") for each in stores]])
        for metric in ("cosine", "dot"):
            answers = [[ask(each, n, metric) for each in stores] for n in range(_QUERIES)]
            compare(f"{what}, {metric}, median", answers)
        report.note("hits and scores equal to 0.1.0's brute force", f"{sum(same)} of {len(same)}")
        with versions.process(versions.CURRENT) as fresh:
            seconds, _ = fresh.submit(_ask, stores[new], 0, "cosine").result()
        report.note(f"{what}, a new process's first query", f"{1e3 * seconds:.0f} ms")


def _fill(folder: Path, count: int) -> None:
    rows, queries = data.activations()
    store, firsts = _open(folder), np.linspace(0, data.WIDTH - _WIDTH, _CUTS).astype(int)
    for first in firsts:
        cut = np.array(rows[:count, first : first + _WIDTH])
        for start in range(0, count, _TRACE_ROWS):
            store.add(cut[start : start + _TRACE_ROWS], "bench", 0, origin=f"{first} {start}")
    for number, first in enumerate(np.resize(firsts, _QUERIES)):
        store.add(queries[number, first : first + _WIDTH], "bench", 0, f"query {number}")


def _ask(folder: Path, number: int, metric: str) -> tuple[float, list[tuple[str, int, float]]]:
    # The first release ranks attention sinks too. To leave them out costs no more.
    options = {"include_sinks": True} if folder.name == "new" else {}
    search = _open(folder).search_positions
    seconds, found = timed(lambda: search(f"query {number}", 0, K, metric, **options))
    return seconds, [(hit.state.id, hit.row, hit.score) for hit in found.hits]
