"""How well traces find their own topic, by their plain means and by search, which skips sinks.

The sentences are model-written, five on each of four topics. Precision@4 is the share of each one's
four nearest that are on its topic, and chance is 4/19.
"""

from pathlib import Path

import numpy as np

import manifold
from benchmarks.measure import Report

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_LAYERS = (2, 5, 15, 29)
_K = 4
_TOPICS = {
    "weather": [
        "Heavy rain is expected tonight.",
        "A cold wind blew in from the north.",
        "Thick fog covered the valley at dawn.",
        "The storm brought hail and thunder.",
        "Tomorrow will be sunny and warm.",
    ],
    "music": [
        "The orchestra played a slow symphony.",
        "She tuned her guitar before the show.",
        "His new album has twelve songs.",
        "The choir sang in perfect harmony.",
        "A drummer keeps the rhythm steady.",
    ],
    "medicine": [
        "The doctor prescribed antibiotics.",
        "Her fever fell after the injection.",
        "Surgeons repaired the torn ligament.",
        "This vaccine protects against measles.",
        "The patient has high blood pressure.",
    ],
    "programming": [
        "The compiler reported a syntax error.",
        "This function returns a list of integers.",
        "We fixed the bug in the database query.",
        "Python scripts are easy to debug.",
        "A null pointer crashed the server.",
    ],
}


def sinks(report: Report, folder: Path) -> None:
    topic_of = {text: topic for topic, texts in _TOPICS.items() for text in texts}
    engine = manifold.TorchEngine(_MODEL, device="cpu", dtype="float32")
    with manifold.open(folder / "store") as store:
        runs = store.capture(engine, list(topic_of), _LAYERS, "all")
        for layer in _LAYERS:
            traces = [run.by_layer[layer] for run in runs]
            means = np.array([trace.tensor.mean(axis=0) for trace in traces])
            spaces = {
                "plain mean": store.add_many(means, "means", layer),
                "without sinks": [trace.id for trace in traces],
            }
            for label, ids in spaces.items():
                topics = dict(zip(ids, topic_of.values(), strict=True))
                report.note(f"layer {layer}, {label}", _score(store, topics))


def _score(store: manifold.Store, topics: dict[str, str]) -> str:
    ranked = {state: store.neighbors(state, k=len(topics)) for state in topics}
    same = [topics[hit.state.id] == topics[s] for s, hits in ranked.items() for hit in hits[:_K]]
    lowest = min(hits[-1].score for hits in ranked.values())
    return f"precision@{_K} {np.mean(same):.2f}, lowest cosine {lowest:.4f}"
