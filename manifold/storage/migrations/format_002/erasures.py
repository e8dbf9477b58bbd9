"""Record what was erased or forgotten, so that an erasure is complete and stays so."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
-- The removed States that were also erased, whose bytes must leave every copy of the store.
CREATE TABLE erased_states (id TEXT PRIMARY KEY, space INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER revive_erased_states AFTER DELETE ON tombstones
BEGIN
    DELETE FROM erased_states WHERE id = old.id;
END;

-- Requests that said or read erased words. Their deposits and turns may still be on the way.
CREATE TABLE erased_requests (
    request       TEXT PRIMARY KEY,
    completion_id TEXT NOT NULL,
    reach         INTEGER NOT NULL  -- 1: traces of its prompt; 2: turns and traces; 3: everything
) WITHOUT ROWID;
CREATE INDEX erased_requests_by_completion ON erased_requests (completion_id);

-- Hashes by which an erased turn's text, tokens or history are known when they come again.
CREATE TABLE erased_digests (
    digest    TEXT NOT NULL,
    turn      INTEGER NOT NULL,
    is_shared INTEGER NOT NULL,  -- a turn that stays had the same, so it is not kept out
    erased_at REAL NOT NULL,     -- Unix seconds; 0 if unknown, or if it was only left out
    PRIMARY KEY (digest, turn)
) WITHOUT ROWID;
INSERT INTO erased_digests SELECT digest, turn, 0, 0 FROM histories WHERE turn IN erased_turns;

-- What a later erasure needs of a turn that was forgotten. It holds none of its words.
CREATE TABLE forgotten_turns (
    turn         INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL,
    outline      TEXT NOT NULL  -- JSON
);
"""

# In format 1, an extraction that raced with an erasure stored the erased words again.
_FINISH_ERASURES = """
PRAGMA secure_delete = ON;
DELETE FROM propositions WHERE turn IN erased_turns;
UPDATE indexed_turns SET words = 0 WHERE turn IN erased_turns;
UPDATE turn_terms SET terms = '' WHERE rowid IN erased_turns;
INSERT INTO turn_terms (turn_terms) VALUES ('rebuild');
"""


def migrate(migration: Migration) -> None:
    """Add the tables, and clear what earlier erasures left in the text index."""
    migration.db.run_script(_SCRIPT)
    if migration.db.value("SELECT count(*) FROM erased_turns"):
        migration.db.run_script(_FINISH_ERASURES)
