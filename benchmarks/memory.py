"""Tell facts to a gateway, ask for each in a new chat, and count the right replies.

`python -m benchmarks.memory SPLIT MODEL` takes the `dev` or the `heldout` facts. The two arms with
memory go through `manifold gateway --model` and the `openai` client, each on its own copy of the
store. The three controls need no store, and run in batches on the same model.
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openai

import manifold
from benchmarks import data, facts
from benchmarks.facts import Fact
from benchmarks.gateway import started
from benchmarks.measure import HEADER, Report
from manifold.codecs import memory_frame
from manifold.engines.protocol import Job, SamplingParams

_DTYPE = "bfloat16"
_TELLING_TOKENS = 3
_LINES_PER_MESSAGE = 4
_ASKING_TOKENS = {"single": 20, "late": 20, "pair": 32}
_RESAMPLES = 10_000


def main(split: str, model: str, folder: Path, report: Report) -> None:
    asked = facts.load(split)
    data.FOLDER.mkdir(exist_ok=True)
    saved = data.FOLDER / f"memory-{split}-{Path(model).name}.json"
    with _gateway(model, folder / "told") as client:
        _tell(client, model, asked)
    replies = {}
    for mode in ("state", "text"):
        shutil.copytree(folder / "told", folder / mode)
        with _gateway(model, folder / mode) as client:
            responses = [_ask(client, model, fact, mode) for fact in asked]
        replies[mode] = [each.choices[0].message.content or "" for each in responses]
        with manifold.open(folder / mode) as store:
            recalled = [store.recalled(each.id) for each in responses]
        texts = [" ".join(passage.text for passage in each.passages) for each in recalled]
        found = sum(fact.is_answered_by(text) for fact, text in zip(asked, texts, strict=True))
        ways = Counter(each.delivered for each in recalled)
        report.note(f"{mode}: recall", f"{found} of {len(asked)} found; delivered as {dict(ways)}")
        saved.write_text(json.dumps(replies))
    replies |= _controls(model, asked)
    saved.write_text(json.dumps(replies))
    _summarise(asked, replies, report)


@contextmanager
def _gateway(model: str, store: Path) -> Iterator[openai.OpenAI]:
    options = ["--model", model, "--dtype", _DTYPE, "--store", store, "--port", "0"]
    with (
        started("manifold", "gateway", *options) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


def _tell(client: openai.OpenAI, model: str, told: Sequence[Fact]) -> None:
    """Say each message in a new chat, or if it is late, in a branch off the end of a long one."""

    def say(history: list[Any], text: str) -> list[Any]:
        messages = [*history, {"role": "user", "content": text}]
        response = client.chat.completions.create(
            model=model, messages=messages, max_tokens=_TELLING_TOKENS, temperature=0
        )
        return [*messages, {"role": "assistant", "content": response.choices[0].message.content}]

    long_chat: list[Any] = []
    lines = facts.small_talk()
    for start in range(0, len(lines), _LINES_PER_MESSAGE):
        long_chat = say(long_chat, " ".join(lines[start : start + _LINES_PER_MESSAGE]))
    for fact in told:
        for message in fact.tell:
            say(long_chat if fact.kind == "late" else [], message)


def _ask(client: openai.OpenAI, model: str, fact: Fact, mode: str) -> Any:
    return client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": fact.question}],
        max_tokens=_ASKING_TOKENS[fact.kind],
        temperature=0,
        extra_headers={"X-Manifold-Recall": "auto", "X-Manifold-Deliver": mode},
    )


def _controls(model: str, asked: Sequence[Fact]) -> dict[str, list[str]]:
    """Ask with the fact pasted in, with nothing, and with the fact before it as a memory."""
    engine = manifold.TorchEngine(model, dtype=_DTYPE, batch_size=32)
    openings = {
        "pasted": [" ".join(fact.tell) + "\n\n" for fact in asked],
        "no memory": [""] * len(asked),
        "unrelated": [
            memory_frame.build(("user", f" {line}") for line in asked[number - 1].tell).text
            for number in range(len(asked))
        ],
    }
    replies = {arm: [""] * len(asked) for arm in openings}
    for arm, texts in openings.items():
        for kind, max_tokens in _ASKING_TOKENS.items():
            own = [number for number, fact in enumerate(asked) if fact.kind == kind]
            prompts = [[{"role": "user", "content": texts[n] + asked[n].question}] for n in own]
            done = engine.run(Job(prompts, SamplingParams(max_tokens), capture=None))
            for number, completion in zip(own, done, strict=True):
                replies[arm][number] = completion.text
    return replies


def _summarise(asked: Sequence[Fact], replies: dict[str, list[str]], report: Report) -> None:
    kinds = np.array([fact.kind for fact in asked])
    right = {
        arm: np.array([fact.is_answered_by(text) for fact, text in zip(asked, own, strict=True)])
        for arm, own in replies.items()
    }
    for arm, own in right.items():
        parts = [f"{own[kinds == k].sum()} of {(kinds == k).sum()} {k}" for k in _ASKING_TOKENS]
        low, high = _wilson_interval(own.sum(), len(own))
        report.note(arm, f"{own.sum()} right ({low:.0%} to {high:.0%}): {', '.join(parts)}")
    report.figure("pasted text is right", 100 * right["pasted"].mean(), "%")
    draws = np.random.default_rng(0).integers(len(asked), size=(_RESAMPLES, len(asked)))
    for baseline in ("pasted", "text"):
        ratios = right["state"][draws].sum(axis=1) / right[baseline][draws].sum(axis=1)
        low, high = np.percentile(ratios, [2.5, 97.5])
        what = f"state against {baseline} ({low:.0%} to {high:.0%})"
        report.figure(what, 100 * right["state"].sum() / right[baseline].sum(), "%")


def _wilson_interval(right: int, total: int, z: float = 1.96) -> tuple[float, float]:
    centre, spread = right + z**2 / 2, z * np.sqrt(right * (total - right) / total + z**2 / 4)
    return max(centre - spread, 0) / (total + z**2), (centre + spread) / (total + z**2)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("dev", "heldout"):
        sys.exit(f"Give dev or heldout, and a model, such as {facts.MODELS[0]}.")
    print(HEADER)
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], sys.argv[2], Path(temporary), Report())
