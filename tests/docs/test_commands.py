"""A guide's commands run in order, among the files and States that it takes for granted.

A tiny model lies in a folder with the hub model's name, so the commands run as they are written.
"""

from pathlib import Path

import numpy as np
import pytest

from tests.docs import manual
from tests.support import write_transcript
from tests.support.tiny_models import CHAT_TEMPLATE, save_tiny_lora, save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M"
# As deep as the real one. A fifth of its tokens end a reply, which keeps replies short.
DEEP = {"num_hidden_layers": 30, "eos_token_id": list(range(2, 54))}
WORDS = "fig yew elm oak ash fir box bay".split()


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def adapters(store):
    save_tiny_model(f"{SMOL}-Instruct", chat_template=CHAT_TEMPLATE, **DEEP)
    for file, verb in (("train.jsonl", "see"), ("test.jsonl", "cut")):
        items = [{"prompt": f"Did you {verb} the {word}?", "target": "No."} for word in WORDS]
        write_transcript(Path(file), items)
    Path("prose.txt").write_text("It rained.\nThe sun came out.")


def maps(store):
    save_tiny_model("openai-community/gpt2", **DEEP)
    texts = [f"{number} {WORDS[number % len(WORDS)]}" for number in range(100)]
    Path("texts.txt").write_text("\n".join(texts))


def persona(store):
    save_tiny_model(SMOL, **DEEP)
    save_tiny_lora("beacon", **DEEP)
    for stem in ("explain", "advise"):
        Path(f"{stem}.txt").write_text(f"{stem} it\n{stem} that")


def labels(store):
    happy = [{"happy": number % 2 == 0} for number in range(20)]
    store.add_many(normal(20, 8), "org/m", 20, metadata=happy)
    Path("words").symlink_to(store.path)


STAGES = {"analysis": (adapters, maps, persona), "labels": (labels,)}


@pytest.mark.parametrize("guide", STAGES)
def test_a_guides_commands_succeed(guide, local, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for stage in STAGES[guide]:
        stage(local)
    for words in manual.commands(manual.guide(guide)):
        assert cli(*words)
        if "-o" in words:
            assert Path(words[words.index("-o") + 1]).exists()
