"""The catalog's tables of frozen experiments, their trials, and the ratings of their replies.

An experiment is addressed by its plan's hash. Plans and trials go in and come out as JSON, which
`manifold.lab.experiments` writes and parses.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from manifold.storage.catalog.database import Database

_KEY = "(SELECT key FROM experiments WHERE hash = ?)"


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
    """Queries on the `experiments`, `trials` and `ratings` tables."""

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

    def is_done(self, plan_hash: str, item: int) -> bool:
        """Return whether the item at this index has its trials stored."""
        sql = f"SELECT 1 FROM trials WHERE experiment = {_KEY} AND item = ?"
        return bool(self._db.value(sql, plan_hash, item))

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
