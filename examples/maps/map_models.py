"""Map GPT-2's States to SmolLM2's, score the map on held-out texts, and mount what it gives.

    python examples/maps/map_models.py STORE [--transcript FILE] [-o FIGURE]

Layers and rows are chosen on the training texts alone. A second run reuses the captures.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import texts

import manifold

ITEMS = Path(__file__).parents[1] / "experiments" / "held-out.jsonl"
EXPERIMENT = """
title = "{title}"
items = "items.jsonl"
max_tokens = 1
random_seeds = 1
[[sweep]]
layer = {layer}
positions = "{positions}"
"""


def traces(store, engine, wanted: list[str], layers: list[int]) -> dict[tuple[str, int], str]:
    """Return the id of each text's trace at each layer, capturing what the store lacks."""
    model = engine.describe().model
    is_known = any(model in (each.name, *each.aliases) for each in store.models())
    found = {
        (store.turns(state.conversation)[0].text, state.layer): state.id
        for state in (store.states(model) if is_known else ())
        if state.policy == "all" and state.conversation
    }
    missing = [text for text in wanted if any((text, layer) not in found for layer in layers)]
    missing.sort(key=len)  # Less padding.
    runs = store.capture(engine, missing, layers, "all") if missing else []
    for text, run in zip(missing, runs, strict=True):
        found |= {(text, state.layer): state.id for state in run.states}
    return found


def describe(found, reduce: str) -> str:
    scores = (("map", found.score), ("mean", found.mean), ("shuffled", found.shuffled))
    strength = "" if found.strength is None else f" {found.strength:.2g}"
    return (
        f"{found.source.layer:>2} -> {found.target.layer:>2}  {reduce}  {found.method}{strength}: "
        + "; ".join(f"{name} R² {each.r2:.3f}, top-1 {each.top1:.3f}" for name, each in scores)
    )


def choose_and_score(store, engines, given):
    """Fit every choice of layers and rows, and score the best on the held-out texts.

    Returns the best map into the shallowest target layer, where a prefix can work.
    """
    said = texts.transcript(given.transcript) if given.transcript else texts.docstrings()
    training, held_out = texts.split(said, given.training, given.held_out, most_each=60)
    everything = [text for _, text in training + held_out]
    sources = traces(store, engines[0], everything, given.source_layers)
    targets = traces(store, engines[1], everything, given.target_layers)

    def fit(part, source, target, reduce, **options):
        pairs = [(sources[text, source], targets[text, target], name) for name, text in part]
        found = manifold.maps.fit(store, pairs=pairs, reduce=reduce, **options)
        print(describe(found, reduce), flush=True)
        return found

    print(f"Within the {len(training):,} training texts:")
    choices = itertools.product(given.source_layers, given.target_layers, ("rest", "last"))
    tried = {choice: fit(training, *choice) for choice in choices}
    ranked = sorted(tried, key=lambda c: (-tried[c].score.top1, -tried[c].score.r2))

    print(f"The best of those, on the {len(held_out):,} held-out texts:")
    names = {name for name, _ in held_out}
    tried[ranked[0]] = best = fit(training + held_out, *ranked[0], held_out=names)
    fit(training + held_out, *ranked[0], held_out=names, method="procrustes")
    print(f"Map {best}: trained on {best.training}; held out {best.held_out}.", *best.warnings)
    if given.output:
        manifold.maps.figure(store, best).savefig(given.output, dpi=200)
    return next(tried[c] for c in ranked if c[1] == min(given.target_layers))


def mount(store, engines, used, count: int) -> None:
    """Run the code-word items with their controls, on the target's own States and mapped ones."""
    items = [json.loads(line) for line in ITEMS.read_text().splitlines()]
    kinds = [list(group) for _, group in itertools.groupby(items, lambda item: item["group"])]
    items = [item for kind in kinds for item in kind[:3]][:count]
    discourses, layer = [item.pop("source") for item in items], used.target.layer

    def captured(engine, at):
        found = traces(store, engine, discourses, [at])
        return [store.get(found[text, at]) for text in discourses]

    def mean(trace):
        return store.derive.reduce(store.derive.slice(trace, slice(1, None)))

    def after_own_sink(trace):
        rows = np.concatenate([sink.tensor[:1], trace.tensor[1:]])
        return store.add(rows, trace.model, layer, parents=[sink, trace], origin=trace.id)

    foreign, native = captured(engines[0], used.source.layer), captured(engines[1], layer)
    sink = store.get(traces(store, engines[1], ["\n\n."], [layer])["\n\n.", layer])
    mapped = manifold.maps.apply(store, used, foreign)
    arms = {
        "Native trace": native,
        "Mapped trace": mapped,
        "Mapped trace after a native sink": [after_own_sink(trace) for trace in mapped],
        "Native mean": [mean(trace) for trace in native],
        "Mapped mean": manifold.maps.apply(store, used, [mean(trace) for trace in foreign]),
    }
    print(f"Mounting through map {used}, at layer {layer}, on {len(items)} items:")
    for title, states in arms.items():
        lines = [
            json.dumps(item | {"state": state.id, "text": text})
            for item, state, text in zip(items, states, discourses, strict=True)
        ]
        positions = "prefix" if states[0].rows > 1 else "first"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "items.jsonl").write_text("\n".join(lines))
            study = Path(folder, "study.toml")
            study.write_text(EXPERIMENT.format(title=title, layer=layer, positions=positions))
            report = manifold.experiments.run(store, study, engines[1])
        print(f"{title}: {report.verdicts}", flush=True)
    print("For the figures, run: manifold experiment report TITLE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--source", default="openai-community/gpt2")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--source-layers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--target-layers", type=int, nargs="+", default=[2, 9, 18])
    parser.add_argument(
        "--transcript", type=Path, help="default: the standard library's docstrings"
    )
    parser.add_argument("--training", type=int, default=2500, help="at most this many texts")
    parser.add_argument("--held-out", type=int, default=500)
    parser.add_argument("--items", type=int, default=45, help="to mount; 0 for none")
    parser.add_argument("-o", "--output", type=Path, help="a figure of the held-out scores")
    given = parser.parse_args()

    engines = [manifold.TorchEngine(model, batch_size=32) for model in (given.source, given.target)]
    with manifold.open(given.store) as store:
        used = choose_and_score(store, engines, given)
        if not used.accepted:
            raise SystemExit(f"There is nothing to mount. {used.why_not}")
        if given.items:
            mount(store, engines, used, given.items)


if __name__ == "__main__":
    main()
