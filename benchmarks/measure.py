"""Timing, the float64 truth, and the table of results."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Contender = tuple[Callable[[Any], Any], Iterable[Any]]
"""How to ask, and the queries."""
K = 10
HEADER = "| what | measured |\n|---|---|"


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """(seconds, result)."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def medians(contenders: Mapping[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """Median seconds. They take turns, in an order that rotates, after one round to warm up."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + rounds):
        for name in names:
            seconds[name].append(timed(contenders[name])[0])
        names.append(names.pop(0))
    return {name: float(np.median(own[1:])) for name, own in seconds.items()}


@dataclass
class Run:
    """Queries asked one at a time."""

    milliseconds: np.ndarray
    results: list[Any]

    @classmethod
    def of(cls, ask: Callable[[Any], Any], queries: Iterable[Any]) -> "Run":
        queries = list(queries)
        for query in queries[:5]:
            ask(query)
        seconds, results = zip(*(timed(lambda q=query: ask(q)) for query in queries), strict=True)
        return cls(1e3 * np.array(seconds), list(results))

    @classmethod
    def interleaved(cls, contenders: list[Contender], rounds: int = 5) -> list["Run"]:
        """Each takes its turn in every round, so that a slow spell of the machine hits all."""
        runs = zip(*([cls.of(*each) for each in contenders] for _ in range(rounds)), strict=True)
        return [cls.joined(own) for own in runs]

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        """All their times, and the first one's results."""
        return cls(np.concatenate([run.milliseconds for run in runs]), runs[0].results)

    @property
    def median(self) -> float:
        return float(np.median(self.milliseconds))

    @property
    def p95(self) -> float:
        return float(np.percentile(self.milliseconds, 95))

    def recall(self, truth: np.ndarray) -> float:
        pairs = zip(self.results, truth, strict=False)
        return float(np.mean([len(set(found) & set(true)) / K for found, true in pairs]))

    def __str__(self) -> str:
        return f"median {self.median:.2f} ms, p95 {self.p95:.2f} ms"


def true_top(rows: np.ndarray, queries: np.ndarray, metric: str, ids: list[str]) -> np.ndarray:
    """Row numbers of each query's top K by a float64 brute force, ties by id."""

    def parts() -> Iterable[np.ndarray]:
        return (part.astype(np.float64) for part in np.array_split(rows, len(rows) // 500 + 1))

    mean, deviation = 0.0, 1.0
    if metric == "standardized":
        mean = sum(part.sum(axis=0) for part in parts()) / len(rows)
        deviation = np.sqrt(sum(((part - mean) ** 2).sum(axis=0) for part in parts()) / len(rows))

    def prepared(vectors: np.ndarray) -> np.ndarray:
        if metric == "standardized":
            vectors = (vectors - mean) / deviation
        return vectors if metric == "dot" else vectors / np.linalg.norm(vectors, axis=1)[:, None]

    asked = prepared(queries.astype(np.float64))
    rough = np.concatenate([asked @ prepared(part).T for part in parts()], axis=1)
    top = []
    for query, scores in zip(asked, rough, strict=True):
        # A matrix product rounds equal rows differently, so the leaders are scored row by row.
        bar = np.partition(scores, -K)[-K]
        leaders = np.flatnonzero(scores >= bar - 1e-9 * abs(bar))
        exact = (prepared(rows[leaders].astype(np.float64)) * query).sum(axis=1)
        top.append(leaders[np.lexsort(([ids[row] for row in leaders], -exact))[:K]])
    return np.array(top)


class Report:
    """Prints a Markdown table, a row at a time."""

    def note(self, what: str, figure: object) -> None:
        print(f"| {what} | {figure} |", flush=True)

    def figure(self, what: str, value: float, unit: str = "x") -> None:
        """Print a number to three digits. By default it is a ratio."""
        self.note(what, f"{value:.3g}{unit}")
