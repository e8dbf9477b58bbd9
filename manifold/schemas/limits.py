"""Limits on input. Each is far above real use, and is listed in docs/limits.md."""

NAME_LENGTH = 200
LABEL_LENGTH = 1024
"""Refs, request ids, model strings, sessions, conversations and speakers."""
TEXT_LENGTH = 1_000_000
QUERY_LENGTH = 20_000
TEXT_HITS = 1_000
WIDTH = 262_144
LAYER = 10_000
NEIGHBORS = 10_000
MUTUAL = 100_000
"""The pool's size times k, in a search for mutual neighbours."""
QUERIES = 10_000
PROMPTS = 1_024
"""Requests under one receipt, and exchanges in one recording."""
PAGE = 10_000
FILE_BYTES = 2 * 2**30
BODY_BYTES = 256 * 2**20
JSON_BODY_BYTES = 16 * 2**20
