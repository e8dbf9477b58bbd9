"""Top 10 of 100,000, through `store.search` with its hits built, against FAISS and LanceDB."""

from functools import partial
from pathlib import Path

import numpy as np

import manifold
from benchmarks import data, peers, serving
from benchmarks.measure import Contender, K, Report, Run, timed, true_top

MODEL = "bench"
_SLOW_QUERIES = 10
_ADDS = 50
_LANCE_SETTINGS = [(3, 2), (5, 2), (10, 2), (10, 3), (15, 3), (20, 3), (30, 3), (50, 3), (128, 5)]


class Space:
    """A store that holds `rows`, in three sessions of 1%, 50% and 49%, with its caches built."""

    def __init__(self, folder: Path, rows: np.ndarray, queries: np.ndarray) -> None:
        self.store, self.rows, self.queries = manifold.open(folder), rows, queries.astype("f4")
        parts = np.split(rows, [len(rows) // 100, len(rows) * 51 // 100])
        self.ids = [
            state_id
            for session, part in zip(("1%", "50%", "rest"), parts, strict=True)
            for state_id in self.store.add_many(part, MODEL, 0, session=session, origin=session)
        ]
        self._row = {state_id: row for row, state_id in enumerate(self.ids)}
        for query in self.queries[:2]:
            self.store.search(query, MODEL, 0)
        self.store.backend.searcher.indexes.wait()

    def contender(self, **options: object) -> Contender:
        return lambda query: self.store.search(query, MODEL, 0, K, **options), self.queries

    def run(self, **options: object) -> Run:
        run = Run.of(*self.contender(**options))
        run.results = [[self._row[hit.state.id] for hit in hits] for hits in run.results]
        return run

    def check_ranks(self, report: Report, label: str, metric: str) -> np.ndarray:
        """Compare the ranks with a float64 brute force's, and return those."""
        truth = true_top(self.rows, self.queries, metric, self.ids)
        same = np.mean((np.array(self.run(metric=metric).results) == truth).all(axis=1))
        report.note(f"{label}: ranks identical to a float64 brute force", f"{same:.1%}")
        return truth

    def against_flat(self, report: Report, label: str, metrics: list[str]) -> None:
        index, units = peers.flat(peers.units(self.rows)), peers.units(self.queries)
        slow = lambda query: index.search(query[None], K), units[:_SLOW_QUERIES]
        contenders = [slow, *(self.contender(metric=metric) for metric in metrics)]
        flat, *runs = Run.interleaved(contenders, rounds=2)
        report.note(f"FAISS IndexFlatIP, {label}", flat)
        for metric, run in zip(metrics, runs, strict=True):
            report.note(f"Manifold, {metric}", f"{run}, {flat.median / run.median:.1f}x as fast")
        batches = lambda: index.search(units, K), lambda: self.store.search_many(units, MODEL, 0, K)
        theirs, ours = np.min([[timed(batch)[0] for batch in batches] for _ in range(2)], axis=0)
        figures = f"Manifold {ours:.2f} s, FAISS {theirs:.2f} s, {theirs / ours:.1f}x as fast"
        report.note(f"a batch of {len(units)}, {label}", figures)


def real(report: Report, folder: Path) -> None:
    space = Space(folder, *data.activations())
    truth = space.check_ranks(report, "cosine", "cosine")
    build, *panorama = peers.panorama(peers.units(space.rows), peers.units(space.queries))
    name = f"FAISS IndexFlatL2Panorama, 42 levels, built in {build:.0f} s"
    _against(report, space, name, tuple(panorama), truth)
    plain, *filtered = Run.interleaved([space.contender(session=s) for s in (None, "1%", "50%")])
    for share, run in zip(("1%", "50%"), filtered, strict=True):
        report.note(f"a filter that keeps {share}, over none", f"{run.median / plain.median:.2f}x")
    serving.by_name(report, space.store, space.ids)


def metrics(report: Report, folder: Path) -> None:
    space = Space(folder, *data.activations())
    for metric in ("dot", "standardized"):
        space.check_ranks(report, metric, metric)
    space.against_flat(report, "real rows", ["cosine", "dot", "standardized"])

    # Each query is asked before one more State is added, and right after.
    ask, queries = space.contender(metric="standardized")
    seconds = []
    for query, row in zip(queries[:_ADDS], space.queries[-_ADDS:], strict=True):
        before, _ = timed(partial(ask, query))
        space.store.add(row.astype(space.rows.dtype), MODEL, 0)
        seconds.append((before, timed(partial(ask, query))[0]))
    steady, after = (Run(1e3 * column, []) for column in np.array(seconds).T)
    figures = f"{after}, {after.median / steady.median:.2f}x a steady query ({steady})"
    report.note("`standardized` right after one add", figures)


def isotropic(report: Report, folder: Path) -> None:
    space = Space(folder, data.isotropic(data.ROWS, seed=0), data.isotropic(data.QUERIES, seed=1))
    space.check_ranks(report, "isotropic", "cosine")
    space.against_flat(report, "isotropic", ["cosine"])


def approximate(report: Report, folder: Path) -> None:
    """LanceDB at its lightest setting that reaches a recall of 0.98, and `approximate=True`."""
    space = Space(folder / "store", *data.activations())
    truth = true_top(space.rows, space.queries, "cosine", space.ids)
    build, asking = peers.lance_index(peers.units(space.rows), folder / "lance")
    for probes, refine in _LANCE_SETTINGS:
        lance = asking(probes, refine), peers.units(space.queries)
        if Run.of(*lance).recall(truth) >= 0.98:
            break
    name = f"LanceDB IVF_SQ, {probes} of 128 partitions, refine {refine}, built in {build:.0f} s"
    _against(report, space, name, lance, truth)

    build, _ = timed(lambda: space.store.search(space.queries[0], MODEL, 0, approximate=True))
    loose = space.run(approximate=True)
    figures = f"{loose}, recall {loose.recall(truth):.3f}, build {build:.0f} s"
    report.note("`approximate=True`", figures)


def _against(report: Report, space: Space, name: str, rival: Contender, truth: np.ndarray) -> None:
    ours, theirs = Run.interleaved([space.contender(), rival])
    report.note(name, f"{theirs}, recall {theirs.recall(truth):.3f}")
    report.note("Manifold, cosine", f"{ours}, {theirs.median / ours.median:.2f}x as fast")
    report.note("its 95th percentile, over their median", f"{ours.p95 / theirs.median:.2f}x")
