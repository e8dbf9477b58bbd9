-- Format 1: the catalog of an empty store. See docs/reference/storage.md.

CREATE TABLE models (
    key           INTEGER PRIMARY KEY AUTOINCREMENT,
    name          TEXT NOT NULL UNIQUE,
    width         INTEGER NOT NULL,
    blocks        INTEGER,
    architecture  TEXT,
    table_name    TEXT NOT NULL UNIQUE,
    -- The Lance version known to hold exactly this model's States; any other calls for a sweep.
    table_version INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE model_aliases (
    alias TEXT PRIMARY KEY,
    model INTEGER NOT NULL
) WITHOUT ROWID;

-- The counters tell a search cache, in one read, whether it is current.
CREATE TABLE spaces (
    key      INTEGER PRIMARY KEY AUTOINCREMENT,
    model    INTEGER NOT NULL,
    layer    INTEGER NOT NULL,
    site     TEXT NOT NULL,
    size     INTEGER NOT NULL DEFAULT 0,
    last_seq INTEGER NOT NULL DEFAULT 0,
    removals INTEGER NOT NULL DEFAULT 0,
    renames  INTEGER NOT NULL DEFAULT 0,
    UNIQUE (model, layer, site)
);

CREATE TABLE states (
    seq             INTEGER PRIMARY KEY AUTOINCREMENT,  -- order of arrival; finds the Lance row
    id              TEXT NOT NULL UNIQUE,
    space           INTEGER NOT NULL,
    name            TEXT,
    name_key        TEXT,
    policy          TEXT NOT NULL,
    dtype           TEXT NOT NULL,
    rows            INTEGER NOT NULL,
    request_id      TEXT,
    completion_id   TEXT,
    session         TEXT,
    created_at      REAL NOT NULL,
    tier            TEXT,
    truncated       INTEGER NOT NULL,
    flag            TEXT,
    hash            TEXT NOT NULL,
    vector_checksum INTEGER NOT NULL,
    source          TEXT,
    -- Follows from edges and roots, and is recomputed in the commit that changes them.
    ancestry        TEXT NOT NULL DEFAULT 'unknown'
);
CREATE INDEX states_by_space ON states (space);
CREATE INDEX searchable_states ON states (space, id) WHERE flag IS NULL;
CREATE INDEX flagged_states ON states (space) WHERE flag IS NOT NULL;
CREATE UNIQUE INDEX states_by_name ON states (name_key) WHERE name_key IS NOT NULL;
CREATE INDEX states_by_completion ON states (completion_id) WHERE completion_id IS NOT NULL;
-- Most files are found by the request id in their name; this finds the rest.
CREATE INDEX states_by_odd_source ON states (source)
    WHERE source IS NOT NULL AND instr(source, coalesce(request_id, '/')) = 0;

-- The rest of a State's payload, apart so that listing States stays quick.
CREATE TABLE details (
    seq             INTEGER PRIMARY KEY,
    origin          TEXT NOT NULL,
    source_model    TEXT NOT NULL,
    metadata        TEXT NOT NULL,  -- JSON
    -- Arrays: a line such as "float32 1 3", then the little-endian bytes.
    positions       BLOB,
    logits          BLOB,
    logit_positions BLOB,
    token_ids       BLOB
);

CREATE TABLE tombstones (
    id            TEXT PRIMARY KEY,
    space         INTEGER NOT NULL,
    name          TEXT,
    name_key      TEXT,
    request_id    TEXT,
    completion_id TEXT
) WITHOUT ROWID;
CREATE INDEX tombstones_by_name ON tombstones (name_key) WHERE name_key IS NOT NULL;
CREATE INDEX tombstones_by_completion ON tombstones (completion_id);

-- Edges outlive their States, so that a removed parent stays a gap.
CREATE TABLE edges (
    child  TEXT NOT NULL,
    parent TEXT NOT NULL,  -- an id; with a gap, it may be a request or a turn instead
    kind   TEXT NOT NULL,
    gap    TEXT,           -- why this recorded relation cannot be followed
    PRIMARY KEY (child, parent, kind)
) WITHOUT ROWID;
CREATE INDEX edges_by_parent ON edges (parent);
CREATE INDEX edges_in_a_cycle ON edges (child) WHERE gap = 'cycle';

CREATE TABLE cuts (
    child  TEXT NOT NULL,
    parent TEXT NOT NULL,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;

CREATE TABLE roots (
    state TEXT NOT NULL,
    kind  TEXT NOT NULL,  -- 'declared', or 'turn' for a conversation's first reply
    PRIMARY KEY (state, kind)
) WITHOUT ROWID;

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
    tokens       BLOB,     -- U24
    reply        INTEGER,  -- the turn whose States this one is bound to: itself or the next reply
    previous     INTEGER,  -- on a reply, the reply before it
    sampling     TEXT,     -- JSON, on a reply that Manifold saw
    finish       TEXT,     -- why that reply ended
    UNIQUE (conversation, position)
);
CREATE INDEX turns_by_previous ON turns (previous) WHERE previous IS NOT NULL;
CREATE INDEX turns_by_reply ON turns (reply) WHERE reply IS NOT NULL;

CREATE TABLE turn_requests (
    turn    INTEGER NOT NULL,
    pass    INTEGER NOT NULL,
    request TEXT NOT NULL,  -- a request id or a completion id
    PRIMARY KEY (turn, pass)
) WITHOUT ROWID;
CREATE INDEX turns_by_request ON turn_requests (request);

-- What a turn's `parent` ref resolved to, once: a State, and its request if it has one.
CREATE TABLE branches (
    turn    INTEGER PRIMARY KEY,
    request TEXT,
    state   TEXT,
    named   INTEGER NOT NULL DEFAULT 0  -- a run's caller named it, so it holds across layers
);
CREATE INDEX branches_by_request ON branches (request, state);

CREATE TABLE bindings (
    state TEXT NOT NULL,
    turn  INTEGER NOT NULL,
    space INTEGER NOT NULL,
    PRIMARY KEY (state, turn)
) WITHOUT ROWID;
CREATE INDEX bindings_by_turn ON bindings (turn, space);

-- A request that Manifold saw for itself, and the reply turn that it became.
CREATE TABLE exchanges (
    id        TEXT PRIMARY KEY,
    turn      INTEGER NOT NULL,
    model     TEXT NOT NULL,
    label     TEXT,              -- the conversation that the caller named
    reply_key TEXT,              -- shared by the passes of one reply
    opening   TEXT NOT NULL,     -- the digest of the messages that its reply's first pass had
    rootless  INTEGER NOT NULL,  -- something unrecorded came before it, so it is no root
    request   TEXT NOT NULL,
    own_turn  INTEGER NOT NULL,  -- `turn`, until a later pass takes that over
    witnessed INTEGER NOT NULL   -- the store ran it, and so knows every mount that it was under
) WITHOUT ROWID;
CREATE INDEX exchanges_by_turn ON exchanges (turn);
CREATE INDEX exchanges_by_request ON exchanges (request);
CREATE INDEX exchanges_by_reply_key ON exchanges (reply_key) WHERE reply_key IS NOT NULL;

-- The digests of the histories by which a later request can repeat a reply.
CREATE TABLE histories (
    digest TEXT NOT NULL,
    turn   INTEGER NOT NULL,
    UNIQUE (digest, turn) ON CONFLICT IGNORE
);
CREATE INDEX histories_by_turn ON histories (turn);

CREATE TABLE receipts (
    key      INTEGER PRIMARY KEY AUTOINCREMENT,
    id       TEXT NOT NULL UNIQUE,
    source   TEXT NOT NULL,
    verified INTEGER NOT NULL,
    document TEXT NOT NULL  -- JSON: the receipt, without its children
);
CREATE INDEX receipts_by_source ON receipts (source);

CREATE TABLE receipt_requests (
    request TEXT NOT NULL,  -- a request id or a completion id
    receipt INTEGER NOT NULL,
    PRIMARY KEY (request, receipt)
) WITHOUT ROWID;

-- Entries of the engine's alias file, and names that an exchange asked for.
-- Each is applied once, when its deposit is there.
CREATE TABLE aliases (
    name_key TEXT NOT NULL,
    deposit  TEXT NOT NULL,
    name     TEXT NOT NULL,
    waiting  INTEGER NOT NULL,
    PRIMARY KEY (name_key, deposit)
);
CREATE INDEX waiting_aliases ON aliases (waiting) WHERE waiting;

-- States whose name the user set or took away. An alias file does not name them again.
CREATE TABLE renamed (state TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE propositions (
    turn      INTEGER NOT NULL,
    start     INTEGER NOT NULL,
    end       INTEGER NOT NULL,
    kind      TEXT NOT NULL,
    negated   INTEGER NOT NULL,
    keys      TEXT NOT NULL,  -- JSON
    binds     TEXT,           -- JSON
    extractor TEXT NOT NULL,
    version   TEXT NOT NULL
);
CREATE INDEX propositions_by_turn ON propositions (turn, start);

-- Turns whose text was erased, and which a transcript therefore does not fill in again.
CREATE TABLE erased_turns (turn INTEGER PRIMARY KEY);

-- Turns whose propositions were imported, which extraction leaves alone.
CREATE TABLE imported_turns (turn INTEGER PRIMARY KEY);

-- A turn joins this queue in the commit that stores it, and is extracted and indexed after.
CREATE TABLE pending_turns (turn INTEGER PRIMARY KEY);
CREATE TRIGGER queue_new_turns AFTER INSERT ON turns
BEGIN
    INSERT INTO pending_turns VALUES (new.key);
END;

CREATE TABLE indexed_turns (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    turn   INTEGER NOT NULL UNIQUE,
    words  INTEGER NOT NULL
);

-- A row for each turn. Its terms arrive already analysed, so the tokenizer only splits on spaces.
CREATE VIRTUAL TABLE turn_terms USING fts5(
    terms, tokenize = "ascii tokenchars '._'''", detail = none, columnsize = 0
);

CREATE TABLE text_index (
    recipe    TEXT NOT NULL,    -- the extractor and the analysis that the index was made with
    deletions INTEGER NOT NULL
);
INSERT INTO text_index VALUES ('', 0);

-- The name that a push gave to the present content. Triggers made by the first push delete it at
-- the next change.
CREATE TABLE revision (name TEXT NOT NULL);

-- Every revision that this store has had, or has inherited by a pull.
CREATE TABLE past_revisions (name TEXT PRIMARY KEY) WITHOUT ROWID;

-- The buckets that it has used, and the last snapshot that it had in common with each.
CREATE TABLE remotes (
    url          TEXT NOT NULL UNIQUE,
    endpoint_url TEXT,
    snapshot     TEXT,  -- JSON
    revision     TEXT,
    last_seq     INTEGER NOT NULL,
    last_turn    INTEGER NOT NULL
);

CREATE TABLE experiments (
    key         INTEGER PRIMARY KEY AUTOINCREMENT,
    hash        TEXT NOT NULL UNIQUE,
    design_hash TEXT NOT NULL UNIQUE,
    frozen_at   REAL NOT NULL,
    plan        TEXT NOT NULL  -- JSON, as it was hashed
);

-- All of one item's runs, which are committed together.
CREATE TABLE trials (
    experiment INTEGER NOT NULL,
    item       INTEGER NOT NULL,
    runs       TEXT NOT NULL,  -- JSON
    PRIMARY KEY (experiment, item)
);

CREATE TABLE ratings (
    experiment INTEGER NOT NULL,
    code       TEXT NOT NULL,  -- stands for an item and a reply, and not for an arm
    rater      TEXT NOT NULL,
    rating     REAL NOT NULL,
    changed    INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (experiment, code, rater)
) WITHOUT ROWID;

-- What the lab makes that is no State: maps, adapters and geometry studies.
CREATE TABLE artifacts (
    key      INTEGER PRIMARY KEY AUTOINCREMENT,
    kind     TEXT NOT NULL,
    id       TEXT NOT NULL,
    name     TEXT,
    name_key TEXT,
    made_at  REAL NOT NULL,
    record   TEXT NOT NULL,  -- JSON
    hash     TEXT NOT NULL,  -- of the content
    content  BLOB NOT NULL,  -- last, so that a listing does not read through it
    UNIQUE (kind, id),
    UNIQUE (kind, name_key)
);
