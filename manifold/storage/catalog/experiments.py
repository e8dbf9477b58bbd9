"""The catalog's tables of frozen experiments, their trials, and the ratings of their replies.

An experiment is addressed by its plan's hash. Plans and trials go in and come out as JSON, which
`manifold.lab.experiments` writes and parses.

The States and turns that an experiment makes are marked with its design's hash, in the commit that
stores them, and pools leave them out. A State stops being marked when the user names it.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from manifold.storage.catalog.database import EACH, Database, each

MARKED = "(SELECT state FROM main.experiment_states)"
"""SQL for the ids of the States that experiments made."""

RUNNING: ContextVar[str | None] = ContextVar("experiment", default=None)
"""The hash of the design whose experiment this thread is `running`."""
RUNNING_HEADER = "X-Manifold-Experiment"
"""Carries `RUNNING` from a client to its server."""

_KEY = "(SELECT key FROM experiments WHERE hash = ?)"


@contextmanager
def running(design_hash: str | None) -> Iterator[None]:
    """Count whatever this thread stores inside the block as that experiment's."""
    token = RUNNING.set(design_hash)
    try:
        yield
    finally:
        RUNNING.reset(token)


class ExperimentRow(NamedTuple):
    hash: str
    design_hash: str
    title: str
    frozen_at: float
    items: int
    items_done: int


class RaterRow(NamedTuple):
    name: str
    ratings: int
    changed: int


class Experiments:
    """Queries on experiments, their trials and ratings, and the marks on what they made."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def all(self) -> list[ExperimentRow]:
        """List the experiments, oldest first."""
        rows = self._db.all(
            "SELECT hash, design_hash, json_extract(plan, '$.design.title'), frozen_at, "
            "json_array_length(plan, '$.design.items'), "
            "(SELECT count(*) FROM trials WHERE experiment = key) FROM experiments ORDER BY key"
        )
        return [ExperimentRow(*row) for row in rows]

    def put_plan(self, plan_hash: str, design_hash: str, plan: str) -> None:
        """Store a frozen plan. If another process froze the same design first, its plan stands."""
        self._db.run(
            "INSERT OR IGNORE INTO experiments VALUES (NULL, ?, ?, ?, ?)",
            *(plan_hash, design_hash, time.time(), plan),
        )

    def plan(self, plan_hash: str) -> str:
        """Return the frozen plan's JSON."""
        return str(self._db.value("SELECT plan FROM experiments WHERE hash = ?", plan_hash))

    def outline(self, plan_hash: str, item: int) -> tuple[str | None, int]:
        """Return the id of a plan's item at this index, if it has one, and count its settings."""
        sql = (
            "SELECT json_extract(plan, ?), json_array_length(plan, '$.design.settings') "
            "FROM experiments WHERE hash = ?"
        )
        for item_id, settings in self._db.all(sql, f"$.design.items[{item}].id", plan_hash):
            return item_id, settings
        return None, 0

    def count_trials(self, plan_hash: str, item: int) -> int:
        """Count the stored trials of the item at this index. It has either all or none."""
        sql = f"SELECT json_array_length(runs) FROM trials WHERE experiment = {_KEY} AND item = ?"
        return int(self._db.value(sql, plan_hash, item) or 0)

    def put_trials(self, plan_hash: str, item: int, trials: str) -> None:
        """Store the JSON array of an item's trials, unless another process already has."""
        self._db.run(f"INSERT OR IGNORE INTO trials VALUES ({_KEY}, ?, ?)", plan_hash, item, trials)

    def trials(self, plan_hash: str) -> list[str]:
        """Return a JSON array of trials for each finished item, in order."""
        sql = f"SELECT runs FROM trials WHERE experiment = {_KEY} ORDER BY item"
        return self._db.column(sql, plan_hash)

    def put_ratings(self, plan_hash: str, rater: str, ratings: Mapping[str, float]) -> None:
        """Store a rater's ratings by code, and mark each one that changes an earlier rating."""
        self._db.run_many(
            f"INSERT INTO ratings VALUES ({_KEY}, ?, ?, ?, 0) ON CONFLICT DO UPDATE "
            "SET rating = excluded.rating, changed = 1 WHERE rating != excluded.rating",
            [(plan_hash, code, rater, rating) for code, rating in ratings.items()],
        )

    def raters(self, plan_hash: str) -> list[RaterRow]:
        """Count each rater's ratings, and how many of them they changed."""
        sql = f"SELECT rater, count(*), sum(changed) FROM ratings WHERE experiment = {_KEY}"
        rows = self._db.all(f"{sql} GROUP BY rater ORDER BY rater", plan_hash)
        return [RaterRow(*row) for row in rows]

    def mean_ratings(self, plan_hash: str) -> dict[str, float]:
        """Map each code to its mean rating over the raters."""
        sql = f"SELECT code, avg(rating) FROM ratings WHERE experiment = {_KEY} GROUP BY code"
        return dict(self._db.all(sql, plan_hash))

    # What experiments made

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Around a write's work, mark what it adds if an experiment is `running`."""
        if (design_hash := RUNNING.get()) is None:
            yield
            return
        last: dict[str, int] = dict(self._db.all("SELECT name, seq FROM sqlite_sequence"))
        yield
        # A watcher may have stored a run's deposit before the run was recorded.
        states = self._db.column(
            "SELECT id FROM states WHERE seq > ? UNION SELECT state FROM bindings WHERE turn > ?",
            *(last.get("states", 0), last.get("turns", 0)),
        )
        turns = self._db.column("SELECT key FROM turns WHERE key > ?", last.get("turns", 0))
        self.mark(dict.fromkeys(states, design_hash), turns)

    def mark(self, states: Mapping[str, str], turns: Iterable[int] = ()) -> None:
        """Mark States, each with the hash of its experiment's design, and new turns."""
        self._db.run_many("INSERT OR REPLACE INTO experiment_states VALUES (?, ?)", states.items())
        self._db.run(f"INSERT OR IGNORE INTO experiment_turns SELECT * FROM {EACH}", each(turns))
        self._count_change(states)

    def release(self, ids: Iterable[str]) -> None:
        """Make these States the user's own, unless it is an experiment that asks for them."""
        if RUNNING.get() is None and (marked := list(self.marks(ids))):
            self._db.run(f"DELETE FROM experiment_states WHERE state IN {EACH}", each(marked))
            self._count_change(marked)

    def marks(self, ids: Iterable[str]) -> dict[str, str]:
        """Return the design's hash for each of these States that an experiment made."""
        sql = f"SELECT state, design FROM experiment_states WHERE state IN {EACH}"
        return dict(self._db.all(sql, each(ids)))

    def made_by(self, design_hash: str) -> list[str]:
        """Return the ids of the States that an experiment made, even if they were removed."""
        return self._db.column("SELECT state FROM experiment_states WHERE design = ?", design_hash)

    def marked_turns(self, turns: Iterable[int]) -> list[int]:
        """Keep the turns that an experiment made."""
        return self._db.column(
            f"SELECT turn FROM experiment_turns WHERE turn IN {EACH}", each(turns)
        )

    def _count_change(self, ids: Iterable[str]) -> None:
        """Tell the search caches of these States' spaces."""
        self._db.run(
            "UPDATE spaces SET renames = renames + 1 "
            f"WHERE key IN (SELECT space FROM main.states WHERE id IN {EACH})",
            each(ids),
        )
