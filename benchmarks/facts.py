"""The facts that the memory studies tell and ask for. They are model-written."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_CASES = Path(__file__).with_name("cases")


@dataclass(frozen=True)
class Fact:
    """What a user says, the question that it answers, and the words that a right reply has.

    Its kind is `single`, `late` (said deep in a long conversation) or `pair` (two messages).
    """

    id: str
    kind: str
    tell: list[str]
    question: str
    answers: list[str]

    def is_answered_by(self, reply: str) -> bool:
        return all(re.search(rf"\b{re.escape(word)}\b", reply, re.I) for word in self.answers)


def load(split: str) -> list[Fact]:
    """Return the `dev` or the `heldout` facts."""
    lines = (_CASES / f"facts-{split}.jsonl").read_text().splitlines()
    return [Fact(**json.loads(line)) for line in lines]


def small_talk() -> list[str]:
    return (_CASES / "small-talk.txt").read_text().splitlines()
