"""Stores to merge, filled as the gateway fills them, and what a user can read back from one."""

import numpy as np

import manifold
from manifold.ingest.sources import SourceFile
from manifold.schemas.exchanges import Exchange, Message, Recording
from tests.support import safetensors_bytes


def say(store, request, *texts, traced=False, **fields):
    """Record an exchange, and return its State. The texts alternate, and the last is the reply."""
    *history, reply = texts
    exchange = Exchange(
        model="org/m",
        request_id=request,
        messages=[
            Message(speaker=("user", "assistant")[number % 2], text=text)
            for number, text in enumerate(history)
        ],
        reply=reply,
        prompt_token_ids=list(" ".join(history).encode()),
        token_ids=list(reply.encode()),
        **fields,
    )
    rows = np.float32(np.random.default_rng(list(f"{request}{reply}".encode())).normal(size=(3, 8)))
    index = np.float32([[-2, 3], [-1, 3], [0, 3]])  # A trace has rows of the prompt.
    start, policy = (0, "all") if traced else (2, "last")
    header = {"format": "sigcap-v1", "model": "org/m", "token_reduce": policy}
    data = safetensors_bytes(
        {"residual": rows[start:], "residual.index": index[start:]},
        header | {"request_id": f"{request}-0123abcd"},
    )
    deposits = [SourceFile("deposit.safetensors", "deposit", data)]
    recorded = store.backend.record_exchanges(Recording(exchanges=[exchange]), deposits)
    return next(iter(recorded.states[0]), None)


def history(store, ref):
    try:
        return store.history(ref)
    except manifold.NoAncestry:
        return None


def spoken(store):
    return {c.name: [turn.text for turn in store.turns(c.name)] for c in store.conversations()}


def contents(store):
    """Everything that a merge must bring, read through the public calls."""
    turns = [turn for name in sorted(spoken(store)) for turn in store.turns(name)]
    return {
        "states": {
            state.id: (
                state.model_dump(),
                state.text,
                {key: (type(value), value) for key, value in state.metadata.items()},
                [
                    None if array is None else (array.dtype, array.shape, array.tobytes())
                    for array in (state.tensor, state.positions, state.logits, state.token_ids)
                ],
                history(store, state),
            )
            for state in store.states()
        },
        "edges": sorted(store.lineage.graph().edges(data="kind")),
        "receipts": sorted(store.receipts(), key=lambda each: each.id),
        "conversations": sorted(store.conversations(), key=lambda each: each.name),
        "turns": turns,
        "tokens": [
            store.tokens(turn.conversation, turn.position).token_ids
            for turn in turns
            if turn.token_count
        ],
        "propositions": sorted(each.model_dump_json() for each in store.propositions()),
    }


def files(folder):
    """The bytes of every file, less SQLite's own, which come and go with a connection."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not path.name.endswith(("-wal", "-shm"))}


def is_on_disk(store, content):
    return any(path.is_file() and content in path.read_bytes() for path in store.path.rglob("*"))


def codes(notices):
    return [notice.code for notice in notices]


def brought(report):
    return report.states, report.turns, report.receipts, report.updated
