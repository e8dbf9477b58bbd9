"""Shrink each chat's cache, ask about the chat, and count the right answers.

`python -m benchmarks.compaction SPLIT MODEL` takes the `dev` or the `heldout` chats. The results
are saved as they come, so a run that is stopped goes on where it was.

Sizes are shares of the whole cache at 16 bits. A compact checkpoint is counted with its header,
scales and token ids. Dropping alone is charged no overhead, and a summary may have twice its share
of the tokens, as if 8 bits lost nothing. The most recent and the random entries have 4 bits for the
key and 3 for the value. Those arms, and the one with fewer bits alone, keep the attention sink.
"""

import json
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import manifold
from benchmarks import data
from manifold.codecs import segments
from manifold.engines.protocol import Job, SamplingParams
from manifold.engines.torch import chat_template, quantization
from manifold.engines.torch.checkpoints import TorchCheckpoints
from manifold.engines.torch.masked_attention import MaskedAttention

Chat = dict[str, Any]
Messages = list[dict[str, Any]]
Questions = list[list[str]]

_RATIOS = (8, 16)
_SINK_TOKENS = 4
_BASELINE_LEVEL = 3
_SUMMARIZE = "Summarize our conversation so far. Keep every name, number and fact."
_SUMMARY_TOKENS = 170
_BEGUN = {"role": "assistant", "prefix": True}
_RESAMPLES = 10_000


class Study:
    """One model, and the ways in which it may be reminded of a chat."""

    def __init__(self, model: str) -> None:
        self.engine = manifold.TorchEngine(model, dtype="bfloat16", batch_size=20)
        self.decoder, resumer = self.engine._decoder, self.engine._resumer
        self.layout, self.checkpoints = resumer.layout, TorchCheckpoints(self.decoder, resumer)

    def summaries(self, chats: list[Chat]) -> dict[str, list[int]]:
        """Return the tokens of the model's summary of each chat, by id."""
        prompts = [_messages(*chat["turns"], _SUMMARIZE) for chat in chats]
        done = self.engine.run(Job(prompts, SamplingParams(_SUMMARY_TOKENS)))
        return {chat["id"]: each.token_ids for chat, each in zip(chats, done, strict=True)}

    def arms(self, chat: Chat, summary: list[int]) -> Iterator[tuple[str, list[bool], float]]:
        """Yield each arm's name, which answers it gets right, and its share of the entries."""
        history, questions = _messages(*chat["turns"]), chat["questions"]
        whole = self.checkpoints.save(Job([history])).content
        yield "whole cache", self.ask(history, questions, whole), 1

        contents, masks = self.shrunk(Job([history], resume=[whole]))
        for name, content in contents.items():
            yield name, self.ask(history, questions, content), _kept_share(content)
        for ratio, dropped in masks.items():
            right = self.ask(history, questions, whole, dropped)
            yield f"dropping alone 1/{ratio}", right, 1 / ratio

        tokens = segments.decode(whole).header.end
        for ratio in _RATIOS:
            # As many as would fit if its cache could be stored at 8 bits without any loss.
            cut = summary[: 2 * tokens // ratio]
            text = self.decoder.tokenizer.decode(cut, skip_special_tokens=True)
            told = _messages("Summarize our conversation so far.", text)
            yield f"summary 1/{ratio}", self.ask_after(told, questions), len(cut) / tokens
        yield "nothing", self.ask_after(_messages("Hello.", "Hello!"), questions), 0

    def shrunk(self, job: Job) -> tuple[dict[str, bytes], dict[int, dict[int, Tensor]]]:
        """Return compact segments by arm, and by ratio what must go if the rest has 16 bits."""
        contents, masks = {}, {}
        with self.checkpoints.compactor(job) as (compactor, _):
            scores = compactor.scores()
            scored = torch.stack([each.entries for each in scores.values()])
            width = scores[0].query_rms.shape[1]
            costs = quantization.entry_bytes(width, width)

            budgets = {ratio: compactor.budget(ratio) for ratio in (*_RATIOS, 32)}

            def add(name: str, ratio: int, levels: dict[int, Tensor]) -> None:
                contents[f"{name} 1/{ratio}"] = content = compactor.encode(scores, levels, ratio)
                assert len(content) * ratio <= compactor.whole_bytes

            def first_in(order: Tensor, level: int, ratio: int) -> dict[int, Tensor]:
                """Keep the attention sink at the top level, and then all that fits at one level."""
                levels = torch.full(scored.shape, quantization.TOP_LEVEL)
                left = budgets[ratio] - costs[levels[..., :_SINK_TOKENS]].sum()
                best = _best(order[..., _SINK_TOKENS:], int(left / costs[level]))
                levels[..., _SINK_TOKENS:] = level * best
                return dict(enumerate(levels))

            chance = torch.rand(scored.shape, generator=torch.Generator().manual_seed(0))
            recency = torch.arange(scored.shape[2]) + chance
            for ratio, budget in budgets.items():
                add("compact", ratio, compactor.levels(scores, budget))
            for ratio in _RATIOS:
                add("recent", ratio, first_in(recency, _BASELINE_LEVEL, ratio))
                add("random", ratio, first_in(chance, _BASELINE_LEVEL, ratio))
                masks[ratio] = dict(enumerate(~_best(scored, scored.numel() // ratio)))
            add("fewer bits alone", 8, first_in(chance, 1, 8))
        return contents, masks

    def ask_after(self, history: Messages, questions: Questions) -> list[bool]:
        return self.ask(history, questions, self.checkpoints.save(Job([history])).content)

    @torch.inference_mode()
    def ask(
        self,
        history: Messages,
        questions: Questions,
        content: bytes,
        dropped: dict[int, Tensor] | None = None,
    ) -> list[bool]:
        """Return whether each begun reply would go on, greedily, with exactly its answer.

        One pass over the restored cache tells, since all questions and their answers share a row
        in which they are masked from each other.
        """
        decoder, chain = self.decoder, [segments.decode(content)]
        past = chain[0].header.end
        cache, attention = self.layout.restore(chain, past), self.layout.masked_attention(chain)
        if dropped:
            attention = MaskedAttention(decoder, past, dropped)
        ids, owners, columns, answers = [], [-1] * past, list[int](), []
        for number, (_, asked, begun, answer) in enumerate(questions):
            prompt = [*history, *_messages(asked), _BEGUN | {"content": begun}]
            answers.append(decoder.tokenize(f" {answer}"))
            ids += chat_template.encode_prompt(prompt, decoder.tokenizer, None)[0][past:]
            ids += answers[-1]
            columns += range(len(ids) - len(answers[-1]) - 1, len(ids))
            owners += [number] * (past + len(ids) - len(owners))
        owner = torch.tensor(owners)
        sees = ((owner == owner[past:, None]) | (owner < 0)).tril(past)
        with attention.installed(len(owners)):
            logits = decoder.model(
                torch.tensor([ids]),
                torch.where(sees, 0, -torch.inf).to(decoder.dtype)[None, None],
                sees.sum(1)[None] - 1,
                cache,
                logits_to_keep=torch.tensor(columns),
            ).logits
        chosen = logits[0].argmax(1).split([len(answer) + 1 for answer in answers])
        # The token after the answer must end it, so that 45 does not pass for 4.
        return [
            each[:-1].tolist() == answer and not decoder.tokenizer.decode(each[-1])[0].isalnum()
            for each, answer in zip(chosen, answers, strict=True)
        ]


def _messages(*turns: str) -> Messages:
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]


def _best(scores: Tensor, count: int) -> Tensor:
    ranks = scores.flatten().argsort(descending=True, stable=True).argsort()
    return ranks.view(scores.shape) < count


def _kept_share(content: bytes) -> float:
    compaction = segments.decode(content).header.compaction
    assert compaction is not None
    return float(compaction.settings["kept_entries"] / compaction.settings["entries"])


def report(chats: list[Chat], results: dict[str, Any]) -> None:
    """Print each arm's right answers, and its share of those that the whole cache gets right."""
    asked = [(at, chat, each) for at, chat in enumerate(chats) for each in chat["questions"]]
    chat_of = np.array([at for at, *_ in asked])
    draws = np.random.default_rng(0).integers(len(chats), size=(_RESAMPLES, len(chats)))
    kinds = {
        kind: np.array([kind in (chat["kind"], question[0]) for _, chat, question in asked])
        for kind in ("small talk", "dense", "user", "reply")
    }

    def right(arm: str) -> Any:
        return np.concatenate([results[chat["id"]][arm]["right"] for chat in chats])

    def share(part: Any, of: Any) -> str:
        above, below = (np.bincount(chat_of, each)[draws].sum(1) for each in (part & of, of))
        low, high = np.percentile(100 * above / np.maximum(below, 1), [2.5, 97.5])
        return f"{(part & of).sum() / of.sum():.0%} ({low:.0f} to {high:.0f})"

    whole = right("whole cache")
    print(f"| arm | entries | right of {len(asked)} | retained | {' | '.join(kinds)} |")
    for arm in results[chats[0]["id"]]:
        kept = np.mean([results[chat["id"]][arm]["entries"] for chat in chats])
        shares = " | ".join(share(right(arm), whole & kind) for kind in (True, *kinds.values()))
        print(f"| {arm} | {kept:.0%} | {right(arm).sum()} | {shares} |")
    print(f"The whole cache answers {share(whole, np.ones_like(whole))}.")


def main(split: str, model: str) -> None:
    cases = Path(__file__).with_name("cases") / f"chats-{split}.toml"
    chats, study = tomllib.loads(cases.read_text())["chat"], Study(model)
    data.FOLDER.mkdir(exist_ok=True)
    saved = data.FOLDER / f"compaction-{split}-{Path(model).name}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if "summaries" not in results:
        results["summaries"] = study.summaries(chats)
    for chat in (chat for chat in chats if chat["id"] not in results):
        arms = study.arms(chat, results["summaries"][chat["id"]])
        results[chat["id"]] = {arm: {"right": right, "entries": kept} for arm, right, kept in arms}
        saved.write_text(json.dumps(results))
    report(chats, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
