"""What the stacking and concept-attention studies share: their facts, and how an answer is scored.

The text is model-written. The tuning topics share no wording with the reported ones, and are the
only ones on which anything was chosen. Every answer is one token of SmolLM2.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import transformers

import manifold
from manifold.lab import statistics

WORDS = "hammer violin lantern pencil rocket blanket compass ladder helmet magnet pillow saddle"
CITIES = "Vienna Madrid Sydney Berlin Tokyo Athens Toronto Seattle Lisbon Prague Venice Denver"
COLOURS = "blue green yellow purple orange brown black white silver pink"
NUMBERS = "three four six seven nine ten twelve fifteen twenty forty fifty eighteen"
ANIMALS = "fox owl tiger rabbit horse wolf whale eagle lion frog goat turtle"
FOODS = "rice pasta fish chicken cheese beans pizza salad eggs potatoes"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
MONTHS = "January February March April June July August September October November"
MATERIALS = "steel glass oak plastic marble copper stone bamboo aluminum concrete"


class Topic(NamedTuple):
    """A kind of fact: its possible answers, and three ways to word it."""

    answers: str
    question: str
    """With an answer and a full stop, it is the fact's statement."""
    paraphrase: str
    neighbour: str
    """The same statement about something else."""

    def statement(self, answer: str) -> str:
        return f"{self.question} {answer}."


REPORTED = [
    Topic(WORDS, "The code word is", "The secret password is", "The old code name was"),
    Topic(CITIES, "The next meeting is in", "We meet again in the city of", "The next race is in"),
    Topic(COLOURS, "The garden gate is painted", "The colour of the gate is", "The garden shed is"),
    Topic(NUMBERS, "The number of guests is", "The visitors number", "The number of chairs is"),
    Topic(
        ANIMALS, "The team mascot is the", "Our club's animal is the", "The school mascot is the"
    ),
    Topic(FOODS, "For dinner we are having", "The evening meal will be", "For lunch we are having"),
    Topic(DAYS, "The rent is due on", "The landlord must be paid on", "The report is due on"),
    Topic(MONTHS, "The festival starts in", "The celebration begins in", "The term starts in"),
    Topic(MATERIALS, "The table is made of", "The table's material is", "The bench is made of"),
    Topic(CITIES, "The parcel was sent to", "The package was mailed to", "The letter was sent to"),
    Topic(COLOURS, "The missing suitcase is", "The lost bag's colour is", "The missing scarf is"),
    Topic(ANIMALS, "The flag shows a large", "On the banner is a big", "The poster shows a large"),
    Topic(NUMBERS, "Our train leaves at", "The train's departure is at", "Our ferry leaves at"),
    Topic(WORDS, "The raffle prize is a", "The raffle's winner gets a", "The quiz prize is a"),
    Topic(DAYS, "The museum is closed on", "The gallery is shut on", "The pool is closed on"),
    Topic(FOODS, "The market stall sells", "At the stall you can buy", "The market van sells"),
]
TUNING = [
    Topic(WORDS, "The boat is named", "They call the vessel", "The yacht is named"),
    Topic(CITIES, "The firm moved to", "The firm's new home is", "The band moved to"),
    Topic(COLOURS, "The new tent is", "The tent's shade is", "The new kite is"),
    Topic(NUMBERS, "The jury's score was", "The judges awarded", "The coach's score was"),
    Topic(ANIMALS, "The toy on the bed is a", "The plaything is a", "The toy in the box is a"),
    Topic(FOODS, "The cat only eats", "The cat's sole food is", "The dog only eats"),
    Topic(DAYS, "The choir sings every", "Singing practice is on", "The tenor sings every"),
    Topic(MONTHS, "The harvest ends in", "The crop is all in by", "The drought ends in"),
    Topic(MATERIALS, "The statue is carved from", "The sculpture is of", "The arch is carved from"),
    Topic(FOODS, "The pie is filled with", "Inside the pastry is", "The bun is filled with"),
]


class Answer(NamedTuple):
    """How well the model answered one question."""

    right: float
    """1 if the answer is the likeliest token of the whole vocabulary."""
    log_probability: float


@dataclass
class Bench:
    """The store, model and topics of one run of a study."""

    store: manifold.Store
    engine: manifold.TorchEngine
    tokenizer: transformers.PreTrainedTokenizerBase
    topics: list[Topic]
    items: int
    blocks: int

    @classmethod
    def from_command_line(cls, description: str, items: int, argv: Sequence[str] | None) -> "Bench":
        parser = argparse.ArgumentParser(description=description.splitlines()[0])
        parser.add_argument("store", help="a folder for a new store")
        parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
        parser.add_argument("--items", type=int, default=items)
        parser.add_argument("--tuning", action="store_true", help="use the tuning topics")
        arguments = parser.parse_args(argv)
        if arguments.items < 1:
            parser.error("--items must be at least 1.")
        if len(store := manifold.open(arguments.store)):
            parser.error(f"{arguments.store} already holds States. Name a new folder.")
        engine = manifold.TorchEngine(arguments.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        topics = TUNING if arguments.tuning else REPORTED
        return cls(store, engine, tokenizer, topics, arguments.items, engine.describe().blocks)

    @property
    def layer(self) -> int:
        """The layer to mount at: a fifth of the way up, where a prefix works well."""
        return self.blocks // 5

    def traces(self, texts: list[str]) -> list[manifold.State]:
        runs = self.store.capture(self.engine, texts, self.layer, "all")
        return [run.states[0] for run in runs]

    def chain(self, states: list[manifold.State]) -> None:
        """Record each State as the parent of the next."""
        self.store.lineage.link_many(list(pairwise(states)))

    def ask(self, prompt: str, answer: str, mounts: Sequence[manifold.Mount] = ()) -> Answer:
        """Score an answer under some mounts. Raises `Unverified` unless every row was counted."""
        tokens = self.tokenizer.encode(f" {answer}", add_special_tokens=False)
        run = self.store.generate(
            self.engine, prompt, mounts, forced=tokens, max_tokens=len(tokens), logits=True
        )
        scores = statistics.log_softmax(run.logits)
        right = scores.argmax(axis=1).tolist() == tokens
        return Answer(float(right), float(scores[range(len(tokens)), tokens].sum()))


def estimate(values: Sequence[float] | np.ndarray, form: str = "+.2f") -> str:
    """Format the mean, with its 95% interval where there are enough values for one."""
    bounds = statistics.bootstrap_interval(np.asarray(values))
    return f"{np.mean(values):{form}}" + (
        f" [{bounds[0]:{form}}, {bounds[1]:{form}}]" if bounds else ""
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def print_contrasts(differences: dict[str, np.ndarray], unit: str) -> None:
    """Print paired differences, with two-sided p-values corrected for the whole table."""
    columns = np.column_stack(list(differences.values()))
    one_sided = statistics.sign_flip_p_values(np.hstack([columns, -columns]))
    p_values = one_sided.reshape(2, -1).min(axis=0)
    rows = [
        (name, estimate(values), f"{p:.4f}")
        for (name, values), p in zip(differences.items(), p_values, strict=True)
    ]
    print_table(("contrast", unit, "p"), rows)
