"""Frozen experiments, their runs, and the ratings of their replies."""

import time
from collections.abc import Mapping

from pydantic import TypeAdapter

from manifold.schemas.experiments import Experiment, FrozenPlan, Rater, Trial
from manifold.storage.catalog.database import Database

_KEY = "(SELECT key FROM experiments WHERE hash = ?)"


class Experiments:
    def __init__(self, db: Database) -> None:
        self._db = db

    def all(self) -> list[Experiment]:
        rows = self._db.all(
            "SELECT hash, design_hash, json_extract(plan, '$.design.title'), frozen_at, "
            "json_array_length(plan, '$.design.items'), "
            "(SELECT count(*) FROM trials WHERE experiment = key) FROM experiments ORDER BY key"
        )
        fields = Experiment.model_fields
        return [Experiment.model_validate(dict(zip(fields, row, strict=True))) for row in rows]

    def freeze(self, digest: str, design_hash: str, plan: str) -> None:
        """If another process froze the same design first, its plan stands."""
        self._db.run(
            "INSERT OR IGNORE INTO experiments VALUES (NULL, ?, ?, ?, ?)",
            *(digest, design_hash, time.time(), plan),
        )

    def plan(self, digest: str) -> FrozenPlan:
        return FrozenPlan.model_validate_json(
            self._db.value("SELECT plan FROM experiments WHERE hash = ?", digest)
        )

    def is_done(self, digest: str, item: int) -> bool:
        sql = f"SELECT 1 FROM trials WHERE experiment = {_KEY} AND item = ?"
        return bool(self._db.value(sql, digest, item))

    def put_trials(self, digest: str, item: int, trials: list[Trial]) -> None:
        runs = f"[{','.join(trial.model_dump_json() for trial in trials)}]"
        self._db.run(f"INSERT OR IGNORE INTO trials VALUES ({_KEY}, ?, ?)", digest, item, runs)

    def trials(self, digest: str) -> list[Trial]:
        sql = f"SELECT runs FROM trials WHERE experiment = {_KEY} ORDER BY item"
        read = TypeAdapter(list[Trial]).validate_json
        return [trial for runs in self._db.column(sql, digest) for trial in read(runs)]

    def rate(self, digest: str, rater: str, ratings: Mapping[str, float]) -> None:
        self._db.run_many(
            f"INSERT INTO ratings VALUES ({_KEY}, ?, ?, ?, 0) ON CONFLICT DO UPDATE "
            "SET rating = excluded.rating, changed = 1 WHERE rating != excluded.rating",
            [(digest, code, rater, rating) for code, rating in ratings.items()],
        )

    def raters(self, digest: str) -> list[Rater]:
        sql = f"SELECT rater, count(*), sum(changed) FROM ratings WHERE experiment = {_KEY}"
        rows = self._db.all(f"{sql} GROUP BY rater ORDER BY rater", digest)
        return [Rater(name=name, ratings=count, changed=changed) for name, count, changed in rows]

    def ratings(self, digest: str) -> dict[str, float]:
        """Each code's mean over its raters."""
        sql = f"SELECT code, avg(rating) FROM ratings WHERE experiment = {_KEY} GROUP BY code"
        return dict(self._db.all(sql, digest))
