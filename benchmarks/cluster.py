"""Ingest and search on a local Ray cluster of two worker nodes, against one process.

The nodes share this machine's cores, so this shows what Ray costs, and not what more machines give.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import manifold
from benchmarks import data, ingest
from benchmarks.measure import K, Report, Run, medians, timed, true_top
from tests.ingest.local_cluster import local_cluster

_ROWS = 50_000
_QUERIES = 50
_ROUNDS = 3
_WARM_UP_SECONDS = 15


def ray(report: Report, folder: Path) -> None:
    with local_cluster() as cluster:
        import ray

        ray.init(cluster.address, log_to_driver=False)  # Once, or each round waits for new workers.
        _ingest(report, folder, cluster.address)
        _search(report, folder, cluster.address)


def _ingest(report: Report, folder: Path, address: str) -> None:
    ingest.write_deposits(signals := folder / "signals")
    files = len(list(signals.iterdir()))

    def run(address: str | None) -> None:
        with manifold.open(folder / "out") as store:
            assert len(store.ingest(signals, ray=address).added) == files
        shutil.rmtree(folder / "out")

    seconds = medians({"Ray": partial(run, address), "one": partial(run, None)}, _ROUNDS)
    rates = f"Ray {files / seconds['Ray']:,.0f}, one process {files / seconds['one']:,.0f}"
    report.note(f"ingest of {files:,} deposits, files/s", rates)
    report.note("ingest rate, Ray over one process", f"{seconds['one'] / seconds['Ray']:.2f}x")


def _search(report: Report, folder: Path, address: str) -> None:
    rows, queries = data.activations()
    rows, later, queries = rows[:_ROWS], rows[_ROWS : _ROWS + 100], queries[:_QUERIES]
    with manifold.open(folder / "writer") as writer, manifold.open(folder / "pulled") as one:
        ids = [i for part in np.array_split(rows, 10) for i in writer.add_many(part, "m", 0)]
        pushed = writer.push(backup := folder / "backup")
        pulling, _ = timed(lambda: one.pull(backup))
        opening, sharded = timed(lambda: manifold.open_sharded(backup, address, follow=False))
        loads = f"two shards {opening:.1f} s, one process {pulling:.1f} s"
        report.note(f"loading {len(rows):,} States ({pushed.bytes / 1e6:,.0f} MB)", loads)
        with sharded:
            for metric in ("cosine", "dot", "standardized"):
                _compare(
                    report, sharded, one, metric, queries, true_top(rows, queries, metric, ids), ids
                )
            writer.add_many(later, "m", 0)
            writer.push()
            seconds, pulled = timed(sharded.pull)
            what = f"a snapshot that adds {len(later)} States ({later.nbytes / 1e6:.2f} MB)"
            report.note(what, f"{pulled.bytes / 1e6:.2f} MB read, in {seconds:.1f} s")


def _compare(
    report: Report,
    sharded: manifold.Store,
    one: manifold.Store,
    metric: str,
    queries: np.ndarray,
    truth: np.ndarray,
    ids: list[str],
) -> None:
    asks = [partial(s.search, model="m", layer=0, k=K, metric=metric) for s in (sharded, one)]
    spent = 0.0
    while metric == "cosine" and spent < _WARM_UP_SECONDS:  # Each process builds its caches.
        spent += sum(timed(partial(ask, queries[0]))[0] for ask in asks)
    ours, theirs = Run.interleaved([(ask, queries) for ask in asks], _ROUNDS)
    expected = [[ids[row] for row in top] for top in truth]
    found = [[hit.state.id for hit in hits] for hits in ours.results]
    same = np.mean([a == b for a, b in zip(found, expected, strict=True)])
    report.note(f"{metric}: two shards; one process", f"{ours}; {theirs}")
    report.note(f"{metric}: time, shards over one process", f"{ours.median / theirs.median:.2f}x")
    report.note(f"{metric}: shards' ranks identical to a float64 brute force", f"{same:.0%}")
