"""Match turns by meaning, with all-MiniLM-L6-v2 on ONNX. It needs the `embed` extra."""

import functools
import threading
from typing import Any

import numpy as np

from manifold import extras
from manifold.errors import Unavailable
from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage, layout
from manifold.storage.catalog.text_index import IndexState
from manifold.storage.column_cache import ColumnCache

MODEL = "Xenova/all-MiniLM-L6-v2"
_WIDTH = 384
_TOKENS = 256
_BATCH = 16
_TURNS_PER_STEP = 1024


@functools.cache
def _encoder() -> tuple[Any, Any]:
    """Load the tokenizer and the ONNX session, downloading them only if they are not cached."""
    extras.require("embed", "Semantic search", "huggingface_hub", "onnxruntime", "tokenizers")
    import huggingface_hub
    import onnxruntime
    import tokenizers

    def fetch(file: str) -> str:
        try:
            return huggingface_hub.hf_hub_download(MODEL, file, local_files_only=True)
        except OSError:
            return huggingface_hub.hf_hub_download(MODEL, file)

    try:
        vocabulary, weights = fetch("tokenizer.json"), fetch("onnx/model.onnx")
    except OSError as error:
        raise Unavailable(
            f"{MODEL} (90 MB) could not be downloaded: {error}. Check the connection to "
            "huggingface.co, or search without `semantic`."
        ) from error
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
    tokenizer.enable_truncation(_TOKENS)
    tokenizer.enable_padding()
    return tokenizer, onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])


def embed(texts: list[str]) -> Array:
    """Embed each text as a unit vector: the mean over its first 256 tokens."""
    tokenizer, session = _encoder()
    vectors = np.empty((len(texts), _WIDTH), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # so that a batch needs little padding
    for start in range(0, len(texts), _BATCH):
        batch = by_length[start : start + _BATCH]
        encoded = tokenizer.encode_batch([texts[i][: 20 * _TOKENS] for i in batch])
        ids, mask = (
            np.array([getattr(e, part) for e in encoded]) for part in ("ids", "attention_mask")
        )
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        vectors[batch] = (session.run(None, feed)[0] * mask[:, :, None]).sum(axis=1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


class TurnEmbeddings:
    """Every turn's embedding, in a cache that grows as turns arrive. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        shapes = {"turn": ("<i8", ()), "checksum": ("<i8", ()), "vector": ("<f4", (_WIDTH,))}
        self._columns = ColumnCache(storage.root / layout.CACHE / "turns", shapes, MODEL)
        self._checked = ("", 0, 0)
        """(generation of the cache, deletions, turn): up to that turn, it matches the catalog."""

    def cosines(self, text: str, state: IndexState) -> Array:
        """Return each turn's cosine with the text, by key. Call it inside a catalog read."""
        with self._lock, layout.disk_errors(self._storage.root):
            if (
                self._checked != (self._columns.generation, state.deletions, state.last_turn)
                or not self._columns.is_unchanged()
            ):
                with self._columns.editing():
                    self._catch_up(state)
            turns, vectors = self._columns["turn"], self._columns["vector"]
        count = np.searchsorted(turns, state.last_turn, "right")
        cosines = np.zeros(state.last_turn + 1)
        cosines[turns[:count]] = vectors[:count] @ embed([text])[0]
        return cosines

    def _catch_up(self, state: IndexState) -> None:
        """Check the cached turns against the catalog, and embed the new ones."""
        is_current = self._checked[:2] == (self._columns.generation, state.deletions)
        after = self._checked[2] if is_current else 0
        while batch := self._storage.text_index.texts_after(after, _TURNS_PER_STEP):
            texts = {turn: f"{speaker}: {text}" for turn, speaker, text in batch}
            checksums = {turn: hashing.checksum(text.encode()) for turn, text in texts.items()}
            cached = self._columns["turn"]
            new = [turn for turn in texts if not len(cached) or turn > cached[-1]]
            old = list(texts)[: len(texts) - len(new)]
            stored = self._columns["checksum"][np.searchsorted(cached, old)]
            if stored.tolist() != [checksums[turn] for turn in old]:
                self._columns.clear()  # It was made from another history of the catalog.
                after = 0
                continue
            rows = {"turn": np.array(new), "checksum": np.array([checksums[turn] for turn in new])}
            if new:
                self._columns.append({**rows, "vector": embed([texts[turn] for turn in new])})
            after = batch[-1][0]
        self._checked = (self._columns.generation, state.deletions, state.last_turn)
