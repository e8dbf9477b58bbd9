"""A small store of each released format, which every later version must open whole.

`python -m tests.formats` writes the current format's archive. Once released, it never changes.
"""

import numpy as np

from manifold.schemas.exchanges import Recording
from tests.support import BF16, chat, write_aliases, write_deposit, write_transcript


def write_inputs(inbox):
    files = {request: write_deposit(inbox, request, layers=(1, 2)) for request in "abd"}
    write_deposit(inbox, "trace", layers=(2, 2, 2), token_reduce="all", model="/host/org/m")
    write_aliases(inbox / "names.json", {"Ghost": files["b"], "Late": "c-0123abcd.safetensors"})
    turns = chat("talk", *"abcd", text="Hamburger is our code word.", token_ids=[1, 262143])
    write_transcript(inbox / "talk.jsonl", turns)


def fill(store, inbox):
    """Something of everything that a store can hold."""
    write_inputs(inbox)
    store.declare_model("org/m", 8, blocks=4, architecture="toy")
    store.ingest(inbox)
    store.lineage.unlink("a@1", "b@1")
    store.remove("d@1")
    store.add(np.float64([[0.1] * 8]), "org/m", 2, name="Wide", parents=["Ghost"], origin="f64")
    store.lineage.declare_root(store.add(np.array([0, 0], BF16), "tiny", 0, origin="zero"))
    asked = [{"speaker": "user", "text": "Again?"}]
    exchange = {"model": "org/m", "request_id": "e", "messages": asked, "reply": "Yes."}
    mount = {"source": store.get("Ghost").id, "model": "org/m", "engine": "toy", "alpha": 0.5}
    mount |= {"layer": 2, "request_ids": ["e"], "expected": 1, "counted": 1}
    store.backend.record_exchanges(Recording(exchanges=[exchange], mounts=[mount]), [])
    store.ingest(write_deposit(inbox, "e", layers=(2,)))


def contents(store):
    """What a user can see of it, as JSON."""
    return {
        "models": [model.model_dump(mode="json") for model in store.models()],
        "states": [
            {
                **state.model_dump(mode="json"),
                "bytes": state.tensor.tobytes().hex(),
                "metadata": state.metadata,
            }
            for state in store.states()
        ],
        "edges": sorted(map(list, store.lineage.graph().edges(data="kind"))),
        "receipts": [receipt.model_dump(mode="json") for receipt in store.receipts()],
        "turns": [turn.model_dump(mode="json") for c in ("talk", "e") for turn in store.turns(c)],
        "neighbors": [[hit.state.id, round(hit.score, 9)] for hit in store.neighbors("Ghost")],
    }
