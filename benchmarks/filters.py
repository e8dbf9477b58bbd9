"""A search with `where` against one without, on 100,000 labelled States."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import manifold
from benchmarks import data
from benchmarks.measure import Contender, K, Report, Run, timed, true_top

MODEL = "bench"
_WIDTH = 768
"""One block of GPT-2. A narrow space is quick to search, so a filter's own cost shows most."""

_FILTERS: dict[str, Callable[[int], dict[str, Any]]] = {
    "a common label (50%)": lambda n: {"label": ["pos", "neg"][n % 2]},
    "a rare label (0.1%)": lambda n: {"topic": n},
    "a list of labels (10%)": lambda n: {"topic": list(range(n, n + 100))},
    "a range (50%)": lambda n: {"score": {"gte": n / 2000, "lt": 0.5 + n / 2000}},
    "a label and a range (45%)": lambda n: {"label": "pos", "score": {"gte": 0.1 + n / 1e5}},
}
"""Each gives its nth filter."""


def filters(report: Report, folder: Path) -> None:
    rows, queries = (np.ascontiguousarray(each[:, :_WIDTH]) for each in data.activations())
    rng, count = np.random.default_rng(0), len(rows)
    labels = {
        "label": rng.choice(["pos", "neg"], count),
        "topic": rng.integers(1000, size=count),
        "score": rng.random(count),
    }
    store = manifold.open(folder)
    ids = store.add_many(rows, MODEL, 0, metadata=labels)

    def search(number: int, where: dict[str, Any] | None) -> list[str]:
        query = queries[number % len(queries)]
        return [hit.state.id for hit in store.search(query, MODEL, 0, K, where=where)]

    def repeated(where: dict[str, Any] | None) -> Contender:
        return lambda number: search(number, where), range(len(queries))

    def always_new(nth: Callable[[int], dict[str, Any]]) -> Contender:
        numbers = iter(range(10**9))
        return lambda number: search(number, nth(next(numbers) % 900)), range(len(queries))

    Run.of(*repeated(None))
    for key, wanted in {"label": "pos", "topic": 0, "score": {"gte": 0.5}}.items():
        seconds, _ = timed(lambda key=key, wanted=wanted: search(0, {key: wanted}))
        report.note(f"a process's first filter on `{key}`, which reads it", f"{seconds:.2f} s")
    for name, nth in _FILTERS.items():
        plain, same, new = Run.interleaved([repeated(None), repeated(nth(0)), always_new(nth)], 3)
        report.note(f"no filter; {name}", f"{plain}; {same}")
        report.at_most(f"{name}, repeated, over no filter", same.median / plain.median, 2)
        report.at_most(f"{name}, another for each query", new.median / plain.median, 2)

    kept = np.flatnonzero((labels["label"] == "pos") & (labels["score"] >= 0.1))
    own = np.array(ids)[kept]
    exact = own[true_top(rows[kept], queries, "cosine", own.tolist())] == np.array(same.results)
    report.at_least("ranks identical to a float64 brute force", 100 * exact.all(1).mean(), 100, "%")
    store.annotate(ids[0], {"label": "other"})
    seconds, _ = timed(lambda: search(0, {"label": "pos"}))
    report.note("the first filter on `label` after an annotation", f"{seconds:.2f} s")
