"""Upper limits on input. Each is far above real use, and is shown in the reference."""

# Text.

NAME_LENGTH = 200
"""Characters in a State's name."""
LABEL_LENGTH = 1024
"""Characters in a ref, request id, model string, session, conversation or speaker."""
TEXT_LENGTH = 1_000_000
"""Characters in a turn or a prompt."""
METADATA_LENGTH = 250_000
"""Characters in the keys and values of one State's labels."""
METADATA_KEYS = 1_000
"""Labels of one State."""
QUERY_LENGTH = 20_000
"""Characters in a text query."""

# Tensors and States.

WIDTH = 262_144
"""Values in a row of a tensor."""
ROWS = 2_000_000
"""Rows of an uploaded tensor, or of a table that Manifold did not export."""
LAYER = 10_000
"""The highest layer number."""
UPLOADED_STATES = 250_000
"""States in one upload."""
SELECTED = 100_000
"""States in one selection."""
PAGE = 10_000
"""Items in one page of a listing."""
FETCHED = 200
"""States whose tensors one request fetches."""
FETCHED_BYTES = 32 * 2**20
"""Bytes of tensors in one reply, unless they are one State's."""
MERGED = 2_000
"""States, conversations, turns or receipts in one bundle of a merge."""
PROMPTS = 1_024
"""Requests under one receipt, and exchanges in one recording."""
CAPTURES = 64
"""Captures in one request to an engine."""
MEMORY_ROWS = 4_096
"""Tokens of the new messages and the reply, past which an exchange leaves no memory trace."""

# Search.

NEIGHBORS = 10_000
"""k in a vector search."""
TEXT_HITS = 1_000
"""k in text search, in recall and in a search of positions."""
MUTUAL = 100_000
"""The pool's size times k, in a search for mutual neighbours."""
CONDITIONS = 64
"""Keys in a `where`."""
CHOICES = 100_000
"""Values for one key of a `where`."""
QUERIES = 10_000
"""Query vectors in one call."""
REPLY_HITS = 1_000_000
"""Queries times k, in one request."""

# Files.

FILE_BYTES = 2 * 2**30
"""Bytes of a file that is read whole, unless Manifold wrote it."""
ARRAYS = 200_000
"""Members of a .npz, or parts of a .pt."""
UNPACKED_BYTES = 64 * 2**20
"""Bytes that any file of arrays may unpack to."""
UNPACKED_RATIO = 100
"""Past `UNPACKED_BYTES`, a file's values may be this many times its own size."""
ARCHIVE_ENTRIES = 50_000
"""Entries in an uploaded tar archive, extended headers included."""
ARCHIVE_HEADER_BYTES = 2**14
"""Bytes of one extended header."""

# HTTP.

BODY_BYTES = 256 * 2**20
"""Bytes of an upload."""
PART_BYTES = 32 * 2**20
"""Bytes of a checkpoint in one upload, or in one object of a backup."""
JSON_BODY_BYTES = 16 * 2**20
"""Bytes of any other request body."""
BODIES_BYTES = 2 * BODY_BYTES
"""Bytes of all the large bodies that one server holds at once."""
URL_BYTES = 2**16 - 1
"""Bytes of a request's path and query, which is all that the server's parser takes."""
HEAD_BYTES = 2**20
"""Bytes of a request's headers."""
STALL_SECONDS = 60
"""The longest pause inside a request body."""
JSON_DEPTH = 100
"""Levels of nesting in a request or a safetensors header."""
JSON_PARTS = 500_000
"""Arrays, objects and keys in a request or a safetensors header."""

# The explorer and agents.

NAMES_FOUND = 1_000
"""States in one lookup by name."""
TURNS_SHOWN = 100
"""Turns shown of those that are bound to one State, or on one page of a conversation."""
BRANCHES_SHOWN = 20
"""Branches shown of those that go on from one turn."""
FAMILY = 500
"""States in one family graph."""
PLANE_POINTS = 2_000
"""States sampled for one plane."""
EDGES_SHOWN = 10_000
"""Edges in one family or one plane."""
TOOL_ITEMS = 100
"""k, or limit, in an agent's tool."""
TOOL_RESULT_LENGTH = 100_000
"""Characters of JSON in one answer to an agent."""

# The lab.

ITEMS = 10_000
"""Items in one experiment, and prompts or passages for one adapter."""
SETTINGS = 1_000
"""Settings in one experiment."""
TRIALS = 1_000_000
"""Runs in one experiment."""
GEOMETRY_VALUES = 2**30
"""Tensor values that one analysis reads."""
GEOMETRY_LAYERS = 500
"""Layers in one analysis."""
STEMS = 100
"""Stems in one analysis."""
CURVES = 100
"""Traces in one trajectory analysis, and variants in one study."""
POINTS = 5_000
"""Points in one projection, or one estimate of dimension."""
LOCAL_NEIGHBORS = 200
"""k in an estimate of dimension."""
MAP_WEIGHTS = 200_000_000
"""A map's source width times its target width."""
MAP_VALUES = 2**28
"""Pairs times both widths in one fit; rows times the target's width in one application."""
ARTIFACT_BYTES = 900 * 2**20
"""Bytes of a map's or an adapter's weights, which are one SQLite value."""
