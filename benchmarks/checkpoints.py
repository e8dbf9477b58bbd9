"""The first token after a long history: from a checkpoint, by replay, and from `torch.load`.

Manifold's times are of `store.generate`, so they include finding the checkpoint, checking it
against its hashes and recording the reply. The baseline loads the same keys and values, and makes
one pass of transformers over the same new tokens. Both read from the page cache.
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
import transformers

import manifold
from benchmarks.measure import Report, medians, timed

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_TALK = Path(__file__).parent / "cases" / "small-talk.txt"
_TOKENS = 4000
_LINES_IN_A_MESSAGE = 4
_ROUNDS = 9
_REPLAYS = 2


def checkpoints(report: Report, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    engine = manifold.TorchEngine(model, name=_MODEL, tokenizer=tokenizer)
    history, numbers = _history(tokenizer), count(100)
    last = f"chat#{len(history)}"
    runs: dict[manifold.Store, Any] = {}

    def question() -> str:
        return f"What did I say about the weather on day {next(numbers)}?"

    def ask(store: manifold.Store) -> None:
        runs[store] = store.generate(engine, question(), resume=last, max_tokens=1)

    with manifold.open(folder / "one") as one, manifold.open(folder / "chain") as chain:
        for store in (one, chain):
            _ingest(store, history, folder)
        replay = min(timed(partial(ask, one))[0] for _ in range(_REPLAYS))
        assert runs[one].resumed == "replay"
        saving, saved = timed(lambda: one.checkpoint(engine, last))
        for turn in range(2, len(history) + 1, 2):
            chain.checkpoint(engine, f"chat#{turn}")
        ask(one)
        reused = runs[one].resume_receipt.reused_tokens
        prompt = _tokens(tokenizer, [*history, {"role": "user", "content": question()}])
        bare = _bare_load(model, prompt[:reused], prompt[reused:], folder / "cache.pt")
        stores = {"one segment": one, f"{len(history) // 2} segments": chain}
        asking = {name: partial(ask, store) for name, store in stores.items()}
        seconds = medians({"bare": bare, **asking}, _ROUNDS)
        assert all(run.resume_receipt.reused_tokens == reused for run in runs.values())

    report.note("tokens from the checkpoint, and new ones", f"{reused:,}, {len(prompt) - reused}")
    report.note("saving it", f"{saving:.2f} s, {saved.size / 1e6:.0f} MB")
    report.note("first token by replay", f"{replay:.2f} s")
    report.note("by `torch.load` and one pass", f"{1e3 * seconds['bare']:.0f} ms")
    for name in stores:
        report.note(f"from {name}", f"{1e3 * seconds[name]:.0f} ms")
        report.figure(f"{name}: sooner than by replay", replay / seconds[name])
        report.figure(f"{name}: over `torch.load`", seconds[name] / seconds["bare"])


def _history(tokenizer: Any) -> list[dict[str, str]]:
    lines, messages = cycle(_SMALL_TALK.read_text().splitlines()), []
    while not messages or len(_tokens(tokenizer, messages)) < _TOKENS:
        for role in ("user", "assistant"):
            text = " ".join(next(lines) for _ in range(_LINES_IN_A_MESSAGE))
            messages.append({"role": role, "content": f"Day {len(messages)}. {text}"})
    return messages


def _tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def _ingest(store: manifold.Store, history: list[dict[str, str]], folder: Path) -> None:
    turns = ({"conversation": "chat", "speaker": m["role"], "text": m["content"]} for m in history)
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, turns)))
    store.ingest(folder / "chat.jsonl")


def _bare_load(model: Any, old: list[int], new: list[int], path: Path) -> Callable[[], None]:
    """Save transformers' own cache, and return what loads it and reads the new tokens."""

    @torch.inference_mode()
    def read(tokens: list[int], cache: object) -> Any:
        return model(torch.tensor([tokens]), cache=cache, logits_to_keep=1)

    def resume() -> None:
        cache = transformers.DynamicCache(config=model.config)
        for layer, (keys, values) in zip(cache.layers, torch.load(path), strict=True):
            # Not `update`, whose copy would slow the baseline down.
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        read(new, cache).logits.argmax()

    made = transformers.DynamicCache(config=model.config)
    read(old, made)
    torch.save([(layer.keys, layer.values) for layer in made.layers], path)
    return resume
