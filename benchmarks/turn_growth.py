"""How recall, the lineage walks and recording grow with ten times the turns.

Every reply has a State, and one conversation in ten opens with a `parent` that never arrives.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import manifold
from benchmarks.measure import Report, medians
from manifold import operations
from manifold.codecs import safetensors
from manifold.ingest.sources import SourceFile
from manifold.schemas.exchanges import Exchange, MemoryQuery, Message, Recording

_MODEL, _WIDTH = "bench/turns", 64
_SHORT = 20
_THINGS = ("bicycle", "kettle", "violin", "passport", "ladder", "umbrella", "camera", "tent")
_QUESTION = "Where do I keep my violin?"


def turns(report: Report, folder: Path, small: int = 2_000, rounds: int = 3) -> None:
    for shape, length in (("short conversations", _SHORT), ("one conversation", 10 * small)):
        stores = [_store(folder / f"{length}-{n}", n, length) for n in (small, 10 * small)]
        few, many = (
            _work(store, n, length) for store, n in zip(stores, (small, 10 * small), strict=True)
        )
        for what in few:
            # Ten calls against one, so that both pay for as many garbage collections.
            seconds = medians({"few": partial(_ten_times, few[what]), "many": many[what]}, rounds)
            a, b = 1e2 * seconds["few"], 1e3 * seconds["many"]
            report.note(
                f"{what}, {small:,} and {10 * small:,} turns in {shape}",
                f"{a:.1f} ms, {b:.1f} ms: {b / a:.3g}x",
            )
        for store in stores:
            store.close()


def _ten_times(call: Callable[[], object]) -> None:
    for _ in range(10):
        call()


def _said(number: int) -> Message:
    thing = _THINGS[number // 2 % len(_THINGS)]
    if number % 2:
        return Message(speaker="assistant", text=f"Noted, that is where your {thing} is.")
    return Message(speaker="user", text=f"I keep my {thing} in locker {number}.")


def _request(number: int) -> str:
    """Return the id of the request that gave the turn with this number."""
    return f"chatcmpl-{number:016x}"


def _deposit(number: int) -> bytes:
    row = np.random.default_rng(number).standard_normal((1, _WIDTH), np.float32)
    about = {"format": "sigcap-v1", "model": _MODEL, "token_reduce": "last"}
    tensors = {"residual": row, "residual.index": np.zeros((1, 2), "f4")}
    return safetensors.encode(tensors, about | {"request_id": _request(number)})


def _store(folder: Path, total: int, length: int) -> manifold.Store:
    """Ingest so many turns, in conversations of one length, with their deposits."""
    files = folder / "files"
    files.mkdir(parents=True)
    lines = []
    for number in range(total):
        said = _said(number)
        turn = {
            "conversation": f"chat-{number // length}",
            "speaker": said.speaker,
            "text": said.text,
        }
        if number % 2:
            turn["request_id"] = _request(number)
            (files / f"{_request(number)}.safetensors").write_bytes(_deposit(number))
        elif number % (10 * length) == length:
            turn["parent"] = _request(2**60 + number)
        lines.append(json.dumps(turn))
    (files / "turns.jsonl").write_text("\n".join(lines))
    store = manifold.open(folder / "store")
    store.ingest(files)
    shutil.rmtree(files)
    return store


def _work(store: manifold.Store, total: int, length: int) -> dict[str, Callable[[], object]]:
    """Return the calls to time, on the store's last conversation."""
    start = max(total - length, 0)
    first, last = _request(start + 1), _request(total - 1)
    messages, numbers = [_said(number) for number in range(start, total)], count(total, 2)
    place = {"model": _MODEL, "conversation": f"chat-{start // length}"}

    def record() -> None:
        number = next(numbers)
        asked, reply = _said(number), _said(number + 1)
        exchange = Exchange(
            **place,
            messages=[*messages, asked],
            continues=len(messages),
            request_id=_request(number + 1),
            reply=reply.text,
        )
        deposit = SourceFile("", "deposit", _deposit(number + 1))
        store.backend.record_exchanges(Recording(exchanges=[exchange]), [deposit])
        messages.extend([asked, reply])

    def recall_in_chat() -> None:
        asked = Message(speaker="user", text=_QUESTION)
        query = MemoryQuery(**place, messages=[*messages, asked], continues=len(messages))
        store.backend.call(operations.find_passages, query)

    return {
        "recall": partial(store.recall, _QUESTION),
        "recall by vector": partial(store.recall, ref=last),
        "recall within a lineage": partial(store.recall, _QUESTION, within=last),
        "recall by attention": partial(store.recall, _QUESTION, within=last, attend=True),
        "ancestors": partial(store.lineage.ancestors, last),
        "descendants": partial(store.lineage.descendants, first),
        "path": partial(store.lineage.path, first, last),
        "history": partial(store.history, last),
        "recording the next turn": record,
        "recall for the next turn": recall_in_chat,
    }
