"""The recorder's peak memory while exchanges wait for deposits that do not come."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import manifold
from benchmarks.measure import Report
from manifold.codecs import safetensors
from manifold.schemas.exchanges import Exchange, Message, SpoolEntry
from manifold.storage import spool

_MODEL = "bench/late"
_EXCHANGES, _HISTORY_CHARACTERS, _NOTES = 200, 50_000, 100_000
_CONVERSATION_LENGTH = 50
_SENTENCE = "The harbour light was moved to the north pier in the spring, and nobody minded. "
_RECORD = """
import pathlib, re, sys
from manifold.api.gateway import recorder
recorder.main(*map(pathlib.Path, sys.argv[1:]))
print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def recorder(report: Report, folder: Path) -> None:
    usual = _EXCHANGES, _HISTORY_CHARACTERS, 0
    longer_backlog = 10 * _EXCHANGES, _HISTORY_CHARACTERS, 0
    longer_histories = _EXCHANGES, 10 * _HISTORY_CHARACTERS, 0
    older_notes = _EXCHANGES, _HISTORY_CHARACTERS, _NOTES
    for number, size in enumerate((usual, longer_backlog, longer_histories, older_notes)):
        what = "{:,} exchanges of {:,} characters, {:,} more waiting".format(*size)
        report.note(what, f"{peak_bytes(folder / str(number), *size) / 1e6:.0f} MB")


def peak_bytes(folder: Path, exchanges: int, characters: int, notes: int) -> int:
    """Spool the exchanges beside older notes, and run a recorder until it has stored them."""
    root, captures = folder / "store", folder / "captures"
    captures.mkdir(parents=True)
    manifold.open(root).close()
    queue = spool.Spool(root, str(captures))
    for number in range(notes):
        queue.waiting.folder.mkdir(parents=True, exist_ok=True)
        note = SpoolEntry(awaited=[f"chatcmpl-{number:032x}"]).model_dump_json()
        (queue.waiting.folder / f"{spool.new_entry()}.json").write_text(note)
    opening, tokens = _SENTENCE * (characters // len(_SENTENCE)), list(range(characters // 4))
    messages: list[Message] = []
    for number in range(exchanges):
        if number % _CONVERSATION_LENGTH == 0:
            messages = [Message(speaker="system", text=f"{number}. {opening}")]
        messages.append(Message(speaker="user", text=_SENTENCE))
        exchange = Exchange(
            model=_MODEL,
            request_id=f"chatcmpl-{number:016x}",
            messages=messages,
            reply=_SENTENCE,
            prompt_token_ids=tokens,
        )
        queue.put(SpoolEntry(exchanges=[exchange]).model_dump_json().encode())
        messages.append(Message(speaker="assistant", text=_SENTENCE))
    _write_deposit(captures, f"chatcmpl-{0:016x}-00000000")  # One, so that Lance is loaded too.
    command = [sys.executable, "-c", _RECORD, str(root), str(captures)]
    kilobytes = subprocess.check_output(command, stdin=subprocess.DEVNULL)
    with manifold.open(root) as store:
        assert (len(store), store.status().spooled) == (1, exchanges + notes - 1)
        assert store.status().new_turns > 2 * exchanges
    return 1024 * int(kilobytes)


def _write_deposit(captures: Path, request: str) -> None:
    tensors = {"residual": np.ones((1, 5376), "f4"), "residual.index": np.array([[0, 59]], "f4")}
    about = {"format": "sigcap-v1", "model": _MODEL, "request_id": request, "token_reduce": "last"}
    (captures / f"{request}.safetensors").write_bytes(safetensors.encode(tensors, about))
