"""What each released format wrote, which every later version must open whole.

`python -m tests.formats` writes the current format's archive. Once released, it never changes.

`format-1.tar.xz` was written by commit 763ad1d. It holds:

    store/         a store with something of everything, and two exchanges waiting in its spool
    bucket/        the objects of its backup: three snapshots, of which the store is the last
    behind/        a second store, which has pulled only the first
    inbox/         the files that were ingested
    captures/      the deposits that the spooled exchanges wait for
    expected.json  what that release read back: at each snapshot, and after recording the spool

`format-2.tar.xz` was written by version 0.2.0. Its store also has scopes, recall, checkpoints and
labels, and beside the same folders it holds:

    pruned/        that backup after a prune
    model/         the tiny model that made the checkpoints

`format-1.zip` is a smaller store, made by `fill`, with its inbox and its `contents`.

`sinks-1.tar.xz`, also by that commit, has traces with attention sinks, whose search vectors format
2 changes. `test_search_vectors.py` lists them. It holds:

    store/         those traces, and the search cache of a query
    bucket/        its backup: the first two States, and then all
    behind/        a store that has pulled the first snapshot
    cut-off/       a store whose first pull stopped just before its commit
"""

import numpy as np

import manifold
from manifold.api.gateway.recorder import Recorder
from manifold.schemas.exchanges import Recording
from manifold.storage.spool import Spool
from tests.support import BF16, chat, write_aliases, write_deposit, write_transcript

CAPTURES = "/captures"
"""A spool is named after its engine's folder of captures. An archive's is named after this one."""

CHAT_MODEL = "org/chat"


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


def dumped(records):
    return [record.model_dump(mode="json") for record in records]


def contents(store, conversations):
    """States, lineage, receipts, a search, and the turns of these conversations."""
    return {
        "models": dumped(store.models()),
        "states": [
            {
                **state.model_dump(mode="json"),
                "bytes": state.tensor.tobytes().hex(),
                "text": state.text,
                "metadata": state.metadata,
            }
            for state in store.states()
        ],
        "edges": sorted(map(list, store.lineage.graph().edges(data="kind"))),
        "receipts": dumped(store.receipts()),
        "turns": [turn for name in conversations for turn in dumped(store.turns(name))],
        "neighbors": [[hit.state.id, round(hit.score, 9)] for hit in store.neighbors("Ghost")],
    }


def memories(store):
    """Scopes and branches, checkpoints, and the history and memories that Ana's replies had."""
    replies = [
        turn.id
        for conversation in store.conversations("ana")
        for turn in store.turns(conversation.name)
        if turn.speaker == "assistant"
    ]
    bos = store.recall("What colour is my bike?", "org/m", scope="bo")
    return {
        "conversations": {
            each.name: [each.scope, each.branched_from] for each in store.conversations()
        },
        "checkpoints": dumped(store.checkpoints()),
        "histories": [store.history(reply) for reply in replies],
        "recalled": dumped(map(store.recalled, replies)),
        "remembered": [offer.evidence.turn.text for offer in bos],
    }


def full_contents(store):
    """`contents` and `memories`, and tokens, propositions, the text index and the lab's work."""
    conversations = sorted({state.conversation for state in store.states()} - {None})
    experiments = manifold.experiments.ls(store)
    adapters = [manifold.adapters.get(store, card) for card in manifold.adapters.ls(store)]
    return contents(store, conversations) | {
        "memories": memories(store),
        "tokens": [
            store.tokens(name, turn.position).model_dump(include={"tokenizer", "token_ids"})
            for name in conversations
            for turn in store.turns(name)
            if turn.token_count
        ],
        "propositions": dumped(store.propositions("kiln")),
        "text_search": sorted(
            [hit.turn.conversation, hit.turn.position] for hit in store.search_text("hamburger")
        ),
        "experiments": dumped(experiments),
        "trials": [manifold.experiments.blind(store, each.hash) for each in experiments],
        "raters": [
            dumped(manifold.experiments.report(store, each.hash).raters) for each in experiments
        ],
        "maps": dumped(manifold.maps.ls(store)),
        "adapters": dumped(manifold.adapters.ls(store)),
        "weights": [each.weights.up.tolist() + each.weights.down.tolist() for each in adapters],
        "studies": [
            manifold.geometry.get(store, each.id).model_dump(mode="json")
            for each in manifold.geometry.ls(store)
        ],
    }


def rename_spool(root, captures):
    """Name a store's one spool, and its folder of waiting notes, after this folder of captures."""
    for folder in list((root / "spool").iterdir()):
        folder.rename(Spool(root, captures).folder.with_suffix(folder.suffix))


def record_spool(store, captures):
    """Record an archived store's spool, as a gateway would whose engine writes to `captures`."""
    rename_spool(store.path, str(captures))
    assert Recorder(store.storage, captures).step() is None


def upload(archive, s3, bucket):
    """Put the backup of an unpacked archive in a bucket."""
    name, prefix = bucket.removeprefix("s3://").split("/")
    for path in archive.glob("bucket/*/*"):
        s3.put_object(
            Bucket=name, Key=f"{prefix}/{path.parent.name}/{path.name}", Body=path.read_bytes()
        )
