"""`python -m benchmarks.merge`: a merge's CPU time and memory, at two sizes ten times apart.

Each source has labelled States of 576 float32 values, and a tenth as many exchanges in chats of
five, each with tokens and a State. Each merge runs in a process of its own.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import manifold
from manifold.codecs import safetensors
from manifold.ingest.sources import SourceFile
from manifold.schemas.exchanges import Exchange, Message, Recording

SIZES = (5_000, 50_000)
WIDTH = 576
CHAT_LENGTH = 5


def fill(store: manifold.Store, count: int) -> None:
    random = np.random.default_rng(0)
    store.add_many(
        random.standard_normal((count, WIDTH), np.float32),
        "org/m",
        5,
        texts=[f"This is sentence number {n}." for n in range(count)],
        metadata=[{"label": n % 2, "split": "train"} for n in range(count)],
    )
    exchanges, deposits = [], []
    for chat in range(count // 10 // CHAT_LENGTH):
        messages: list[Message] = []
        for number in range(CHAT_LENGTH):
            request, reply = f"r{chat}x{number}", f"Reply {number} of chat {chat}."
            messages.append(Message(speaker="user", text=f"Question {number} of chat {chat}?"))
            tokens = list(" ".join(each.text for each in messages).encode())
            fields = {"request_id": request, "reply": reply, "prompt_token_ids": tokens}
            exchanges.append(Exchange(model="org/m", messages=list(messages), **fields))
            messages.append(Message(speaker="assistant", text=reply))
            deposits.append(_deposit(request, random.standard_normal((1, WIDTH), np.float32)))
    for start in range(0, len(exchanges), 1000):
        part = slice(start, start + 1000)
        store.backend.record_exchanges(Recording(exchanges=exchanges[part]), deposits[part])


def _deposit(request: str, row: np.ndarray) -> SourceFile:
    header = {"format": "sigcap-v1", "model": "org/m", "token_reduce": "last"}
    arrays = {"residual": row, "residual.index": np.float32([[0, 5]])}
    return SourceFile(
        request, "deposit", safetensors.encode(arrays, header | {"request_id": request})
    )


def merge(source: str, destination: str) -> None:
    store, start = manifold.open(destination), time.process_time()
    report = store.merge(source)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{report.states:,} States and {report.turns:,} turns new, {report.present:,} present: "
        f"{seconds:.1f} s of CPU, {peak:.0f} MiB at most"
    )


def main() -> None:
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            source, destination = str(Path(folder, "source")), str(Path(folder, "destination"))
            for step in (["fill", str(count)], ["merge", destination], ["merge", destination]):
                subprocess.run([sys.executable, "-m", __spec__.name, source, *step], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [source, "fill", count]:
            fill(manifold.open(source), int(count))
        case [source, "merge", destination]:
            merge(source, destination)
        case _:
            main()
