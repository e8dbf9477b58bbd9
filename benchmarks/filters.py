"""A search with `where` against one without, on 100,000 labelled States."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import manifold
from benchmarks import data, versions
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
_ONE_OF_EACH = {"label": "pos", "topic": 0, "score": {"gte": 0.5}}
_EDITS = 15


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
    store.backend.searcher.indexes.wait()
    for key, wanted in _ONE_OF_EACH.items():
        seconds, _ = timed(lambda key=key, wanted=wanted: search(0, {key: wanted}))
        report.note(f"the store's first filter on `{key}`, which reads it", f"{seconds:.2f} s")
    for name, nth in _FILTERS.items():
        plain, same, new = Run.interleaved([repeated(None), repeated(nth(0)), always_new(nth)], 3)
        report.note(f"no filter; {name}", f"{plain}; {same}")
        report.figure(f"{name}, repeated, over no filter", same.median / plain.median)
        report.figure(f"{name}, another for each query", new.median / plain.median)

    kept = np.flatnonzero((labels["label"] == "pos") & (labels["score"] >= 0.1))
    own = np.array(ids)[kept]
    exact = own[true_top(rows[kept], queries, "cosine", own.tolist())] == np.array(same.results)
    report.figure("ranks identical to a float64 brute force", 100 * exact.all(1).mean(), "%")
    _new_processes(report, folder, queries[0])
    _after_edits(report, store, ids, search)


def _new_processes(report: Report, folder: Path, query: np.ndarray) -> None:
    def first(where: dict[str, Any] | None) -> float:
        with versions.process(versions.CURRENT) as process:
            return process.submit(_first_search, folder, query, where).result()

    wheres = [None, *({key: wanted} for key, wanted in _ONE_OF_EACH.items())]
    plain, *others = 1e3 * np.median([[*map(first, wheres)] for _ in range(3)], axis=0)
    for key, own in zip(_ONE_OF_EACH, others, strict=True):
        report.note(f"a new process's first search, on `{key}`", _against(own, plain))


def _first_search(folder: Path, query: np.ndarray, where: dict[str, Any] | None) -> float:
    with manifold.open(folder) as store:
        return timed(lambda: store.search(query, MODEL, 0, K, where=where))[0]


def _after_edits(
    report: Report, store: manifold.Store, ids: list[str], search: Callable[..., object]
) -> None:
    """Time the one search that follows each edit, which another open store makes."""
    numbers, other = itertools.count(), manifold.open(store.path)
    edits = {
        "annotating": lambda n: other.annotate(ids[n], {"label": "other", "score": n / 997}),
        "naming": lambda n: other.name(ids[n], f"State {n}"),
        "removing": lambda n: other.remove(ids[n]),
    }

    def after(edit: Callable[[int], object], number: int, where: dict[str, Any] | None) -> float:
        edit(next(numbers))
        seconds, _ = timed(lambda: search(number, where))
        return 1e3 * seconds

    for (name, edit), key in itertools.product(edits.items(), ("label", "score")):
        wheres = None, {key: _ONE_OF_EACH[key]}
        times = [[after(edit, number, where) for where in wheres] for number in range(_EDITS)]
        plain, own = np.median(times, axis=0)
        report.note(f"the first search after {name} a State, on `{key}`", _against(own, plain))


def _against(own: float, plain: float) -> str:
    return f"{own:.1f} ms, {own / plain:.2f}x that of no filter"
