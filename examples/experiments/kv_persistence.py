"""Do ten States, written at ten decode positions, stay in the KV cache and steer what follows?

    python examples/experiments/kv_persistence.py STORE [--model M]

It needs the `torch` extra and a model laid out as Llama is. docs/studies/kv-persistence.md has the
method and the result.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
import transformers

import manifold
from manifold.lab.statistics import bootstrap_interval, kl_divergence

WINDOW, TOKENS, ALPHA = 10, 24, 0.25
AFTER = slice(WINDOW, None)
PAIRS = [  # A source, and a target on the same subject.
    (
        "A write-ahead log records each change before the database applies it, so that after a "
        "crash the committed transactions can be replayed in order.",
        "When a database server loses power in the middle of a transaction,",
    ),
    (
        "Yeast feeds on the sugars in the dough and gives off carbon dioxide, which the gluten "
        "traps in small bubbles that make the loaf rise.",
        "The most important step in baking a good loaf of bread is",
    ),
    (
        "The Moon pulls harder on the near side of the Earth than on the far side, and the oceans "
        "respond with two high tides a day.",
        "Sailors who enter a shallow harbour must know that",
    ),
    (
        "A vaccine shows the immune system a harmless piece of a virus, and memory cells then "
        "recognise the real infection years later.",
        "The doctor explained to the worried parents that",
    ),
    (
        "When a central bank raises interest rates, loans become dearer, households spend less, "
        "and prices begin to rise more slowly.",
        "Economists who study inflation generally agree that",
    ),
    (
        "Roman engineers built aqueducts with a slight and steady slope, so that water flowed from "
        "distant springs to the city by gravity alone.",
        "Life in a large city of the ancient world depended on",
    ),
    (
        "In a fugue one voice states the subject, a second answers it a fifth higher, and the "
        "others enter in turn while the first continues.",
        "A student who wants to understand the music of Bach should",
    ),
    (
        "A glacier forms where more snow falls than melts, and its own weight presses the layers "
        "into ice that creeps down the valley.",
        "The deep valleys of the Alps were shaped over a long time by",
    ),
]


@dataclass
class Observation:
    """A run, and what went on inside the model during it."""

    run: manifold.Run
    cache: torch.Tensor  # [blocks, keys and values, heads, entries, head width]
    attention: torch.Tensor  # [blocks, positions after the window]: the share on its entries

    def trace(self, layer):
        [state] = [each for each in self.run.states if each.layer == layer]
        return torch.tensor(state.tensor)


class Bench:
    def __init__(self, store, name):
        self.store = store
        # Only eager attention gives its weights.
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self.engine = manifold.TorchEngine(self.model, name=name, tokenizer=name)
        self.blocks = getattr(self.model.get_decoder(), "layers", [])
        if not self.blocks or not all(hasattr(block, "self_attn") for block in self.blocks):
            sys.exit(f"This study reads layers[i].self_attn, which {name} lacks. Use a Llama.")
        self.last = len(self.blocks) - 1
        self.layers = sorted({self.last // 2, self.last - 1, self.last})

    def generate(self, prompt, mount=(), *, held_to=None, cache_from=None):
        """Generate, and record the KV cache and the attention.

        `held_to` forces another run's tokens, and `cache_from` copies in its window's entries.
        """
        caches, weights = [], []

        def after_pass(model, args, output):
            caches.append(output.cache)
            if cache_from and len(caches) == WINDOW:
                for part, other in zip(output.cache.layers, cache_from.cache, strict=True):
                    entries = other[:, :, window_of(cache_from)]
                    part.keys[0, :, -WINDOW:], part.values[0, :, -WINDOW:] = entries

        def after_attention(module, args, output):
            weights.append(output[1][0, :, -1].mean(0))

        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_hook(after_pass))
            for block in self.blocks:
                hooks.enter_context(block.self_attn.register_forward_hook(after_attention))
            run = self.store.generate(
                self.engine,
                prompt,
                mount,
                forced=held_to.run.token_ids if held_to else (),
                max_tokens=TOKENS,
                min_tokens=TOKENS,
                layers=self.layers,
                policy="all",
                span="both",
                logits=True,
            )
        start = len(weights[0]) - 1
        shares = torch.stack([each[start : start + WINDOW].sum() for each in weights])
        return Observation(run, stacked(caches[-1]), shares.view(TOKENS, -1).T[:, AFTER])

    @torch.inference_mode()
    def rebuild(self, trace, layer, steps):
        """Rebuild the cache above `layer` from a trace alone: no token goes in, only zeros."""
        cache = None
        for rows in trace[None].split(steps, 1):
            with self.blocks[layer].register_forward_hook(lambda *_, rows=rows: rows):
                blank = torch.zeros_like(rows)
                cache = self.model.get_decoder()(inputs_embeds=blank, cache=cache).cache
        return stacked(cache)[layer + 1 :]


def stacked(cache):
    return torch.stack([torch.cat([part.keys, part.values]) for part in cache.layers])


def window_of(observation):
    """Return the cache entries of the ten mounted positions.

    Position 0 is the prompt's last token, and the reply's last has no entry.
    """
    start = observation.cache.shape[3] - TOKENS
    return slice(start, start + WINDOW)


def differing(a, b, axis=0):
    """List the positions along an axis at which any bit differs."""
    a, b = (torch.as_tensor(each).view(torch.int32).movedim(axis, 0) for each in (a, b))
    return [at - len(a) + TOKENS for at in range(len(a)) if not torch.equal(a[at], b[at])]


def later(positions):
    return sum(position >= WINDOW for position in positions)


def derangement(seed):
    random = np.random.default_rng(seed)
    while ((order := random.permutation(WINDOW)) == np.arange(WINDOW)).any():
        pass
    return order


def measure(bench, source, target, clear, order):
    """Measure one pair at one layer. A bool is a criterion, and a number is averaged later."""
    layer, reader = source.layer, min(source.layer + 1, bench.last)
    last_rows = np.arange(len(source.tensor))[-WINDOW:]
    ordered, shuffled = (
        manifold.Mount(source, mode="add", alpha=ALPHA, positions="ordered", rows=rows.tolist())
        for rows in (last_rows, last_rows[order])
    )
    free, free_shuffled = (bench.generate(target, each) for each in (ordered, shuffled))
    # Once a token differs, all that follows does. With the tokens held, only the cache remembers.
    held, held_shuffled = (
        bench.generate(target, each, held_to=clear) for each in (ordered, shuffled)
    )
    undone = bench.generate(target, ordered, held_to=clear, cache_from=clear)

    def logits(a, b):
        return differing(a.run.logits, b.run.logits)

    def child(a):
        return differing(a.trace(bench.last), clear.trace(bench.last))

    def kl(a, b, positions):
        return 1000 * kl_divergence(a.run.logits[positions], b.run.logits[positions]).mean()

    ten, rest = list(range(WINDOW)), TOKENS - WINDOW
    written = differing(held.trace(layer), clear.trace(layer))
    keys, values = (differing(held.cache[reader, i], clear.cache[reader, i], 1) for i in (0, 1))
    receipts = [each.run.receipts[0] for each in (free, free_shuffled, held, held_shuffled, undone)]
    found = {
        "1 ten applications, verified": all(r.verified and r.counted == WINDOW for r in receipts),
        "2 exactly ten positions written": written == ten and held.cache.shape == clear.cache.shape,
        "3 keys and values differ at just those": keys == values == ten,
        "3 whole cache bit-identical": not differing(held.cache, clear.cache, 3),
        "4 later attention on them, %": 100 * held.attention[reader].mean().item(),
        "4 the same in the clear run, %": 100 * clear.attention[reader].mean().item(),
        "4 with those entries put back, later logits differ": bool(later(logits(undone, clear))),
        "5 every later child State differs": later(child(held)) == rest,
        "5 every later logit row differs": later(logits(held, clear)) == rest,
        "5 later States and logits bit-identical": not later(child(held) + logits(held, clear)),
        "5 KL from clear in the window, millinats": kl(held, clear, slice(WINDOW)),
        "5 KL from clear after it": kl(held, clear, AFTER),
        "6 KL of shuffled from clear after it": kl(held_shuffled, clear, AFTER),
        "6 KL from shuffled after it": kl(held, held_shuffled, AFTER),
        "6 free: tokens differ from clear": free.run.token_ids != clear.run.token_ids,
        "6 free: first differ after the window": (
            free.run.token_ids != clear.run.token_ids
            and free.run.token_ids[:WINDOW] == clear.run.token_ids[:WINDOW]
        ),
        "6 free: shuffled differ from clear": free_shuffled.run.token_ids != clear.run.token_ids,
        "6 free: tokens differ from shuffled": free.run.token_ids != free_shuffled.run.token_ids,
        "6 free: later logits differ from clear": bool(later(logits(free, clear))),
    }
    return found | (rebuilt(bench, held, clear, layer) if layer < bench.last else {})


def rebuilt(bench, held, clear, layer):
    trace, real = held.trace(layer), held.cache[layer + 1 :]
    as_decoded = [len(trace) - TOKENS + 1] + [1] * (TOKENS - 1)

    def error(rows):
        return ((bench.rebuild(rows, layer, len(rows)) - real).norm() / real.norm()).item()

    stepwise = bench.rebuild(trace, layer, as_decoded)
    return {
        "rebuilt step by step: bit-identical": not differing(stepwise, real, 3),
        "rebuilt in one pass: relative error": error(trace),
        "rebuilt from the clear trace: relative error": error(clear.trace(layer)),
    }


def study(store, model, pairs=PAIRS):
    """Measure every pair, and return the results by layer."""
    bench = Bench(store, model)
    results = {layer: [] for layer in bench.layers}
    for number, (text, target) in enumerate(pairs):
        [captured] = store.capture(bench.engine, text, bench.layers, "all")
        clear = bench.generate(target)
        for source in captured.states:
            results[source.layer].append(measure(bench, source, target, clear, derangement(number)))
        repeats = not differing(bench.generate(target).run.logits, clear.run.logits)
        for found in results.values():
            found[-1]["a clear run afterwards is bit-identical"] = repeats
    return results


def summary(values):
    if not values:
        return "-"
    if isinstance(values[0], bool):
        return f"{sum(values)} of {len(values)}"
    bounds = bootstrap_interval(np.array(values)) if any(values) else None
    rounded = [float(f"{bound:.2g}") for bound in bounds or ()]
    return f"{np.mean(values):.3g}" + (" [{:g}, {:g}]".format(*rounded) if rounded else "")


def show(results):
    print(f"{'written after block':52}", *(f"{layer:<27}" for layer in results))
    for name in next(iter(results.values()))[0]:
        columns = [[pair[name] for pair in pairs if name in pair] for pairs in results.values()]
        print(f"{name:52}", *(f"{summary(values):27}" for values in columns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    try:
        with manifold.open(arguments.store) as store:
            show(study(store, arguments.model))
    except (manifold.ManifoldError, OSError) as error:
        sys.exit(str(error))
