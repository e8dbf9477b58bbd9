"""What the explorer's tests look at: the demo's States, some awkward ones, and two reports."""

import json

import numpy as np
import pytest

from manifold.errors import Unverified
from tests.support import ROOT, dialogue, write_deposit, write_transcript
from tests.support.tiny_reports import add_reports

DEMO = "HuggingFaceTB/SmolLM2-135M"
MARKUP = "<img src=x onerror=alert(1)>"
ODD_MODEL = f"org/{MARKUP}&#?"
ODD_NAME = f'{MARKUP} "%&#?' + "w" * 60
ODD_TEXT = f"😀𝒳 </p><script>alert(1)</script> The kiln is hot. {MARKUP}"  # noqa: RUF001
CHAT = "org/chat"
LONG_NAME = "L" * 200
REVERSING = "We met. \u2069\u202eevil. So it goes."  # The first control would end a `<bdi>`.


def fill(store, folder):
    store.ingest(ROOT / "manifold" / "samples" / "captures", restore=True)
    add_odd_states(store, folder)
    add_chats(store, folder)
    settings = 'max_tokens = 2\narms = ["none", "source", "random"]'
    add_reports(store, folder, title=MARKUP, settings=settings, prompts="hi\nhello\n")


def add_odd_states(store, folder):
    rows = np.random.default_rng(0).normal(size=(400, 8)).astype(np.float32)
    store.ingest(write_deposit(folder, f"{MARKUP}1", file_name="a.safetensors", model=ODD_MODEL))
    store.ingest(write_transcript(folder / "t.jsonl", dialogue(MARKUP, "Is it?", ODD_TEXT)))
    marks = [("The kiln is hot.", "fact"), ("is hot", "insight")]
    lines = [
        json.dumps({"conversation": MARKUP, "position": 2, "text": t, "kind": k, "keys": ["kiln"]})
        for t, k in marks
    ]
    store.import_propositions("\n".join(lines).encode())
    odd = store.name(store.states(ODD_MODEL)[0], ODD_NAME)

    rows[0] *= 100
    with pytest.warns(UserWarning, match="No State in this store"):
        store.add(rows[:20], ODD_MODEL, 3, name="Trace", parents=[odd, "f" * 32])
    store.remove(store.add(rows[1], ODD_MODEL, 3, parents="Trace"))
    for trace in np.split(rows[20:100], 8):
        store.add(trace, ODD_MODEL, 3)
    store.add_many(rows[100:], "org/plain", 3)
    report = {"model": ODD_MODEL, "engine": MARKUP, "request_ids": ["r"], "alpha": 0.5}
    with pytest.raises(Unverified):
        store.report_mount(odd, counted=0, **report)


def add_chats(store, folder):
    """Two conversations that go by a completion's id, and a named one."""
    chats = {
        "cmpl-a": ["Why is the sky blue?"],
        "chatcmpl-b": [REVERSING],
        "tea": ["Hot?", "Milk?"],
    }
    for name, prompts in chats.items():
        for n in range(len(prompts)):
            store.ingest(write_deposit(folder, f"{name}{n + 1}", model=CHAT))
        texts = [text for prompt in prompts for text in (prompt, "Yes.")]
        store.ingest(write_transcript(folder / f"{name}.jsonl", dialogue(name, *texts)))
    store.name("cmpl-a1", LONG_NAME)
    mark = {"conversation": "chatcmpl-b", "position": 1, "text": "evil.", "kind": "fact"}
    store.import_propositions(json.dumps(mark | {"keys": ["evil"]}).encode())
