"""Does concept attention find what to mount better than plain retrieval, or than cosine?

    python examples/experiments/concept_attention.py STORE [--model M]

Each item is a recorded line of six two-sentence traces, one of which holds the answer, and a
sibling branch that holds a wrong one. Every method ranks the line's twelve sentences, and one rule
turns a ranking into mounts, so they have the same candidates and the same number of rows.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from facts import Answer, Bench, estimate, print_contrasts, print_table

from manifold import Mount, Offer, State

LINE = 6
# Most sorts of item add a sentence with a wrong answer, in an earlier or a later turn.
SORTS = {
    "direct": None,
    "paraphrased": None,
    "superseded": ("earlier", "{Statement}."),
    "look-alike": ("later", "{neighbour}."),
    "asked later": ("later", "Is it true that {statement}?"),
    "old note quoted": ("later", "An outdated note says that {statement}."),
}
FILLERS = [
    "The kettle needs a new lid.",
    "It was windy all afternoon.",
    "The lift is being repaired.",
    "Remember to water the tomatoes.",
    "The printer is out of paper.",
    "Nobody has found the umbrella.",
    "The kitchen window still sticks.",
]
ATTENTION, PLAIN, COSINE = "concept attention", "plain retrieval", "raw cosine"
CENTRED, CHANCE = "centred cosine, by sentence", "chance"
METHODS = (ATTENTION, PLAIN, CENTRED, COSINE, CHANCE)
RIVALS = [(ATTENTION, other) for other in METHODS[1:]] + [(PLAIN, COSINE), (PLAIN, CENTRED)]
BUDGETS = {"tight": 1, "double": 2}
"""In rows of the item's longest sentence, beside the sink."""


class Sentence(NamedTuple):
    turn: int
    text: str
    rows: range


class Ranking(NamedTuple):
    sentences: list[Sentence]
    """Best first, without those that the method does not offer."""
    scores: list[float]
    """For each turn of the line."""


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


class Item:
    """A line of traces that holds one answer, and the ways to rank its sentences."""

    def __init__(self, bench: Bench, number: int) -> None:
        self.bench, self.store, self.draw = bench, bench.store, random.Random(number)
        self.sort = list(SORTS)[number % len(SORTS)]
        topic = self.topic = bench.topics[number // len(SORTS) % len(bench.topics)]
        self.answer, wrong, siblings = self.draw.sample(topic.answers.split(), 3)
        self.question = topic.paraphrase if self.sort == "paraphrased" else topic.question
        self.fact = topic.statement(self.answer)

        turns = self.turns(wrong)
        texts = [f"\n{first} {second}\n" for first, second in turns]
        *self.line, self.sibling, self.query = bench.traces(
            [*texts, f"\n{topic.statement(siblings)}\n", f"\n{self.question}"]
        )
        bench.chain(self.line)
        bench.chain([self.line[-2], self.sibling])
        self.sentences = [
            Sentence(turn, each, self.rows_of(texts[turn], each))
            for turn, pair in enumerate(turns)
            for each in pair
        ]
        self.answers: dict[str, Answer] = {}

    def turns(self, wrong: str) -> list[list[str]]:
        draw, topic = self.draw, self.topic
        others = [each for each in self.bench.topics if each.answers != topic.answers]
        said = [t.statement(draw.choice(t.answers.split())) for t in draw.sample(others, LINE)]
        place, other = draw.sample(range(LINE), 2)
        if trap := SORTS[self.sort]:
            place, other = sorted((place, other), reverse=trap[0] == "earlier")
            rival = f"{topic.question} {wrong}"
            said[other] = trap[1].format(
                Statement=rival,
                statement=rival[0].lower() + rival[1:],
                neighbour=f"{topic.neighbour} {wrong}",
            )
        said[place] = self.fact
        return [draw.sample(pair, 2) for pair in zip(said, draw.sample(FILLERS, LINE), strict=True)]

    def rows_of(self, text: str, sentence: str) -> range:
        encoded, start = self.bench.tokenizer(text), text.index(sentence)
        last = encoded.char_to_token(start + len(sentence) - 1)
        return range(encoded.char_to_token(start), last + 1)

    def recall(self, text: str | None, **options) -> list[Offer]:
        offers = self.store.recall(text, within=self.line[-1], k=LINE + 1, **options)
        if any(offer.state.id == self.sibling.id for offer in offers):
            raise AssertionError(f"The sibling {self.sibling} was offered.")
        return offers

    def rankings(self) -> dict[str, Ranking]:
        shuffled = self.draw.sample(self.sentences, len(self.sentences))
        return {
            ATTENTION: self.by_words(attend=True),
            PLAIN: self.by_words(attend=False),
            CENTRED: self.by_centred_cosine(),
            COSINE: self.by_raw_cosine(),
            CHANCE: self.ranking({each: -place for place, each in enumerate(shuffled)}),
        }

    def ranking(self, scores: dict[Sentence, float]) -> Ranking:
        best = [max((scores[s] for s in scores if s.turn == t), default=0) for t in range(LINE)]
        return Ranking(sorted(scores, key=lambda each: -scores[each]), best)

    def by_words(self, attend: bool) -> Ranking:
        by_text, scores = {each.text: each for each in self.sentences}, {}
        for offer in self.recall(self.question, attend=attend):
            evidence = offer.evidence
            if evidence.superseded_by:  # A plan under `max_rows` leaves it out too.
                continue
            for number, each in enumerate(evidence.propositions):
                score = evidence.weights[number].weight if attend else evidence.scores.text
                scores[by_text[each.text]] = score
        return self.ranking(scores)

    def by_raw_cosine(self) -> Ranking:
        """Rank by the store's own score, between two traces' means. Sentences only break ties."""
        near = {o.state.id: o.evidence.scores.cosine for o in self.recall(None, ref=self.query)}
        order = self.by_centred_cosine().sentences
        return self.ranking({each: near[self.line[each.turn].id] for each in order})

    def by_centred_cosine(self) -> Ranking:
        """Rank by cosine at its best: without the sink, or what all the sentences share."""
        means = {s: self.line[s.turn].tensor[s.rows].mean(axis=0) for s in self.sentences}
        centre = np.mean(list(means.values()), axis=0)
        query = self.query.tensor[self.rows_of(f"\n{self.question}", self.question)].mean(axis=0)
        return self.ranking({s: cosine(mean - centre, query - centre) for s, mean in means.items()})

    def budget(self, sentences: int) -> int:
        return 1 + sentences * max(len(each.rows) for each in self.sentences)

    def mounts(self, ranked: list[Sentence], budget: int) -> list[Mount]:
        """Mount as recall does under `max_rows`: one sink, then the best until one does not fit."""
        rows: dict[int, list[int]] = {}
        for each in ranked:
            new = [*([] if rows else [0]), *each.rows]
            if (budget := budget - len(new)) < 0:
                break
            rows[each.turn] = sorted(rows.get(each.turn, []) + new)
        return [Mount(self.line[turn], positions="prefix", rows=own) for turn, own in rows.items()]

    def ask(self, mounts: list[Mount]) -> Answer:
        """Ask the item's question. Methods that agree on what to mount share one run."""
        if (key := repr(mounts)) not in self.answers:
            self.answers[key] = self.bench.ask(self.question, self.answer, mounts)
        return self.answers[key]

    def whole(self, state: State) -> Answer:
        return self.ask([Mount(state, positions="prefix")])


def measure(item: Item) -> dict[tuple[str, str], float]:
    """Score every method on one item, keyed by (method, measure)."""
    found, control = {}, item.ask([])

    def note(method: str, budget: str, answer: Answer) -> None:
        found[method, f"{budget} right"] = answer.right
        found[method, f"{budget} gain"] = answer.log_probability - control.log_probability

    alone = [item.whole(state) for state in item.line]
    effects = np.array([each.log_probability for each in alone])
    fact = [each for each in item.sentences if each.text == item.fact]
    for name, size in BUDGETS.items():
        note("no State", name, control)
        note("the right sentence", name, item.ask(item.mounts(fact, item.budget(size))))
    for method, (ranked, scores) in item.rankings().items():
        found[method, "pick"] = float(bool(ranked) and ranked[0].turn == effects.argmax())
        found[method, "r"] = np.corrcoef(scores, effects)[0, 1] if np.ptp(scores) else 0
        note(method, "State", alone[ranked[0].turn] if ranked else control)
        for name, size in BUDGETS.items():
            note(method, name, item.ask(item.mounts(ranked, item.budget(size))))
    return found


def report(values: dict[tuple[str, str], np.ndarray], sorts: np.ndarray) -> None:
    def share(method: str, name: str) -> str:
        return estimate(values[method, name], ".0%") if (method, name) in values else ""

    arms = ("the right sentence", *METHODS, "no State")
    print_table(
        ("predicting", "picks the State of largest effect", "r of score and effect"),
        [(each, share(each, "pick"), estimate(values[each, "r"])) for each in METHODS],
    )
    print_table(
        ("producing", "right, tight", "gain, nats", "right, double", "right, best whole State"),
        [
            (
                each,
                share(each, "tight right"),
                estimate(values[each, "tight gain"]),
                share(each, "double right"),
                share(each, "State right"),
            )
            for each in arms
        ],
    )
    print_table(
        ("right, tight", *SORTS),
        [
            (each, *(f"{values[each, 'tight right'][sorts == sort].sum():.0f}" for sort in SORTS))
            for each in arms
        ],
    )
    print_contrasts(
        {
            f"{name}: {a} less {b}": values[a, name] - values[b, name]
            for name in ("pick", "r", "tight right", "double right")
            for a, b in RIVALS
        },
        "difference",
    )


def main(argv: Sequence[str] | None = None) -> dict[tuple[str, str], np.ndarray]:
    bench = Bench.from_command_line(__doc__, 96, argv)
    columns, sorts, budgets = defaultdict(list), [], []
    for number in range(bench.items):
        item = Item(bench, number)
        sorts.append(item.sort)
        budgets.append(item.budget(1))
        for key, value in measure(item).items():
            columns[key].append(value)
    print(
        f"{bench.items} items, mounted as a prefix at layer {bench.layer} of {bench.blocks}. The "
        f"tight budget is {min(budgets)} to {max(budgets)} rows. No sibling was offered."
    )
    values = {key: np.array(each) for key, each in columns.items()}
    report(values, np.array(sorts))
    return values


if __name__ == "__main__":
    main()
