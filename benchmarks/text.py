"""Text search: evidence recall on LoCoMo's dev half, and speed on 100,000 turns against bm25s.

For recall, each of LoCoMo's conversations is a store, and each of its sessions a conversation. This
measures the retrieval of text, and says nothing about search over activations.
"""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

import bm25s
import numpy as np
import Stemmer

import manifold
from benchmarks.data import LOCOMO
from benchmarks.measure import K, Report, Run, timed

_TURNS = 100_000


def sessions(sample: dict) -> Iterator[tuple[str, list[dict]]]:
    return (
        (name, turns) for name, turns in sample["conversation"].items() if isinstance(turns, list)
    )


def questions(sample: dict) -> Iterator[tuple[str, set[str]]]:
    """Each question of categories 1 to 4, with the turns that answer it."""
    known = {turn["dia_id"] for _, turns in sessions(sample) for turn in turns}
    for item in sample["qa"]:
        cited = re.findall(r"D:?(\d+):(\d+)", " ".join(item["evidence"]))
        evidence = {f"D{int(session)}:{int(turn)}" for session, turn in cited} & known
        if item["category"] != 5 and evidence:
            yield item["question"], evidence


def store_of(turns: list[dict], folder: Path) -> manifold.Store:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "transcript.jsonl").write_text("".join(f"{json.dumps(turn)}\n" for turn in turns))
    store = manifold.open(folder / "store")
    assert store.ingest(folder / "transcript.jsonl").turns == len(turns)
    return store


def turns_of(sample: dict) -> list[dict]:
    return [
        {
            "conversation": name,
            "id": turn["dia_id"],
            "speaker": turn["speaker"],
            "text": turn["text"],
        }
        for name, turns in sessions(sample)
        for turn in turns
    ]


def evidence_recall(store: manifold.Store, sample: dict, **options: object) -> list[float]:
    return [
        len(evidence & {hit.turn.id for hit in store.search_text(question, K, **options)})
        / len(evidence)
        for question, evidence in questions(sample)
    ]


def through_recall(store: manifold.Store, sample: dict) -> list[float]:
    """Like `evidence_recall`, for recall, which offers only the turns that seem to answer."""
    return [
        len(evidence & {o.evidence.turn.id for o in store.recall(question, k=K, stateless=True)})
        / len(evidence)
        for question, evidence in questions(sample)
    ]


def locomo(report: Report, folder: Path) -> None:
    if not LOCOMO.exists():
        report.note("text search", "not run: needs LoCoMo in ../shared/data")
        return
    samples = json.loads(LOCOMO.read_text())
    stores = [store_of(turns_of(sample), folder / sample["sample_id"]) for sample in samples]
    for label, semantic in [("base install", False), ("semantic", True)]:
        shares = [
            evidence_recall(*pair, semantic=semantic) for pair in zip(stores, samples, strict=True)
        ]
        report.figure(f"evidence recall@10, {label}", np.concatenate(shares).mean(), "")
        report.note("  by conversation", ", ".join(f"{np.mean(share):.3f}" for share in shares))
    offered = [through_recall(*pair) for pair in zip(stores, samples, strict=True)]
    report.note("evidence recall@10 through `recall`", f"{np.concatenate(offered).mean():.3f}")
    _speed(report, samples, folder / "large")


def _speed(report: Report, samples: list[dict], folder: Path) -> None:
    """The dev half is repeated, so every term keeps its share of the turns."""
    once = [(sample["sample_id"], turn) for sample in samples for turn in turns_of(sample)]
    turns = [
        {**turn, "conversation": f"{copy}/{name}/{turn['conversation']}"}
        for copy in range(_TURNS // len(once) + 1)
        for name, turn in once
    ][:_TURNS]
    seconds, store = timed(lambda: store_of(turns, folder))
    report.note(f"ingest, extraction and indexing of {_TURNS:,} turns", f"{seconds:.0f} s")

    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    peer = bm25s.BM25()
    corpus = bm25s.tokenize([f"{turn['speaker']}: {turn['text']}" for turn in turns], **options)
    peer.index(corpus, show_progress=False)

    def ask_peer(question: str) -> object:
        return peer.retrieve(bm25s.tokenize(question, **options), k=K, show_progress=False)

    # No question is timed twice, since Manifold keeps the postings of common terms.
    asked = [question for sample in samples for question, _ in questions(sample)]
    random.Random(0).shuffle(asked)
    turns_taken = [
        Run.interleaved([(store.search_text, part), (ask_peer, part)], rounds=1)
        for part in (asked[start::6] for start in range(6))
    ]
    ours, theirs = (Run.joined(runs) for runs in zip(*turns_taken, strict=True))
    report.note(f"text search of {_TURNS:,} turns", f"Manifold {ours}; bm25s {theirs}")
    report.figure("text search time, over bm25s's", ours.median / theirs.median)
