"""The time that it takes to find and pick memories among 100,000 turns, just after a write."""

import json
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import manifold
from benchmarks import recall_cases, text
from benchmarks.data import LOCOMO
from benchmarks.measure import Report, Run, timed
from manifold.recall import excerpts

_TURNS = 100_000
_SHORT = 20
"""Half of the turns are one conversation, and the rest are conversations of this length."""


def large_store(samples: list[dict], folder: Path) -> manifold.Store:
    """Repeat LoCoMo's dev half as chats between a user and an assistant."""
    said = [turn["text"] for sample in samples for turn in text.turns_of(sample)]
    turns = [
        {
            "conversation": "long" if number < _TURNS // 2 else f"chat-{number // _SHORT}",
            "speaker": "assistant" if number % 2 else "user",
            "text": words,
        }
        for number, words in enumerate(islice(cycle(said), _TURNS))
    ]
    return text.store_of(turns, folder)


def messages(samples: list[dict]) -> dict[str, list[str]]:
    """Return short questions, LoCoMo's questions about common words, and long chatty messages."""
    return {
        "short questions": [case["question"] for case in recall_cases.load("dev")][:120:2],
        "LoCoMo's questions": [q for sample in samples for q, _ in text.questions(sample)][::13],
        "LoCoMo's turns": [turn["text"] for turn in text.turns_of(samples[0])][::7],
    }


def after_writes(store: manifold.Store, asked: list[str], scope: str | None, folder: Path) -> Run:
    """Store a new turn before each message, and time only the recall."""
    memories, seconds = store.backend.retriever.memories, []
    memories.find("Where is my umbrella?", scope)
    for number, message in enumerate(asked):
        name = f"new-{store.storage.text_index.state().last_turn}"
        turn = {"conversation": name, "speaker": "user", "text": f"My ticket is {number}."}
        (folder / "new.jsonl").write_text(json.dumps(turn))
        store.ingest(folder / "new.jsonl")
        seconds.append(timed(lambda m=message: excerpts.pick(memories.find(m, scope)))[0])
    return Run(1e3 * np.array(seconds), [])


def measure(report: Report, store: manifold.Store, samples: list[dict], folder: Path) -> None:
    for what, asked in messages(samples).items():
        report.note(f"one scope, {what}", after_writes(store, asked, None, folder))
    with store.storage.write():
        for name in store.storage.turns.conversations():
            store.storage.conversations.set_scope([name], name)
    for what, asked in messages(samples).items():
        for scope in ("long", f"chat-{_TURNS // _SHORT - 1}"):
            report.note(
                f"2,500 scopes, in {scope}, {what}", after_writes(store, asked, scope, folder)
            )


def memories(report: Report, folder: Path) -> None:
    if not LOCOMO.exists():
        report.note("recall's speed", "not run: needs LoCoMo in ../shared/data")
        return
    samples = json.loads(LOCOMO.read_text())
    with large_store(samples, folder) as store:
        measure(report, store, samples, folder)
