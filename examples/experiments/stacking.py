"""Do facts survive being mounted together? Stacking, interference and decay.

    python examples/experiments/stacking.py STORE [--model M]

Each item is a recorded line of eight one-sentence traces, each of another topic. One of them is
asked for, and its place goes round, so that every place is asked for equally often.

A spoken child is the question and the model's own answer, so its own tokens carry the fact, and one
that says a wrong answer does harm. A silent child is a neutral sentence, read under the mount.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from facts import Answer, Bench, Topic, estimate, print_contrasts, print_table

from manifold import Mount, State

LINE = 8
GENERATIONS = (1, 2, 4)
SILENCE = "Keep that in mind.\n"
CONTRASTS = [
    ("1 mount", "1 unrelated mount"),
    ("8 mounts, forwards", "8 unrelated mounts"),
    ("8 mounts, forwards", "1 mount"),
    ("8 mounts, forwards", "8 as text"),
    ("8 mounts, forwards", "8 mounts, backwards"),
    ("8 mounts, forwards", "8 mounts, each with its sink"),
    ("rival before", "2 mounts, forwards"),
    ("rival after", "2 mounts, forwards"),
    ("rival after", "rival before"),
    ("7 mounts in between", "1 mount"),
    ("7 sentences in between", "1 mount"),
    ("generation 1, spoken", "generation 1, spoken, unrelated"),
    ("generation 4, spoken", "1 mount"),
    ("generation 1, silent", "generation 1, silent, unrelated"),
]

Conditions = Iterator[tuple[str, str, list[Mount]]]
"""Each has a name, the text that goes before the question, and the mounts."""


def stack(states: Sequence[State]) -> list[Mount]:
    """Mount States as one prefix after another. Only the first keeps row 0, the attention sink."""
    return [
        Mount(state, positions="prefix", rows=slice(1 if later else 0, None))
        for later, state in enumerate(states)
    ]


class Item:
    """A line of traces, one of which holds the answer, and the conditions to ask for it under."""

    def __init__(self, bench: Bench, number: int) -> None:
        rng = random.Random(number)
        self.bench, self.store = bench, bench.store
        self.topic = bench.topics[number % len(bench.topics)]
        self.answer, rival = rng.sample(self.topic.answers.split(), 2)
        # So that an unrelated trace never holds the answer by chance.
        others = [each for each in bench.topics if each.answers != self.topic.answers]
        texts = [
            self.note(each, rng.choice(each.answers.split())) for each in rng.sample(others, LINE)
        ]
        # Shifted in each round of the topics, so that a topic is not tied to a place.
        self.place = (number + number // len(bench.topics) * 3) % LINE
        texts.insert(self.place, self.note(self.topic, self.answer))
        self.texts, self.rival_text = texts[:LINE], self.note(self.topic, rival)
        *self.line, self.spare, self.rival = bench.traces([*texts, self.rival_text])
        self.source = self.line[self.place]
        self.others = [state for state in self.line if state != self.source]
        bench.chain(self.line)
        bench.chain([self.source, self.rival])

    @staticmethod
    def note(topic: Topic, answer: str) -> str:
        return f"\n{topic.statement(answer)}\n"

    def walk(self, start: State, end: State) -> list[State]:
        return self.store.lineage.path(start, end).states

    def stacking(self) -> Conditions:
        yield "no State", "", []
        yield "1 unrelated mount", "", stack([self.spare])
        yield "8 unrelated mounts", "", stack([*self.others, self.spare])
        yield "1 as text", self.texts[self.place], []
        yield "8 as text", "\n" + "".join(text[1:] for text in self.texts), []
        yield "1 mount", "", stack([self.source])
        for size in (2, 4, LINE):
            start = self.place // size * size
            oldest, newest = self.line[start], self.line[start + size - 1]
            yield f"{size} mounts, forwards", "", stack(self.walk(oldest, newest))
            yield f"{size} mounts, backwards", "", stack(self.walk(newest, oldest))
        yield "8 mounts, each with its sink", "", [Mount(s, positions="prefix") for s in self.line]

    def interference(self) -> Conditions:
        """Add a rival: the source's child, which gives another answer to the same question."""
        own = self.texts[self.place]
        yield "rival after", "", stack(self.walk(self.source, self.rival))
        yield "rival before", "", stack(self.walk(self.rival, self.source))
        yield "rival after, as text", own + self.rival_text[1:], []
        yield "rival before, as text", self.rival_text + own[1:], []

    def decay(self) -> Conditions:
        between = [text[1:] for at, text in enumerate(self.texts) if at != self.place]
        for count in (3, 7):
            yield f"{count} mounts in between", "", stack([self.source, *self.others[:count]])
            yield f"{count} sentences in between", "".join(between[:count]), stack([self.source])

    def generations(self) -> Conditions:
        """Mount, capture what runs under the mount, and mount that child in its parent's place."""
        child, question = self.source, f"\n{self.topic.question}"
        for generation in range(1, max(GENERATIONS) + 1):
            child = self.child(child, question, child.layer, max_tokens=3)
            if generation in GENERATIONS:
                yield f"generation {generation}, spoken", "", stack([child])
        child = self.child(self.spare, question, child.layer, max_tokens=3)
        yield "generation 1, spoken, unrelated", "", stack([child])
        # Up to the mounted layer, the prompt's rows have read only placeholders. So a child that
        # does not say the fact can hold it only deeper down.
        deeper = min(self.bench.layer + max(1, self.bench.blocks // 5), self.bench.blocks - 1)
        for label, parent in (("silent", self.source), ("silent, unrelated", self.spare)):
            child = self.child(parent, f"\n{SILENCE}", deeper, max_tokens=1)
            yield f"generation 1, {label}", "", stack([child])

    def child(self, parent: State, prompt: str, layer: int, max_tokens: int) -> State:
        options = {"layers": layer, "policy": "all", "span": "both", "max_tokens": max_tokens}
        run = self.store.generate(self.bench.engine, prompt, stack([parent]), **options)
        return run.states[0]


def main(argv: Sequence[str] | None = None) -> dict[str, list[Answer]]:
    bench = Bench.from_command_line(__doc__, 32, argv)
    answers: dict[str, list[Answer]] = defaultdict(list)
    for number in range(bench.items):
        item = Item(bench, number)
        for part in (item.stacking, item.interference, item.decay, item.generations):
            for name, before, mounts in part():
                answers[name].append(bench.ask(before + item.topic.question, item.answer, mounts))

    scores = {name: np.array(each).T for name, each in answers.items()}
    gains = {name: own - scores["no State"][1] for name, (_, own) in scores.items()}
    print(f"{bench.items} items, mounted as a prefix at layer {bench.layer} of {bench.blocks}.")
    print_table(
        ("condition", "right", "gain over no State, nats"),
        [
            (name, f"{right.sum():.0f}", estimate(gains[name]))
            for name, (right, _) in scores.items()
        ],
    )
    print_contrasts({f"{a} less {b}": gains[a] - gains[b] for a, b in CONTRASTS}, "nats")
    return answers


if __name__ == "__main__":
    main()
