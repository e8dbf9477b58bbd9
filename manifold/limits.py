"""Limits on input. Each is far above real use, and is listed in docs/limits.md."""

NAME_LENGTH = 200
LABEL_LENGTH = 1024
"""Refs, request ids, model strings, sessions, conversations and speakers."""
TEXT_LENGTH = 1_000_000
QUERY_LENGTH = 20_000
TEXT_HITS = 1_000
WIDTH = 262_144
ROWS = 2_000_000
"""Of a tensor in a file or an upload."""
UPLOADED_STATES = 250_000
LAYER = 10_000
NEIGHBORS = 10_000
MUTUAL = 100_000
"""The pool's size times k, in a search for mutual neighbours."""
QUERIES = 10_000
REPLY_HITS = 1_000_000
"""Queries times k, in one request."""
PROMPTS = 1_024
"""Requests under one receipt, and exchanges in one recording."""
PAGE = 10_000
FILE_BYTES = 2 * 2**30
BODY_BYTES = 256 * 2**20
JSON_BODY_BYTES = 16 * 2**20
BODIES_BYTES = 2 * BODY_BYTES
"""All the large bodies that one server holds at once."""
HEAD_BYTES = 2**20
STALL_SECONDS = 60
JSON_DEPTH = 100
JSON_PARTS = 500_000
"""The arrays, objects and keys in a request or a safetensors header."""
ARCHIVE_ENTRIES = 50_000
ARCHIVE_HEADER_BYTES = 2**14
FETCHED = 200
FETCHED_BYTES = 32 * 2**20
"""Of the tensors in one reply, unless it is one State's."""
SELECTED = 100_000
"""States in one selection."""
ITEMS = 10_000
SETTINGS = 1_000
TRIALS = 1_000_000
"""Runs in one experiment."""
GEOMETRY_VALUES = 2**30
"""That one analysis reads."""
GEOMETRY_LAYERS = 500
STEMS = 100
CURVES = 100
POINTS = 5_000
"""In one projection, or one estimate of dimension."""
LOCAL_NEIGHBORS = 200
NAMES_FOUND = 1_000
TURNS_SHOWN = 100
"""Of those that are bound to one State."""
FAMILY = 500
PLANE_POINTS = 2_000
EDGES_SHOWN = 10_000
"""In one family or one plane."""
TOOL_ITEMS = 100
TOOL_RESULT_LENGTH = 100_000
"""Of one answer to an agent, as JSON."""
ARRAYS = 200_000
"""The members of a .npz, or the parts of a .pt."""
UNPACKED_BYTES = 64 * 2**20
UNPACKED_RATIO = 100
"""Past UNPACKED_BYTES, a file's values may be this many times its own size."""

MAP_WEIGHTS = 200_000_000
MAP_VALUES = 2**28
"""Pairs times both widths in one fit; rows times the target's width in one application."""
ARTIFACT_BYTES = 900 * 2**20
"""A map's or an adapter's weights, which are one SQLite value."""
