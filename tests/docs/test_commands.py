"""Each page's commands run in order, among the files and States that the page takes for granted.

A tiny model lies in a folder with the hub model's name, so the commands run as they are written.
"""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import manifold
from manifold.cli.demo import SAMPLES
from tests.docs import manual
from tests.support import ROOT, chat, write_deposit, write_transcript
from tests.support.tiny_models import CHAT_TEMPLATE, save_tiny_lora, save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M"
# As deep as the real one. A fifth of its tokens end a reply, which keeps replies short.
DEEP = {"num_hidden_layers": 30, "eos_token_id": list(range(2, 54))}
WORDS = "fig yew elm oak ash fir box bay".split()
ENDLESS = {"serve", "gateway", "--watch"}
FAR_AWAY = {"--engine", "--endpoint-url", "--ray"}


def can_run(words):
    """Servers and buckets run in the README's tour; `...` and a made-up reading cannot run."""
    is_sketch = "..." in words or any(word.startswith("metadata/reading=") for word in words)
    return not (is_sketch or (ENDLESS | FAR_AWAY) & set(words))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def samples(store):
    store.ingest(SAMPLES / "captures")


def adapters(store):
    save_tiny_model(f"{SMOL}-Instruct", chat_template=CHAT_TEMPLATE, **DEEP)
    for file, verb in (("train.jsonl", "see"), ("test.jsonl", "cut")):
        items = [{"prompt": f"Did you {verb} the {word}?", "target": "No."} for word in WORDS]
        write_transcript(Path(file), items)
    Path("prose.txt").write_text("It rained.\nThe sun came out.")


def derive(store):
    for mood in ("happy", "sad"):
        requests = [f"{mood}{number}" for number in range(3)]
        write_transcript(Path(f"signals/{mood}.jsonl"), chat(mood, *requests))
        for request in requests:
            write_deposit("signals", request, layers=(12,))
    store.ingest("signals")
    store.name("sad0", "Hamburger")


def scopes(store):
    for scope in ("ana", "bo"):
        said = [{"conversation": "chat", "speaker": "user", "text": f"I am {scope.title()}."}]
        store.ingest(write_transcript(Path(f"{scope}.jsonl"), said), scope=scope)


def experiments(store):
    save_tiny_model(SMOL)
    Path("examples/experiments").mkdir(parents=True)
    shutil.copy(ROOT / "examples/experiments/code-word.toml", "examples/experiments")
    items = [{"source": f"A {word}.", "prompt": "A", "target": word} for word in WORDS[:2]]
    write_transcript(Path("examples/experiments/held-out.jsonl"), items)


def export(store):
    np.savez("happy.npz", rows=normal(3, 8))
    store.ingest("happy.npz", "org/m", 12, axes="sample,width")
    for name, layer in (("Joy", 12), ("Joy12", 12), ("Joy13", 13)):
        store.derive.normalize(store.add(normal(8), "org/m", layer), name=name)


def formats(store):
    torch.save(tuple(torch.from_numpy(normal(29, 2, 3, 8))), "hidden.pt")
    torch.save(torch.from_numpy(normal(5, 18, 8)), "mean_diffs.pt")
    vectors = dict(zip((24, 26), torch.from_numpy(normal(2, 8)), strict=True))
    torch.save({"model": "org/m", "per_layer_vectors": vectors}, "persona.pt")


def ingest(store):
    shutil.copytree(SAMPLES / "captures", "signals")
    shutil.move("signals/transcript.jsonl", ".")
    Path(".gemstone").mkdir()
    shutil.move("signals/residuals.json", ".gemstone")


def maps(store):
    rows = normal(120, 8)
    sides = [("a", "openai-community/gpt2", 4, rows), ("b", SMOL, 9, rows @ normal(8, 8))]
    for side, model, layer, matrix in sides:
        turns = []
        for number, row in enumerate(matrix):
            request = f"{side}{number}"
            write_deposit("signals", request, row[None], [layer], model=model)
            turns += chat(request, request, text=f"Text {number}.")
        write_transcript(Path(f"signals/{side}.jsonl"), turns)
    store.ingest("signals")
    store.name("a0", "Hamburger")


def merge(_):
    samples(manifold.open("their-lab"))


def persona(store):
    save_tiny_model(SMOL, **DEEP)
    save_tiny_lora("beacon", **DEEP)
    for stem in ("explain", "advise"):
        Path(f"{stem}.txt").write_text(f"{stem} it\n{stem} that")


def propositions(store):
    write_transcript(
        Path("labelled.jsonl"), [{"text": "It ran.", "kind": "fact", "negated": False}]
    )
    Path("my_module.py").write_text("def extract(text):\n    return []\n")


def runs(store):
    save_tiny_model(SMOL)
    save_tiny_model(f"{SMOL}-Instruct", chat_template=CHAT_TEMPLATE)


def search(store):
    samples(store)
    store.add(normal(20, 576), SMOL, 29, name="Long prompt")
    store.add(normal(30, 576), SMOL, 29)


STAGES = {
    stage.__name__: stage
    for stage in (
        *(adapters, derive, experiments, export, formats, ingest),
        *(maps, merge, persona, propositions, runs, scopes, search),
    )
}
# The README and the guides have their own tests, a study takes minutes, and backup needs a bucket.
PAGES = {
    page.stem: runnable
    for page in manual.PAGES
    if page.parent.name == "docs" and page.stem not in ("backup", "checkpoints", "memory")
    if (runnable := list(filter(can_run, manual.commands(page))))
}


def fill_in(sheet):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([("code", "rating"), *((row["code"], 1) for row in rows)])


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_succeed(page, local, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    STAGES.get(page, samples)(local)
    for words in PAGES[page]:
        assert cli(*(word.replace("~", os.fspath(tmp_path)) for word in words))
        if "blind" in words:
            fill_in(Path(words[-1]))
        if "-o" in words:
            assert Path(words[words.index("-o") + 1]).exists()
