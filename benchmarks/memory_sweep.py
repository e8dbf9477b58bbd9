"""Choose how memories are put before a model: the frame, the placeholder and the layer.

`python -m benchmarks.memory_sweep [MODEL...]` reads only the tuning facts. It uses transformers and
hooks directly, in bfloat16 and in batches, and is given the right sentences. With 32 facts, a
difference of under five is noise.

A common wrong reply says that an assistant has no access to personal data, and a frame's closing
instruction makes that rarer. A mount is scored by how many of the text's right replies it gives
token for token, and layer 0 gives the most. The embedding is left out: to mount it is to send text.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import facts
from benchmarks.facts import Fact
from benchmarks.measure import HEADER, Report


class Frame(NamedTuple):
    """A message with `{lines}` and `{question}`, and a line with a `{}` for one memory."""

    user: str
    line: str
    system: str | None = None


_NOTES = "Notes from earlier chats:\n{lines}\nUse the notes"
FRAMES = {
    "pasted, with no frame": Frame("{lines}\n{question}", "{}\n"),
    "I said": Frame("Earlier, I said:\n{lines}\n{question}", "> {}\n"),
    "I said, after the question": Frame("{question}\n\nEarlier, I said:\n{lines}", "> {}\n"),
    "in the system message": Frame("{question}", "> {}\n", "Earlier, the user said:\n{lines}"),
    "I told you": Frame("{lines}\n{question}", 'I told you earlier: "{}"\n'),
    "the user said": Frame(
        "From earlier conversations:\n{lines}\n{question}", 'The user said: "{}"\n'
    ),
    "context": Frame("Context from earlier conversations:\n{lines}\n{question}", "- User: {}\n"),
    "use the notes": Frame(_NOTES + " to reply to this message:\n{question}", "> User: {}\n"),
    "use the notes if they help": Frame(
        _NOTES + ", if they help, to reply to this message:\n{question}", "I said:\n> {}\n"
    ),
    "I said, use that": Frame(
        "Earlier, I said:\n{lines}\nUse that to reply to this message:\n{question}", "> {}\n"
    ),
}
CHOSEN = "I said, use that"
PLACEHOLDERS = (" the", "\n", "~", " ", " and", " _")
LAYERS = (0, 1, 2, 4, 8)
_MOUNTS = dict.fromkeys(
    [(each, 2) for each in PLACEHOLDERS]
    + [(" the", layer) for layer in LAYERS]
    + [("\n", 0), ("\n", 8)]
)
_REPLY_TOKENS = 24
_MARK = "\ue000"


class _CapturedError(Exception):
    """Ends a forward pass whose later blocks are not needed."""


class Sweep:
    """One model, and the facts that it is asked for."""

    def __init__(self, model: str, asked: Sequence[Fact]) -> None:
        self.facts = asked
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")
        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def replies(self, frame: Frame) -> list[list[int]]:
        """Return the greedy reply to each question, with its sentences as text."""
        prompts = [self._prompt(frame, fact, _sentences(fact)) for fact in self.facts]
        batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
        tokens = self.model.generate(**batch, max_new_tokens=_REPLY_TOKENS, do_sample=False)
        replies, end = tokens[:, batch.input_ids.shape[1] :].tolist(), self.tokenizer.eos_token_id
        return [reply[: reply.index(end)] if end in reply else reply for reply in replies]

    def capture(self, fact: Fact) -> list[Tensor]:
        """Return each sentence's [layers, tokens, width], from where it was first said."""
        history = [
            {"role": role, "content": text}
            for line in facts.small_talk() * (fact.kind == "late")
            for role, text in (("user", line), ("assistant", "I see."))
        ]
        rows = []
        for message, sentence in zip(fact.tell, _sentences(fact), strict=True):
            text = self._chat([*history, {"role": "user", "content": message}])
            batch = self.tokenizer(text, return_tensors="pt")
            start = text.rindex(sentence)
            first, last = (batch.char_to_token(at) for at in (start, start + len(sentence) - 1))
            rows.append(self._early_layers(batch)[:, first : last + 1])
        return rows

    def score(
        self,
        frame: Frame,
        fact: Fact,
        reply: list[int],
        rows: list[Tensor],
        placeholder: str,
        layer: int,
    ) -> tuple[float, bool]:
        """Return a reply's log-probability under the mount, and whether it is the greedy one."""
        (token,) = self.tokenizer.encode(placeholder)
        parts = self._prompt(frame, fact, [_MARK] * len(rows)).split(_MARK)
        tokens, columns = [], []
        for part, own in zip(parts, rows, strict=False):
            tokens += self.tokenizer.encode(part.removesuffix(" "))
            columns += range(len(tokens), len(tokens) + own.shape[1])
            tokens += [token] * own.shape[1]
        tokens += self.tokenizer.encode(parts[-1])

        def mount(_block: object, _input: object, output: Tensor) -> None:
            output[0, columns] = torch.cat(rows, dim=1)[layer]

        with self.model.model.layers[layer].register_forward_hook(mount):
            given = torch.tensor([tokens + reply[:-1]])
            logits = self.model(given, logits_to_keep=len(reply), use_cache=False).logits[0].float()
        logprob = logits.log_softmax(-1)[range(len(reply)), reply].sum()
        return float(logprob), logits.argmax(-1).tolist() == reply

    def up_to_answer(self, fact: Fact, reply: list[int]) -> list[int]:
        """Return the shortest start of a reply that is right, or nothing if the reply is wrong."""
        starts = (reply[:end] for end in range(1, len(reply) + 1))
        return next((s for s in starts if fact.is_answered_by(self.tokenizer.decode(s))), [])

    def _early_layers(self, batch: Any) -> Tensor:
        outputs: list[Tensor] = []

        def keep(_block: object, _input: object, output: Tensor) -> None:
            outputs.append(output[0])
            if len(outputs) > max(LAYERS):
                raise _CapturedError

        hooks = [block.register_forward_hook(keep) for block in self.model.model.layers]
        with suppress(_CapturedError):
            self.model(**batch, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(outputs)

    def _prompt(self, frame: Frame, fact: Fact, sentences: list[str]) -> str:
        fields = {"lines": "".join(map(frame.line.format, sentences)), "question": fact.question}
        messages = {"system": frame.system, "user": frame.user}
        return self._chat(
            [
                {"role": role, "content": text.format(**fields).strip()}
                for role, text in messages.items()
                if text
            ]
        )

    def _chat(self, messages: list[dict[str, str]]) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )


def _sentences(fact: Fact) -> list[str]:
    """Return the sentence of each message that has an answer, or else its first."""
    split = [re.split(r"(?<=\.) ", message) for message in fact.tell]
    return [next((s for s in own if any(a in s for a in fact.answers)), own[0]) for own in split]


def main(model: str, report: Report) -> None:
    sweep, right = Sweep(model, facts.load("dev")), {}
    for name, frame in FRAMES.items():
        replies = zip(sweep.facts, sweep.replies(frame), strict=True)
        right[name] = [
            (f, start) for f, reply in replies if (start := sweep.up_to_answer(f, reply))
        ]
        report.note(f"{model}, as text: {name}", f"{len(right[name])} of {len(sweep.facts)} right")
    # Each mount is scored on the right replies that the text gave, up to the end of the answer.
    items = [(fact, reply, sweep.capture(fact)) for fact, reply in right[CHOSEN]]
    for placeholder, layer in _MOUNTS:
        scores = np.array(
            [sweep.score(FRAMES[CHOSEN], *item, placeholder, layer) for item in items]
        )
        report.note(
            f"{model}, layer {layer} over {placeholder!r}",
            f"log-probability {scores[:, 0].mean():.2f}, "
            f"{scores[:, 1].sum():.0f} of {len(items)} replies the same",
        )


if __name__ == "__main__":
    print(HEADER)
    with torch.no_grad():
        for name in sys.argv[1:] or facts.MODELS:
            main(name, Report())
