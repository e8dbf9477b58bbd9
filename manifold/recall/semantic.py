"""Match turns by meaning, with all-MiniLM-L6-v2 on ONNX. It needs the `embed` extra.

Each turn is read after the end of the turn before it, so that "it" and a bare answer have a
meaning. The cache keeps a vector for the turn, and one for each token of its meaningful words.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manifold import extras
from manifold.errors import Unavailable
from manifold.propositions import terms
from manifold.recall.visibility import View
from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage, layout
from manifold.storage.catalog.text_index import IndexState
from manifold.storage.column_cache import ColumnCache

MODEL = "Xenova/all-MiniLM-L6-v2"
_WIDTH = 384
_TOKENS = 256
_CONTEXT_TOKENS = 40
_BATCH = 16
_TURNS_PER_STEP = 256
_INT8_SCALE = 400
"""A unit vector's entries, times this, fit in a byte."""
_MATCHING_COSINE = 0.4
"""From this cosine up, a turn matches even if it shares no word with the query."""
_SHAPES = {
    "turn": ("<i8", ()),
    "checksum": ("<i8", ()),
    "vector": ("<f4", (_WIDTH,)),
    "tokens_end": ("<i8", ()),
    "token": ("i1", (_WIDTH,)),
    "offset": ("<i4", ()),
}
"""A row for each turn, and in the last two columns for each token."""


def fetch_model(model: str, file: str, *, megabytes: int) -> tuple[Any, str]:
    """Return a model's tokenizer and the path of its weights, downloading what is not cached."""
    extras.require("embed", "Semantic search", "huggingface_hub", "onnxruntime", "tokenizers")
    import huggingface_hub
    import tokenizers

    def fetch(name: str) -> str:
        try:
            return huggingface_hub.hf_hub_download(model, name, local_files_only=True)
        except OSError:
            return huggingface_hub.hf_hub_download(model, name)

    try:
        vocabulary, weights = fetch("tokenizer.json"), fetch(file)
    except OSError as error:
        raise Unavailable(
            f"{model} ({megabytes} MB) could not be downloaded: {error}. Check the connection to "
            "huggingface.co, or search without `semantic`."
        ) from error
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    return tokenizer, weights


@functools.cache
def _encoder() -> tuple[Any, Any]:
    """Load the tokenizer and the ONNX session."""
    tokenizer, weights = fetch_model(MODEL, "onnx/model.onnx", megabytes=90)
    import onnxruntime

    tokenizer.enable_truncation(_TOKENS)
    return tokenizer, onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])


class Embedding(NamedTuple):
    """A text's unit vectors.

    Attributes:
        vector: The mean over its first 256 tokens.
        tokens: A row for each token of a word.
        offsets: Where each such token's word starts in the text.
        terms: The terms of each such token's word, which are none for a function word.
    """

    vector: Array
    tokens: Array
    offsets: Array
    terms: list[frozenset[str]]


def embed(texts: Sequence[str], contexts: Sequence[str] | None = None) -> list[Embedding]:
    """Embed each text, which the model reads after the end of its context."""
    tokenizer, session = _encoder()
    own = [tokenizer.encode(text[: 20 * _TOKENS]) for text in texts]
    before = [tokenizer.encode(c).ids[1:-1][-_CONTEXT_TOKENS:] for c in contexts or [""] * len(own)]
    inputs = [each.ids[:1] + ids + each.ids[1:] for each, ids in zip(own, before, strict=True)]
    embedded = {}
    by_length = np.argsort([len(ids) for ids in inputs])  # so that a batch needs little padding
    for start in range(0, len(texts), _BATCH):
        batch = by_length[start : start + _BATCH]
        lengths = np.array([len(inputs[i]) for i in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([inputs[i] for i in batch])
        feed = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": np.zeros_like(ids)}
        for i, rows in zip(batch, session.run(None, feed)[0], strict=True):
            rows = np.delete(rows[: len(inputs[i])], slice(1, 1 + len(before[i])), axis=0)
            embedded[i] = _embedding(texts[i], own[i], rows)
    return [embedded[i] for i in range(len(texts))]


def _embedding(text: str, encoding: Any, rows: Array) -> Embedding:
    spans = {
        place: encoding.word_to_chars(word)
        for place, word in enumerate(encoding.word_ids)
        if word is not None
    }
    words = {place: text[slice(*span)].lower() for place, span in spans.items()}
    places = [place for place, word in words.items() if word.isalnum()]
    return Embedding(
        vector=_unit(rows.mean(axis=0)),
        tokens=_unit(rows[places]),
        offsets=np.array([spans[place][0] for place in places], np.int64),
        terms=[terms.of_word(words[place]) for place in places],
    )


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


class Meaning:
    """How near one query is to the turns of a view, and to their words.

    Attributes:
        cosines: Each turn's cosine with the query, by key. It is 0 outside the view.
        matches: The mask of the turns that are near enough to match by meaning alone.
        token_terms: The terms of the word of each of the query's tokens.
    """

    def __init__(self, text: str, view: View, columns: dict[str, Array]) -> None:
        (query,) = embed([text])
        self._tokens, self._columns = query.tokens / _INT8_SCALE, columns
        self._vector, self.token_terms = query.vector, query.terms
        count = np.searchsorted(columns["turn"], view.layout.state.last_turn, "right")
        self.cosines = np.zeros(len(view.layout))
        self.cosines[columns["turn"][:count]] = columns["vector"][:count] @ query.vector
        self.cosines *= view.visible
        self.matches = self.cosines >= _MATCHING_COSINE

    def cosine(self, text: str) -> float:
        """Return the query's cosine with a text that is read by itself."""
        return float(embed([text])[0].vector @ self._vector)

    def nearest_tokens(self, turns: Array) -> Array:
        """Return each query token's best cosine in each turn, as (tokens, turns). Key 0 gives 0."""
        return np.stack([self._cosines(key)[0].max(axis=1, initial=0) for key in turns], axis=1)

    def nearest_words(self, turn: int, span: tuple[int, int]) -> dict[str, float]:
        """Return, for each of the query's terms, its best cosine within a span of a turn."""
        cosines, offsets = self._cosines(turn)
        best = cosines[:, (span[0] <= offsets) & (offsets < span[1])].max(axis=1, initial=0)
        pairs = sorted(zip(best.tolist(), self.token_terms, strict=True), key=lambda p: -p[0])
        # A word of several tokens is as near as the farthest of them.
        return {term: cosine for cosine, word in pairs for term in word}

    def _cosines(self, turn: int) -> tuple[Array, Array]:
        """Return the cosines of the query's tokens with a turn's, and the offsets of those."""
        ends, row = self._columns["tokens_end"], np.searchsorted(self._columns["turn"], turn)
        rows = slice(ends[row - 1] if row else 0, ends[row] if turn else 0)
        tokens = self._columns["token"][rows].astype(np.float32)
        return self._tokens @ tokens.T, self._columns["offset"][rows]


class TurnEmbeddings:
    """Every turn's embedding, in a cache that grows as turns arrive. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._columns = ColumnCache(storage.root / layout.CACHE / "turns", _SHAPES, MODEL)
        self._checked = ("", 0, 0)
        """(generation of the cache, deletions, turn): up to that turn, it matches the catalog."""

    def meaning(self, text: str, view: View) -> Meaning:
        """Compare a query with a view's turns, after embedding new ones. Call it inside a read."""
        state = view.layout.state
        with self._lock, layout.disk_errors(self._storage.root):
            if (
                self._checked != (self._columns.generation, state.deletions, state.last_turn)
                or not self._columns.is_unchanged()
            ):
                with self._columns.editing():
                    self._catch_up(state)
            columns = {name: self._columns[name] for name in _SHAPES}
        return Meaning(text, view, columns)

    def _catch_up(self, state: IndexState) -> None:
        """Check the cached turns against the catalog, and embed the new ones."""
        is_current = self._checked[:2] == (self._columns.generation, state.deletions)
        after = self._checked[2] if is_current else 0
        while batch := self._storage.text_index.texts_after(after, _TURNS_PER_STEP):
            checksums = {row[0]: hashing.checksum(repr(row).encode()) for row in batch}
            cached = self._columns["turn"]
            new = [row for row in batch if not len(cached) or row[0] > cached[-1]]
            old = list(checksums)[: len(batch) - len(new)]
            stored = self._columns["checksum"][np.searchsorted(cached, old)]
            if stored.tolist() != [checksums[turn] for turn in old]:
                self._columns.clear()  # It was made from another history of the catalog.
                after = 0
                continue
            if new:
                self._append(new, [checksums[row[0]] for row in new])
            after = batch[-1][0]
        self._checked = (self._columns.generation, state.deletions, state.last_turn)

    def _append(self, turns: list[tuple[int, str, str, str]], checksums: list[int]) -> None:
        keys, speakers, texts, contexts = zip(*turns, strict=True)
        embedded = embed(
            [f"{s}: {text}" for s, text in zip(speakers, texts, strict=True)], contexts
        )
        tokens, offsets = [], []
        for speaker, each in zip(speakers, embedded, strict=True):
            is_meaningful = np.array([bool(word) for word in each.terms], bool)
            tokens.append(each.tokens[is_meaningful])
            offsets.append(each.offsets[is_meaningful] - len(f"{speaker}: "))
        rows = {
            "turn": np.array(keys),
            "checksum": np.array(checksums),
            "vector": np.array([each.vector for each in embedded]),
            "tokens_end": len(self._columns["token"]) + np.cumsum([len(each) for each in tokens]),
            "token": np.rint(np.concatenate(tokens) * _INT8_SCALE).clip(-127, 127),
            "offset": np.concatenate(offsets),
        }
        self._columns.append(rows)
