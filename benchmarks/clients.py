"""Neighbours by name over HTTP, for one client and for eight, against the first release."""

import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import urllib3

import manifold
from benchmarks import data, versions
from benchmarks.measure import K, Report, true_top

_NAMES = 200
_ROUNDS = 5
_SECONDS = {1: 1, 8: 3}
"""The length of a turn, for each number of clients."""
_WARM_UP_SECONDS = 8  # A new server checks its cache and loads its kernels while it answers.


class _Turn(NamedTuple):
    rate: float
    milliseconds: list[float]
    answers: list[tuple[int, list[str]]]
    server_cpu: float
    client_cpu: float


def clients(report: Report, folder: Path) -> None:
    """Each version has its own store, server and process of clients. They take turns."""
    rows = data.activations()[0]
    named = np.linspace(7, len(rows) - 1, _NAMES).astype(int).tolist()
    with ExitStack() as stack:
        sides = {}
        for label, version in {"0.1.0": versions.released(), "now": versions.CURRENT}.items():
            process = stack.enter_context(versions.process(version))
            ids = process.submit(_build, version, folder / label, len(rows), named).result()
            sides[label] = process, stack.enter_context(_serving(version, folder / label))
        for process, url in sides.values():
            process.submit(_keep_asking, url, 2, _WARM_UP_SECONDS).result()
        turns: dict[tuple[int, str], list[_Turn]] = {}
        for _, count, label in itertools.product(range(_ROUNDS), _SECONDS, sides):
            process, url = sides[label]
            turn = process.submit(_keep_asking, url, count, _SECONDS[count]).result()
            turns.setdefault((count, label), []).append(turn)

    for (count, label), own in sorted(turns.items()):
        report.note(f"clients: {count}; {label}", _summary(own))
    for count in _SECONDS:
        pairs = zip(turns[count, "now"], turns[count, "0.1.0"], strict=True)
        low, median, high = np.percentile([a.rate / b.rate for a, b in pairs], [0, 50, 100])
        figure = f"{median:.2f}x ({low:.2f} to {high:.2f} by round)"
        report.note(f"clients: {count}; queries a second, over 0.1.0's", figure)

    # The brute force ranks the State itself too, which leaves it one neighbour fewer.
    tops = true_top(rows, rows[named], "cosine", ids)
    truth = [
        [ids[r] for r in top if r != own][: K - 1] for own, top in zip(named, tops, strict=True)
    ]
    same = [hits[:-1] == truth[n] for turn in turns[8, "now"] for n, hits in turn.answers]
    report.note("clients: 8; ranks identical to a float64 brute force", f"{np.mean(same):.1%}")


def _summary(turns: list[_Turn]) -> str:
    milliseconds = [each for turn in turns for each in turn.milliseconds]
    median, p95 = np.percentile(milliseconds, [50, 95])
    cpu = np.sum([(turn.server_cpu, turn.client_cpu) for turn in turns], axis=0)
    server, client = 1e3 * cpu / len(milliseconds)
    return (
        f"{np.median([turn.rate for turn in turns]):.0f} queries/s, median {median:.2f} ms, "
        f"p95 {p95:.2f} ms; CPU a query: server {server:.2f} ms, client {client:.2f} ms"
    )


def _build(version: Path, folder: Path, count: int, named: list[int]) -> list[str]:
    with manifold.open(folder) as store:
        ids = store.add_many(data.activations()[0][:count], "bench", 0, origin="bench")
        for number, row in enumerate(named):
            store.name(ids[row], f"State {number}")
        for _ in range(2):
            store.neighbors("State 0")
        if version == versions.CURRENT:  # It builds and compiles in the background.
            store.backend.searcher.indexes.wait()
    return ids


@contextmanager
def _serving(version: Path, folder: Path) -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, "-m", "manifold", "serve", "--port", "0", "--store", folder],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=versions.environment(version),
    ) as server:
        try:
            yield server.stdout.readline().split(" at ")[1].split()[0]
        finally:
            server.terminate()


def _keep_asking(url: str, count: int, seconds: float) -> _Turn:
    """Have each of `count` threads ask again as soon as it is answered, all for different names."""
    numbers = itertools.count(np.random.default_rng().integers(_NAMES))
    milliseconds, answers = [], []

    def ask(_: int) -> None:
        with manifold.connect(url) as remote:
            while (asked := time.perf_counter()) < start + seconds:
                hits = remote.neighbors(f"State {(number := next(numbers) % _NAMES)}", K)
                milliseconds.append(1e3 * (time.perf_counter() - asked))
                answers.append((number, [hit.state.id for hit in hits]))

    server_cpu, client_cpu, start = _server_cpu(url), time.process_time(), time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(ask, range(count)))
    rate, client_cpu = (
        len(answers) / (time.perf_counter() - start),
        time.process_time() - client_cpu,
    )
    return _Turn(rate, milliseconds, answers, _server_cpu(url) - server_cpu, client_cpu)


def _server_cpu(url: str) -> float:
    metrics = urllib3.request("GET", f"{url}/metrics").data.decode()
    found = re.search(r"^process_cpu_seconds_total (\S+)", metrics, re.MULTILINE)
    return float(found[1]) if found else np.nan
