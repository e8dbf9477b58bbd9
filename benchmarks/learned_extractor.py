"""The rules against a sentence encoder with a linear classifier, on the same unseen sentences.

    python -m benchmarks.learned_extractor LABELLED.jsonl

The file is halved by a hash of each text. The rules were written with the first half in view, the
classifier is fitted to that half, and both are scored on the other. Only kinds are learned.
"""

import hashlib
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from manifold.propositions.evaluation import (
    LABELS,
    Extractor,
    LabelledSentence,
    Prediction,
    evaluate,
    read_rows,
)
from manifold.propositions.extractor import extract_propositions

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PENALTIES = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0)


def is_seen(row: LabelledSentence) -> bool:
    return hashlib.md5(row.text.encode()).digest()[0] % 2 == 0


def learned(training: list[LabelledSentence]) -> Extractor:
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)

    @torch.inference_mode()
    def features(text: str) -> torch.Tensor:
        tokens = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state
        mean = tokens[0].mean(dim=0)
        return torch.cat([mean / mean.norm(), torch.ones(1)])

    weights = _ridge(
        torch.stack([features(row.text) for row in training]),
        torch.tensor([LABELS.index(row.kind) for row in training]),
    )

    def extract(text: str) -> list[Prediction]:
        kind = LABELS[int((features(text) @ weights).argmax())]
        return [] if kind == "none" else [Prediction(kind, negated=False)]

    return extract


def _ridge(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Ridge regression on one-hot labels, with the penalty that does best left-one-out."""
    targets = torch.eye(len(LABELS))[labels]
    gram = features @ features.T

    def inverse(penalty: float) -> torch.Tensor:
        return torch.linalg.inv(gram + penalty * torch.eye(len(gram)))

    def hits(penalty: float) -> int:
        solved = inverse(penalty)
        left_out = targets - solved @ targets / solved.diagonal()[:, None]
        return int((left_out.argmax(dim=1) == labels).sum())

    return features.T @ inverse(max(_PENALTIES, key=hits)) @ targets


def main(path: Path) -> None:
    torch.set_num_threads(1)
    rows = read_rows(path)
    seen = [row for row in rows if is_seen(row)]
    unseen = [row for row in rows if not is_seen(row)]
    print("| extractor | half | rows | macro-F1 | real | written | negation F1 | ms a row |")
    print("| --- " * 8 + "|")
    _report("rules", "seen", extract_propositions, seen)
    _report("rules", "unseen", extract_propositions, unseen)
    _report("learned", "unseen", learned(seen), unseen)


def _report(name: str, half: str, extract: Extractor, rows: list[LabelledSentence]) -> None:
    extract("Loading is not timed. This does it.")
    start = time.perf_counter()
    result = evaluate(extract, rows)
    milliseconds = 1000 * (time.perf_counter() - start) / len(rows)
    figures = [scores and scores.macro_f1 for scores in (result.all, result.real, result.written)]
    figures += [result.all.negation_f1 if name == "rules" else None, milliseconds]
    cells = " | ".join("-" if figure is None else f"{figure:.2f}" for figure in figures)
    print(f"| {name} | {half} | {len(rows)} | {cells} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
