"""Judge whether one sentence follows from another, with a small model. It needs the `embed` extra.

The model is a RoBERTa classifier of six layers. NumPy runs it, so that recall needs no torch.
"""

import functools
from typing import Any

import numpy as np
import safetensors.numpy

from manifold.recall import semantic
from manifold.schemas.tensors import Array

MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
_LAYERS = 6
_HEADS = 12
_TOKENS = 96
_FIRST_POSITION = 2
_EPSILON = 1e-5
_ENTAILMENT = 1
"""Its place among the model's labels, between contradiction and neutral."""


@functools.cache
def _model() -> tuple[Any, dict[str, Array]]:
    tokenizer, weights = semantic.fetch_model(MODEL, "model.safetensors", megabytes=330)
    tokenizer.enable_truncation(_TOKENS)
    return tokenizer, safetensors.numpy.load_file(weights)


def probability(premise: str, hypothesis: str) -> float:
    """Return how likely it is that the hypothesis follows from the premise."""
    tokenizer, weights = _model()

    def linear(name: str, rows: Array) -> Array:
        return np.asarray((weights[f"{name}.weight"] @ rows.T).T + weights[f"{name}.bias"])

    def norm(name: str, rows: Array) -> Array:
        centred = rows - rows.mean(axis=-1, keepdims=True)
        unit = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + _EPSILON)
        scale, shift = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return np.asarray(unit * scale + shift)

    ids = tokenizer.encode(premise, hypothesis).ids
    words, positions, types = (
        weights[f"roberta.embeddings.{table}_embeddings.weight"]
        for table in ("word", "position", "token_type")
    )
    rows = norm("roberta.embeddings", words[ids] + positions[_FIRST_POSITION:][: len(ids)] + types)
    for layer in (f"roberta.encoder.layer.{number}" for number in range(_LAYERS)):
        parts = (linear(f"{layer}.attention.self.{p}", rows) for p in ("query", "key", "value"))
        attended = linear(f"{layer}.attention.output.dense", _attend(*parts))
        rows = norm(f"{layer}.attention.output", rows + attended)
        inner = _gelu(linear(f"{layer}.intermediate.dense", rows))
        rows = norm(f"{layer}.output", rows + linear(f"{layer}.output.dense", inner))
    logits = linear("classifier.out_proj", np.tanh(linear("classifier.dense", rows[0])))
    return float(_softmax(logits)[_ENTAILMENT])


def _attend(*parts: Array) -> Array:
    query, key, value = (part.reshape(len(part), _HEADS, -1).swapaxes(0, 1) for part in parts)
    shares = _softmax(query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5)
    return np.asarray((shares @ value).swapaxes(0, 1).reshape(parts[0].shape))


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _gelu(rows: Array) -> Array:
    """The usual approximation by tanh, since NumPy has no error function."""
    return np.asarray(rows / 2 * (1 + np.tanh(0.7978846 * rows * (1 + 0.044715 * rows * rows))))
