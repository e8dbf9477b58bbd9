"""Mark the States and turns that experiments made, so that pools can leave them out.

Format 1 did not record that, so it is read from each experiment's plan and trials.
"""

import json
from collections.abc import Iterator
from typing import Any

from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.migrations.steps import Migration

_SCRIPT = """
CREATE TABLE experiment_states (
    state  TEXT PRIMARY KEY,
    design TEXT NOT NULL  -- the experiment's `design_hash`, which is known before its plan is
) WITHOUT ROWID;
CREATE INDEX experiment_states_by_design ON experiment_states (design);

CREATE TABLE experiment_turns (turn INTEGER PRIMARY KEY);
"""

_CONTROL = "session IS 'experiment control'"
_PARENTS = f"SELECT parent FROM edges WHERE child IN {EACH} AND kind IN ('derived', 'declared')"
# A run that is forced along its target comes right after the trial's own run, on the same prompt.
_FORCED = f"""
SELECT forced.request FROM exchanges run
CROSS JOIN turns prompt ON prompt.key = run.own_turn - 1
CROSS JOIN turns again ON again.key = run.own_turn + 1 AND again.text = prompt.text
CROSS JOIN turns reply ON reply.key = again.reply
CROSS JOIN exchanges forced ON forced.turn = reply.key
WHERE run.request IN {EACH} AND json_extract(reply.sampling, '$.forced') NOT NULL
"""
# The prompts whose norms a relative alpha needs were the last thing captured before the freeze.
_LAST_CAPTURES = f"""
SELECT request, max(t.key) FROM turns t CROSS JOIN exchanges e ON e.turn = t.key
WHERE t.speaker = 'user' AND t.text IN {EACH} AND julianday(t.time) <= julianday(?, 'unixepoch')
GROUP BY t.text
"""


def migrate(migration: Migration) -> None:
    """Add the tables, and fill them for the experiments that the store has."""
    db = migration.db
    db.run_script(_SCRIPT)
    rows = db.all("SELECT key, design_hash, frozen_at, plan FROM experiments ORDER BY key")
    for key, design, frozen_at, text in rows:
        plan = json.loads(text)
        requests = each([*_captures(db, plan, frozen_at), *_runs(db, key)])
        db.run(
            "INSERT OR IGNORE INTO experiment_states SELECT id, ? FROM states WHERE name IS NULL "
            f"AND (id IN {EACH} OR request_id IN {EACH})",
            *(design, each(_computed(db, plan)), requests),
        )
        db.run(
            "INSERT OR IGNORE INTO experiment_turns SELECT t.key FROM exchanges e "
            f"CROSS JOIN turns t ON t.reply = e.turn WHERE e.request IN {EACH}",
            requests,
        )
    db.run(  # The controls of an experiment that was never frozen, or that was erased.
        "INSERT OR IGNORE INTO experiment_states "
        f"SELECT id, '' FROM states WHERE name IS NULL AND {_CONTROL}"
    )


def _mounted(plan: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield (item, arm, State id) for everything that a plan mounts."""
    for item, settings in zip(plan["design"]["items"], plan["sources"], strict=True):
        for setting in settings:
            for arm, ids in setting["states"].items():
                yield from ((item, arm, state) for state in ids)


def _computed(db: Database, plan: dict[str, Any]) -> list[str]:
    """Return the controls and the reduced sources, but no State that the file gives by its id."""
    items = plan["design"]["items"]
    refs = {item[key] for item in items for key in ("state", "unrelated_state") if item[key]}
    given = tuple(ref.partition("@")[0].strip().lower() for ref in refs)
    return db.column(
        f"SELECT id FROM states WHERE id IN {EACH} AND id NOT IN (SELECT state FROM renamed) AND "
        f"({_CONTROL} OR EXISTS (SELECT 1 FROM edges WHERE child = id AND kind = 'derived'))",
        each(state for _, _, state in _mounted(plan) if not state.startswith(given)),
    )


def _captures(db: Database, plan: dict[str, Any], frozen_at: float) -> list[str]:
    """Return the requests that read the file's own texts."""
    sources = [
        state
        for item, arm, state in _mounted(plan)
        if (arm == "source" and item["source"])
        or (arm == "unrelated" and item["unrelated"] and not item["unrelated_state"])
    ]
    sources += db.column(_PARENTS, each(sources))
    sql = f"SELECT request_id FROM states WHERE id IN {EACH} AND request_id NOT NULL"
    requests = db.column(sql, each(sources))
    if any(setting["relative"] for setting in plan["design"]["settings"]):
        prompts = each(item["prompt"] for item in plan["design"]["items"])
        requests += db.column(_LAST_CAPTURES, prompts, frozen_at)
    return requests


def _runs(db: Database, experiment: int) -> list[str]:
    """Return the requests of an experiment's trials."""
    requests = db.column(
        "SELECT json_extract(value, '$.request_id') AS request FROM trials, json_each(runs) "
        "WHERE experiment = ? AND request NOT NULL",
        experiment,
    )
    return requests + db.column(_FORCED, each(requests))
