"""Top 10 of 100,000, through `store.search` with its hits built, against FAISS and LanceDB."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

import manifold
from benchmarks import data, peers, serving
from benchmarks.measure import Contender, K, Report, Run, timed, true_top

MODEL = "bench"
_SLOW_QUERIES = 20
_LANCE_SETTINGS = [(3, 2), (5, 2), (10, 2), (10, 3), (15, 3), (20, 3), (30, 3), (50, 3), (128, 5)]


class Space:
    """A store that holds `rows`, in three sessions of 1%, 50% and 49%."""

    def __init__(self, folder: Path, rows: np.ndarray, queries: np.ndarray) -> None:
        self.store, self.rows, self.queries = manifold.open(folder), rows, queries.astype("f4")
        parts = np.split(rows, [len(rows) // 100, len(rows) * 51 // 100])
        self.ids = [
            state_id
            for session, part in zip(("1%", "50%", "rest"), parts, strict=True)
            for state_id in self.store.add_many(part, MODEL, 0, session=session, origin=session)
        ]
        self._row = {state_id: row for row, state_id in enumerate(self.ids)}

    def contender(self, **options: object) -> Contender:
        return lambda query: self.store.search(query, MODEL, 0, K, **options), self.queries

    def run(self, **options: object) -> Run:
        run = Run.of(*self.contender(**options))
        run.results = [[self._row[hit.state.id] for hit in hits] for hits in run.results]
        return run

    def exact_run(self, report: Report, label: str, metric: str) -> tuple[Run, np.ndarray]:
        run, truth = self.run(metric=metric), true_top(self.rows, self.queries, metric, self.ids)
        report.note(f"Manifold, {label}", run)
        same = 100 * np.mean((np.array(run.results) == truth).all(axis=1))
        report.at_least(f"{label}: ranks identical to a float64 brute force", same, 100, "%")
        return run, truth

    def against_flat(self, report: Report, label: str, runs: dict[str, tuple[Run, float]]) -> None:
        index, units = peers.flat(peers.units(self.rows)), peers.units(self.queries)
        flat = Run.of(lambda query: index.search(query[None], K), units[:_SLOW_QUERIES])
        report.note(f"FAISS IndexFlatIP, {label}", flat)
        for name, (run, target) in runs.items():
            report.at_least(f"{name}: faster than IndexFlatIP", flat.median / run.median, target)
        theirs = min(timed(lambda: index.search(units, K))[0] for _ in range(2))
        ours = min(timed(lambda: self.store.search_many(units, MODEL, 0, K))[0] for _ in range(2))
        batch = f"batch of {len(units)}, {label}"
        report.note(batch, f"Manifold {ours:.2f} s, FAISS {theirs:.2f} s")
        report.at_least(f"{batch}: faster than FAISS's", theirs / ours, 1)


def real(report: Report, folder: Path) -> None:
    space = Space(folder / "store", *data.activations())
    # The first search on a machine also compiles the kernels, once.
    for _ in range(2):
        space.store.close()
        shutil.rmtree(space.store.path / "cache", ignore_errors=True)
        build, _ = timed(lambda: space.store.search(space.queries[0], MODEL, 0))
    report.note("Manifold's first query, which builds every cache", f"{build:.1f} s")
    _, truth = space.exact_run(report, "cosine", "cosine")
    plain, *filtered = Run.interleaved([space.contender(session=s) for s in (None, "1%", "50%")])
    for share, run in zip(("1%", "50%"), filtered, strict=True):
        report.at_most(f"a filter that keeps {share}, over none", run.median / plain.median, 2)
    serving.by_name(report, space.store, space.ids)
    others = {m: (space.exact_run(report, m, m)[0], 2) for m in ("dot", "standardized")}
    space.against_flat(report, "real rows", others)

    rivals = [_lance(space, truth, folder), _panorama(space)]
    ours, *theirs = Run.interleaved([space.contender(), *(rival.contender for rival in rivals)])
    report.note("Manifold, cosine, in turn with the two below", ours)
    for rival, run in zip(rivals, theirs, strict=True):
        report.note(rival.name, f"{run}, recall {run.recall(truth):.3f}, build {rival.build:.0f} s")
    best = min(run.median for run in theirs)
    report.at_least("cosine: faster than the faster of those two", best / ours.median, 3)
    report.at_most("cosine: p95 over their median", ours.p95 / best, 1)
    report.at_least("build: faster than either", min(rival.build for rival in rivals) / build, 4)

    seconds, _ = timed(lambda: space.store.search(space.queries[0], MODEL, 0, approximate=True))
    loose = space.run(approximate=True)
    report.note(
        "`approximate=True`", f"{loose}, recall {loose.recall(truth):.3f}, build {seconds:.0f} s"
    )


def isotropic(report: Report, folder: Path) -> None:
    space = Space(folder, data.isotropic(data.ROWS, seed=0), data.isotropic(data.QUERIES, seed=1))
    run, _ = space.exact_run(report, "isotropic", "cosine")
    space.against_flat(report, "isotropic", {"isotropic": (run, 4)})


class _Rival(NamedTuple):
    name: str
    build: float
    contender: Contender


def _lance(space: Space, truth: np.ndarray, folder: Path) -> _Rival:
    """At its lightest setting that reaches a recall of 0.98."""
    seconds, asking = peers.lance_index(peers.units(space.rows), folder / "lance")
    for probes, refine in _LANCE_SETTINGS:
        contender = asking(probes, refine), peers.units(space.queries)
        if Run.of(*contender).recall(truth) >= 0.98:
            break
    return _Rival(
        f"LanceDB IVF_SQ, {probes} of 128 partitions, refine {refine}", seconds, contender
    )


def _panorama(space: Space) -> _Rival:
    seconds, *contender = peers.panorama(peers.units(space.rows), peers.units(space.queries))
    return _Rival("FAISS IndexFlatL2Panorama, 42 levels", seconds, tuple(contender))
