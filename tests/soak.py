"""Sixteen clients read and write against a real `manifold serve`: `make soak`.

Each client removes its oldest State once it holds `KEPT`, so the store stays one size, and any
growth of the server's memory is the server's own. docs/evaluation.md has the result.

That size is below the one at which search uses a sketch, so the soak says nothing of that cache.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

import manifold
from tests.support import BF16, dialogue, server_process, write_deposit, write_transcript

CLIENTS = 16
KEPT = 64
WIDTH = 1024
SPACE = {"model": "org/m", "layer": 3}
GROWTH_ALLOWED = 0.10


@dataclass
class Held:
    """What the server has acknowledged of one State."""

    tensor: np.ndarray
    name: str | None = None
    parents: set[str] = field(default_factory=set)

    def require_same(self, state):
        got, sent = state.tensor, self.tensor
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert state.name == self.name, f"{state} should be called {self.name}"


class Client:
    """It changes only its own States, so it knows every right answer about them."""

    def __init__(self, number, url, folder):
        self.remote, self.folder = manifold.connect(url), folder / f"client{number}"
        self.label, self.random = f"client{number}", np.random.default_rng(number)
        self.held, self.removed, self.said = {}, [], []
        self.calls, self.errors = Counter(), []

    def run(self, until):
        writes = [self.add, self.add_trace, self.deposit, self.rename, self.link, self.converse]
        reads = [self.download, self.neighbors, self.search, self.page, self.search_text]
        rows = self._rows(KEPT)
        for state_id, row in zip(self.remote.add_many(rows, **SPACE), rows, strict=True):
            self.held[state_id] = Held(row[None])
        self._try(self.converse)
        steps = [*writes, *reads]  # However short the run, every step is taken.
        while steps or time.monotonic() < until:
            steps = steps or list(self.random.permutation([*writes, *reads, *reads]))
            self._try(steps.pop())
            if len(self.held) > KEPT:
                self._try(self.remove)

    def _try(self, step):
        self.calls[step.__name__] += 1
        try:
            step()
        except Exception as error:
            self.errors.append(f"{self.label}, {step.__name__}: {error!r}")

    def _rows(self, count):
        return self.random.normal(size=(count, WIDTH)).astype(BF16)

    def _any(self):
        return list(self.held)[self.random.integers(len(self.held))]

    def _fresh_word(self):
        return f"{self.label}x{self.calls.total()}"

    def add(self, rows=1):
        tensor = self._rows(rows)
        self.held[self.remote.add(tensor, **SPACE).id] = Held(tensor)

    def add_trace(self):
        self.add(rows=64)

    def deposit(self):
        tensor = self._rows(1)
        path = write_deposit(self.folder, self._fresh_word(), tensor, file_name="a.safetensors")
        (state_id,) = self.remote.ingest(path).added
        self.held[state_id] = Held(tensor)

    def rename(self):
        state_id, name = self._any(), self._fresh_word()
        self.remote.name(state_id, name)
        self.held[state_id].name = name

    def link(self):
        *older, child = self.held
        parent = older[self.random.integers(len(older))]
        self.remote.lineage.link(parent, child)
        self.held[child].parents.add(parent)

    def converse(self):
        if self.said:
            self.remote.forget(self.label)
        said = [f"The code word is {self._fresh_word()}.", "I will remember the code word."]
        path = write_transcript(self.folder / "chat.jsonl", dialogue(self.label, *said))
        assert self.remote.ingest(path).turns == 2
        self.said = said

    def remove(self):
        oldest = next(iter(self.held))
        self.held[oldest].require_same(self.remote.get(oldest))
        self.remote.remove(oldest)
        del self.held[oldest]
        self.removed.append(oldest)

    def download(self):
        state_id = self._any()
        self.held[state_id].require_same(self.remote.get(state_id))

    def neighbors(self):
        state_id = self._any()
        assert len(self.remote.neighbors(self.held[state_id].name or state_id)) == 10

    def search(self):
        newest = next(reversed(self.held))
        vector = self.held[newest].tensor.astype(np.float64).mean(axis=0)
        assert self.remote.search(vector, **SPACE)[0].state.id == newest

    def page(self):
        assert len(self.remote.page(limit=50).states) == 50

    def search_text(self):
        hits = self.remote.search_text("code word", conversation=self.label)
        assert {hit.turn.text for hit in hits} == set(self.said)


@dataclass
class Outcome:
    calls: Counter
    errors: list[str]
    kept: int
    removed: int
    memory: list[int]
    """The server's anonymous resident bytes, sampled evenly."""

    def fifths(self):
        return [statistics.median(part) for part in np.array_split(self.memory, 5)]

    def growth(self):
        """From the second fifth to the last. In the first, libraries load and threads start."""
        return self.fifths()[-1] / self.fifths()[1] - 1


def soak(folder, seconds):
    log, memory = folder / "log", []
    with (
        log.open("w") as stderr,
        server_process("serve", "--store", folder / "store", stderr=stderr) as (process, url),
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        clients = [Client(number, url, folder) for number in range(CLIENTS)]
        runs = [threads.submit(client.run, time.monotonic() + seconds) for client in clients]
        while wait(runs, seconds / 300).not_done:
            # Pages of mapped files are left out: the system takes those back when it needs to.
            resident = psutil.Process(process.pid).memory_info()
            memory.append(resident.rss - getattr(resident, "shared", 0))
        for run in runs:
            run.result()
        process.terminate()
        assert process.wait(60) == 0

    errors = [error for client in clients for error in client.errors]
    errors += [line for line in log.read_text().splitlines() if '"level": "info"' not in line]
    require_all_kept(folder / "store", clients)
    calls = sum((client.calls for client in clients), Counter())
    kept, removed = (sum(len(getattr(c, part)) for c in clients) for part in ("held", "removed"))
    return Outcome(calls, errors, kept, removed, memory)


def require_all_kept(path, clients):
    """The store, opened afresh, holds what was acknowledged and nothing else."""
    held = {state_id: each for client in clients for state_id, each in client.held.items()}
    with manifold.open(path, create=False) as store:
        states, graph = store.states(), store.lineage.graph()
        assert {state.id for state in states} == held.keys()
        for state in states:
            expected = held[state.id]
            expected.require_same(state)
            assert held.keys() & graph.predecessors(state.id) == held.keys() & expected.parents
        for client in clients:
            assert [turn.text for turn in store.turns(client.label)] == client.said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    with tempfile.TemporaryDirectory() as folder:
        outcome = soak(Path(folder), parser.parse_args().seconds)
    print(f"{outcome.calls.total():,} steps: {dict(outcome.calls.most_common())}")
    print(f"Bit for bit: {outcome.kept:,} States at the end, {outcome.removed:,} before removal.")
    print(f"Memory in each fifth, MiB: {[round(part / 2**20) for part in outcome.fifths()]}")
    print(f"Growth after the first fifth: {outcome.growth():+.1%} (at most {GROWTH_ALLOWED:.0%})")
    print(f"{len(outcome.errors):,} errors", *outcome.errors[:20], sep="\n")
    sys.exit(bool(outcome.errors) or bool(outcome.growth() > GROWTH_ALLOWED))


if __name__ == "__main__":
    main()
