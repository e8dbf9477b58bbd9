"""The benchmarks' vectors: real activations, as wide as Gemma 4 31B's.

A row is one token's output from GPT-2's blocks 4 to 10, side by side (7 x 768 = 5376), in BF16.
The text is LoCoMo's dialogue where the evaluation data is at hand, and otherwise (or where that
runs out) the language reference that ships with Python.
"""

import json
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

FOLDER = Path(__file__).with_name("data")
LOCOMO = Path(__file__).parents[2] / "shared" / "data" / "locomo" / "locomo-dev.json"
WIDTH = 5376
ROWS = 100_000
QUERIES = 200

_BLOCKS = range(4, 11)
_WINDOW = 128
_WINDOWS = 800


def activations() -> tuple[np.ndarray, np.ndarray]:
    """(rows to store, queries). The queries come from passages that are not stored."""
    path = FOLDER / f"gpt2-{'dialogue' if LOCOMO.exists() else 'reference'}.npy"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        print("Running GPT-2 to make the data; this takes a few minutes, once.", flush=True)
        np.save(path.with_suffix(".new.npy"), np.concatenate(list(_run_gpt2())))
        path.with_suffix(".new.npy").replace(path)
    rows = np.load(path, mmap_mode="r").view(ml_dtypes.bfloat16)
    spare = rows[ROWS + _WINDOW :]
    return rows[:ROWS], spare[np.random.default_rng(0).choice(len(spare), QUERIES, replace=False)]


def isotropic(count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    rows = np.empty((count, WIDTH), ml_dtypes.bfloat16)
    for part in np.array_split(rows, max(1, count // 5000)):
        part[:] = rng.standard_normal(part.shape, np.float32)
    return rows


def mixtures(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """New rows, each a random blend of two real ones."""
    rng = np.random.default_rng(seed)
    first, second = (rows[rng.integers(len(rows), size=count)].astype(np.float32) for _ in "ab")
    second -= first
    second *= rng.random((count, 1), np.float32)
    first += second
    return first.astype(ml_dtypes.bfloat16)


def _text() -> str:
    samples = json.loads(LOCOMO.read_text()) if LOCOMO.exists() else []
    turns = [
        f"{turn['speaker']}: {turn['text']}"
        for sample in samples
        for session in sample["conversation"].values()
        if isinstance(session, list)
        for turn in session
    ]
    return "\n".join(turns + [" ".join(page.split()) for page in pydoc_data.topics.topics.values()])


def _run_gpt2() -> Iterator[np.ndarray]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)
    model = AutoModel.from_pretrained("openai-community/gpt2").eval()
    windows = torch.tensor(tokenizer.encode(_text())[: _WINDOWS * _WINDOW]).view(-1, _WINDOW)
    for batch in windows[np.random.default_rng(0).permutation(len(windows))].split(8):
        with torch.inference_mode():
            hidden = model(batch, output_hidden_states=True, use_cache=False).hidden_states
        rows = torch.cat([hidden[block + 1] for block in _BLOCKS], dim=2).reshape(-1, WIDTH)
        yield rows.bfloat16().view(torch.int16).numpy()
