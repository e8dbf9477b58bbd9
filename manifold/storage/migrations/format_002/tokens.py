"""Move the turns' tokens into shared chunks, where format 1 repeated them in every prompt."""

from functools import partial

from manifold.schemas import hashing
from manifold.storage import token_trees
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.migrations.steps import Migration

_TABLES = """
-- A piece of some turns' tokens, or a list of such pieces. storage/token_trees.py has the form.
CREATE TABLE token_chunks (
    key     INTEGER PRIMARY KEY AUTOINCREMENT,
    digest  INTEGER NOT NULL,  -- of the content, to find an equal chunk
    content BLOB NOT NULL
);
CREATE INDEX token_chunks_by_digest ON token_chunks (digest);

ALTER TABLE turns RENAME TO old_turns;
CREATE TABLE turns (
    key          INTEGER PRIMARY KEY AUTOINCREMENT,
    conversation TEXT NOT NULL,
    position     INTEGER NOT NULL,
    id           TEXT,
    speaker      TEXT NOT NULL,
    text         TEXT NOT NULL,
    time         TEXT,
    parent       TEXT,     -- the ref as the transcript gave it
    tokenizer    TEXT,
    token_root   INTEGER,  -- the chunk at the top of its tokens
    token_count  INTEGER,
    reply        INTEGER,  -- the turn whose States this one is bound to: itself or the next reply
    previous     INTEGER,  -- on a reply, the reply before it
    sampling     TEXT,     -- JSON, on a reply that Manifold saw
    finish       TEXT,     -- why that reply ended
    UNIQUE (conversation, position)
);
"""

_COPY_TURN = """
INSERT INTO turns SELECT key, conversation, position, id, speaker, text, time, parent, tokenizer,
    ?, length(tokens) / 3, reply, previous, sampling, finish FROM old_turns WHERE key = ?
"""

_INDEXES = """
DROP TABLE old_turns;
CREATE INDEX turns_by_previous ON turns (previous) WHERE previous IS NOT NULL;
CREATE INDEX turns_by_reply ON turns (reply) WHERE reply IS NOT NULL;
CREATE INDEX turns_by_token_root ON turns (token_root) WHERE token_root IS NOT NULL;
CREATE TRIGGER queue_new_turns AFTER INSERT ON turns
BEGIN
    INSERT INTO pending_turns VALUES (new.key);
END;
-- A counter that the runner raises to the old one, even if every turn had been forgotten.
INSERT INTO sqlite_sequence SELECT 'turns', 0
    WHERE 'turns' NOT IN (SELECT name FROM sqlite_sequence);
"""


def migrate(migration: Migration) -> None:
    """Rebuild `turns`, one row at a time, with a root and a count in place of its tokens."""
    db = migration.db
    db.run_script(_TABLES)
    for key in db.column("SELECT key FROM old_turns ORDER BY key"):
        tokens = db.value("SELECT tokens FROM old_turns WHERE key = ?", key)
        root = None if tokens is None else token_trees.build(tokens, partial(_write_chunks, db))
        db.run(_COPY_TURN, root, key)
    db.run_script(_INDEXES)


def _write_chunks(db: Database, chunks: list[bytes]) -> list[int]:
    digests = {chunk: hashing.checksum(chunk) for chunk in chunks}
    sql = f"SELECT content, key FROM token_chunks WHERE digest IN {EACH}"
    keys: dict[bytes, int] = dict(db.all(sql, each(digests.values())))
    for chunk, digest in digests.items():
        if chunk not in keys:
            sql = "INSERT INTO token_chunks VALUES (NULL, ?, ?) RETURNING key"
            keys[chunk] = db.value(sql, digest, chunk)
    return [keys[chunk] for chunk in chunks]
