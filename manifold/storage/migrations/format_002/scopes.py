"""Give each conversation a row, with its scope and the turn that it branches from."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
CREATE TABLE conversations (
    name   TEXT PRIMARY KEY,
    scope  TEXT,
    label  TEXT,             -- the name that its caller gave, if another scope had that already
    origin INTEGER,          -- the last turn that it shares with the conversation that it left
    tree   INTEGER NOT NULL  -- the same for a conversation and all its branches
) WITHOUT ROWID;
INSERT INTO conversations SELECT conversation, NULL, NULL, NULL, key FROM turns WHERE position = 0;
CREATE INDEX conversations_by_scope ON conversations (scope, label);
CREATE INDEX conversations_by_tree ON conversations (tree);
CREATE INDEX turns_by_id ON turns (id) WHERE id IS NOT NULL;

-- The scopes of what has no conversation here: a forgotten request, or an imported State.
CREATE TABLE scope_marks (
    subject TEXT NOT NULL,  -- a request id or a State's id
    scope   TEXT NOT NULL,  -- empty if its words had no scope
    PRIMARY KEY (subject, scope)
) WITHOUT ROWID;

ALTER TABLE forgotten_turns ADD COLUMN scope TEXT;
ALTER TABLE aliases ADD COLUMN scope TEXT;

-- The turn whose history was put before the messages that the client sent.
ALTER TABLE exchanges ADD COLUMN resumes INTEGER;
CREATE INDEX resumed_exchanges ON exchanges (resumes) WHERE resumes IS NOT NULL;

-- A name is now unique only within a scope.
DROP INDEX states_by_name;
CREATE INDEX states_by_name ON states (name_key) WHERE name_key IS NOT NULL;
"""

_FORKS = """
SELECT t.conversation, coalesce(
    (SELECT own_turn FROM exchanges WHERE request = t.parent),
    (SELECT coalesce(json_extract(seen, '$[#-1][1]'), turn) FROM bindings WHERE state = b.state),
    (SELECT turn FROM turn_requests WHERE request = t.parent GROUP BY request HAVING count(*) = 1))
FROM branches b CROSS JOIN turns t ON t.key = b.turn LEFT JOIN turns r ON r.key = t.reply
WHERE NOT b.named AND (t.position = 0 OR (r.key NOT NULL AND r.previous IS NULL)) ORDER BY t.key
"""

_TREE = "SELECT tree FROM conversations WHERE name = ? AND origin IS NULL"
_TREE_OF_TURN = (
    "SELECT tree FROM turns CROSS JOIN conversations ON name = conversation WHERE key = ?"
)


def migrate(migration: Migration) -> None:
    """Add the tables and the columns, and join each branch to the turn that its `parent` means."""
    db = migration.db
    db.run_script(_SCRIPT)
    for name, origin in db.all(_FORKS):
        own, other = db.value(_TREE, name), db.value(_TREE_OF_TURN, origin)
        if own and other and own != other:
            db.run("UPDATE conversations SET origin = ? WHERE name = ?", origin, name)
            db.run("UPDATE conversations SET tree = ? WHERE tree = ?", other, own)
