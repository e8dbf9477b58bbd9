"""spaCy's English tables, read without importing spaCy, so that no query waits for it."""

import functools
import gzip
import importlib.util
import json
from pathlib import Path
from typing import Any


def lookup_table(name: str) -> dict[str, Any]:
    package = importlib.util.find_spec("spacy_lookups_data")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "data" / f"en_{name}.json.gz"
    return dict(json.loads(gzip.decompress(path.read_bytes())))


@functools.cache
def dictionary() -> dict[str, frozenset[str]]:
    """Return the lemmas of each of "noun", "verb", "adj" and "adv"."""
    return {part: frozenset(words) for part, words in lookup_table("lemma_index").items()}
