"""Learn a small projection that makes a quarter of a trace's rows say their fact, and test it.

    python examples/experiments/learned_prefix.py STORE [--model M] [--items tuning.jsonl]

The model stays frozen. The training items share no template, filler or answer with the held-out
ones, and the test is an ordinary experiment with all its controls.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
import transformers

import manifold
from manifold.engines.torch import placeholders
from manifold.lab.experiments import arms, rendering

KEEP, RANK, BATCH = 0.25, 8, 16
TRAINING = [
    (
        "apple lemon cherry carrot onion honey rice cheese butter ginger",
        [
            ("The cake tastes of {}.", "The cake tastes of"),
            ("We have run out of {} today.", "The thing that we have run out of is"),
        ],
    ),
    (
        "London Rome Miami Delhi Oxford Houston Egypt Canada Norway Peru",
        [
            ("The letter came from {}.", "The letter came from"),
            ("Our cousins have flown to {}.", "Our cousins are now in"),
        ],
    ),
    (
        "two five eight eleven thirty sixty thirteen sixteen seventy ninety",
        [
            ("The hotel has {} rooms.", "The number of rooms in the hotel is"),
            ("The walk takes {} minutes.", "The length of the walk is"),
            ("We ordered {} new lamps.", "We ordered"),
        ],
    ),
    (
        "red grey pink gold cream olive bronze copper amber gray",
        [
            ("The old sofa is {}.", "The colour of the old sofa is"),
            ("They dyed the curtains {}.", "The curtains are dyed"),
            ("A {} boat is in the bay.", "The boat in the bay is"),
        ],
    ),
    (
        "bottle castle button garden window engine forest silk thunder marble",
        [
            ("The title of the song is {}.", "The song is called"),
            ("The answer to the riddle is {}.", "To solve the riddle, write the word"),
        ],
    ),
    (
        "cow pig deer shark spider monkey camel dolphin elephant rat",
        [
            ("The statue is of a young {}.", "The animal in the statue is a young"),
            ("The farm is known for its {}.", "The farm is famous for its"),
        ],
    ),
]
FILLERS = [
    "The kettle needs a new lid.",
    "It was windy all afternoon.",
    "The bus was late again this evening.",
    "There is a note waiting at the desk.",
    "The stairs were swept before breakfast.",
    "A new shop has opened by the river.",
]
EXPERIMENT = """
title = "Few rows, projected"
items = "items.jsonl"
max_tokens = 1
random_seeds = 1
[[sweep]]
layer = {layer}
positions = "prefix"
"""


class Projection(torch.nn.Module):
    """Each row but the sink gains a shared vector and a low-rank function of itself."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(width, RANK))
        self.up = torch.nn.Parameter(torch.zeros(RANK, width))
        self.shift = torch.nn.Parameter(torch.zeros(width))

    def forward(self, prefix: torch.Tensor) -> torch.Tensor:
        sink, rest = prefix[:1], prefix[1:]
        norms = rest.norm(dim=1, keepdim=True)
        change = self.shift + (rest / norms) @ self.down @ self.up / RANK
        return torch.cat([sink, rest + norms * change])


def training_items(count: int) -> list[dict[str, str]]:
    rng, items = random.Random(0), []
    for _ in range(count):
        words, templates = rng.choice(TRAINING)
        answer, (statement, question) = rng.choice(words.split()), rng.choice(templates)
        sentences = rng.sample(FILLERS, 3)
        sentences.insert(rng.randrange(1, 4), statement.format(answer))
        items.append({"source": " ".join(sentences) + "\n", "prompt": question, "target": answer})
    return items


def cued_rows(store, engine, items, layer: int) -> list[manifold.State]:
    """Capture each item's source, and keep the rows that follow the words of its prompt."""
    runs = store.capture(engine, [item["source"] for item in items], layer, "all")
    return [
        arms.subsample_rows(store, run.states[0], KEEP, "cued", engine.tokenize(item["prompt"]))
        for run, item in zip(runs, items, strict=True)
    ]


def train(model, engine, items, states, layer: int, steps: int) -> Projection:
    """Fit a projection to each answer's first token, with the prefix written as a mount is."""
    torch.manual_seed(0)
    projection = Projection(states[0].width)
    placeholder = engine.tokenize(placeholders.BEFORE_PROMPT)[-1]  # As the engine will mount it.
    optimizer = torch.optim.Adam(projection.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    prefixes = [torch.tensor(state.tensor) for state in states]
    inputs = [
        torch.tensor([placeholder] * state.rows + engine.tokenize(item["prompt"]))
        for state, item in zip(states, items, strict=True)
    ]
    answers = torch.tensor([engine.tokenize(f" {item['target']}")[0] for item in items])

    def write(block, arguments, residuals):
        residuals = residuals.clone()
        for place, number in enumerate(batch):
            residuals[place, : len(prefixes[number])] = projection(prefixes[number])
        return residuals

    with model.model.layers[layer].register_forward_hook(write):
        for _ in range(steps):
            batch = torch.randperm(len(items))[:BATCH].tolist()
            padded = torch.nn.utils.rnn.pad_sequence([inputs[n] for n in batch], batch_first=True)
            hidden = model.model(padded, use_cache=False).last_hidden_state
            ends = hidden[range(len(batch)), [len(inputs[number]) - 1 for number in batch]]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model.lm_head(ends), answers[batch]).backward()
            optimizer.step()
            schedule.step()
    return projection.requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layer", type=int, default=5)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--items", type=Path, default=Path(__file__).with_name("held-out.jsonl"))
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    engine = manifold.TorchEngine(
        model.requires_grad_(False), name=arguments.model, tokenizer=arguments.model
    )
    with manifold.open(arguments.store) as store, tempfile.TemporaryDirectory() as folder:
        training = training_items(4 * arguments.steps)
        states = cued_rows(store, engine, training, arguments.layer)
        projection = train(model, engine, training, states, arguments.layer, arguments.steps)

        items = [json.loads(line) for line in arguments.items.read_text().splitlines()]
        for item, few in zip(items, cued_rows(store, engine, items, arguments.layer), strict=True):
            projected = projection(torch.tensor(few.tensor))
            item["state"] = store.add(projected, few.model, few.layer, parents=few).id
            item["text"] = item.pop("source")
        Path(folder, "items.jsonl").write_text("\n".join(map(json.dumps, items)))
        Path(folder, "study.toml").write_text(EXPERIMENT.format(layer=arguments.layer))
        report = manifold.experiments.run(store, Path(folder, "study.toml"), engine)

    (result,) = report.settings
    for row in rendering.arm_rows(report, [*result.arms, *report.baselines], result.effects):
        print(*(f"{cell:>16}" for cell in row))
    print(f"Mean rows {result.rows:.1f}.", *report.findings, *result.controls, sep="\n")


if __name__ == "__main__":
    main()
