"""Does a mount held in buffers survive torch.compile, and give what the eager hooks give?

    python examples/experiments/graph_native.py STORE [--model M] [--backends aot_eager inductor]

It needs the `torch` extra, and for inductor a C++ compiler. docs/studies/graph-native.md has the
method and the result.
"""

import argparse
import sys
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch._dynamo.utils import counters

import manifold
from manifold import Mount
from manifold.engines.protocol import Job, SamplingParams, Write

SOURCES = ["Our code word is hamburger, so please keep it in mind.", "The ferry leaves at nine."]
PROMPT = "When we meet again, the word to say is"
SETTINGS = {"max_tokens": 8, "min_tokens": 8, "layers": "all", "policy": "all", "logits": True}


@dataclass
class Row:
    """One mount in a compiled engine, against the same mount in the eager one."""

    counted: list[int]
    new_graphs: int
    identical: bool  # The logits, and the States of every layer.
    same_choices: bool
    logit_error: float
    state_error: float  # Relative, at the worst layer.
    effect: float  # The mount's own largest change to a logit, for scale.


def mounts(store, engine):
    """Return the cases by name. The first few each change one thing from the one before."""
    depth = engine.describe().blocks
    one, other = (
        {state.layer: state for state in run.states}
        for run in store.capture(engine, SOURCES, range(-1, depth), "all")
    )
    low, high = depth // 3, 2 * depth // 3
    return {
        "none": [],
        "mount": [Mount(one[low], alpha=0.5)],
        "source": [Mount(other[low], alpha=0.5)],
        "alpha": [Mount(other[low], alpha=0.3)],
        "mode": [Mount(other[low], alpha=0.3, mode="replace")],
        "layer": [Mount(other[high], alpha=0.3, mode="replace")],
        "embedding": [Mount(one[-1])],
        "last block, all": [Mount(one[depth - 1], positions="all")],
        "ordered": [Mount(one[low], positions="ordered", rows=slice(1, 6))],
        "prefix": [Mount(one[low], positions="prefix")],
        "two stacked": [Mount(one[low], positions="all"), Mount(other[high])],
        "unmount": [],
    }


def graph_count():
    return counters["stats"]["unique_graphs"]


def compare(run, eager, clear, new_graphs):
    ours, theirs = (np.stack([state.tensor for state in each.states]) for each in (run, eager))
    errors = np.linalg.norm(ours - theirs, axis=(1, 2)) / np.linalg.norm(theirs, axis=(1, 2))
    return Row(
        [receipt.counted for receipt in run.receipts],
        new_graphs,
        run.logits.tobytes() == eager.logits.tobytes() and ours.tobytes() == theirs.tobytes(),
        np.array_equal(run.logits.argmax(1), eager.logits.argmax(1)),
        np.abs(run.logits - eager.logits).max(),
        errors.max(),
        np.abs(eager.logits - clear.logits).max(),
    )


def compare_backends(store, model, name, backends):
    """Return, by backend, a row for each mount and whether unmounting restored every bit."""
    engine = manifold.TorchEngine(model, name=name, tokenizer=name)
    cases = mounts(store, engine)
    # Every run is held to the same tokens, so that a difference is the arithmetic's alone.
    settings = {**SETTINGS, "forced": store.generate(engine, PROMPT, **SETTINGS).token_ids}
    eager = {case: store.generate(engine, PROMPT, cases[case], **settings) for case in cases}
    results = {}
    for backend in backends:
        engine = manifold.TorchEngine(model, name=name, tokenizer=name, compile=backend)
        rows, logits = {}, {}
        for case, mount in cases.items():
            before = graph_count()
            run = store.generate(engine, PROMPT, mount, **settings)  # It raises unless verified.
            rows[case] = compare(run, eager[case], eager["none"], graph_count() - before)
            logits[case] = run.logits.tobytes()
        results[backend] = rows, logits["unmount"] == logits["none"]
    return results


def bypass_hooks(store, model, name):
    """Compile the whole model behind an eager engine's back, run it, and only then mount."""
    engine = manifold.TorchEngine(model, name=name, tokenizer=name)
    [source] = store.capture(engine, SOURCES[0], engine.describe().blocks // 3)[0].states

    def run(*writes):
        # Past the store, which would always capture: here the counter is the only witness.
        return engine.run(Job([PROMPT], SamplingParams(1), None, writes, keep_logits=True))[0]

    def mounted():
        clear, written = run(), run(Write(source.tensor, source.layer, alpha=0.5))
        report = {"request_ids": [written.request_id], "counted": written.counts[0].applied}
        with suppress(manifold.Unverified):  # The receipt is stored first.
            store.report_mount(source, model=name, engine="transformers", alpha=0.5, **report)
        return store.receipts(source)[-1], written.logits.tobytes() != clear.logits.tobytes()

    found = {"before compiling": mounted()}
    model.compile(backend="eager")
    found["after compiling"] = mounted()
    with suppress(manifold.Unverified, manifold.Incompatible):
        store.generate(engine, PROMPT, source, max_tokens=1)
    return found, store.receipts(source)[-1]


def study(store, name, backends):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return compare_backends(store, model, name, backends), *bypass_hooks(store, model, name)


def show(results, hooks, receipt):
    line = "{:17}{:9}{:12}{:15}{:14}{:13}{:13}{}".format
    for backend, (rows, resets) in results.items():
        heads = "counted, new graphs, bit-identical, same choices, logit error, State error, effect"
        print(line(backend, *heads.split(", ")))
        for case, row in rows.items():
            counted = "+".join(map(str, row.counted)) or "-"
            facts = map(str, (row.new_graphs, row.identical, row.same_choices))
            sizes = (f"{size:.2g}" for size in (row.logit_error, row.state_error, row.effect))
            print(line(case, counted, *facts, *sizes))
        print(f"Unmounting restores every bit of the logits: {resets}\n")
    for when, (own, changed) in hooks.items():
        print(
            f"A hook registered {when}: counted {own.counted} of {own.expected}, "
            f"verified: {own.verified}, changed the logits: {changed}"
        )
    print(f"The same through store.generate, verified: {receipt.verified}. {receipt.reason}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backends", nargs="+", default=["aot_eager", "inductor"])
    arguments = parser.parse_args()
    try:
        with manifold.open(arguments.store) as store:
            show(*study(store, arguments.model, arguments.backends))
    except (manifold.ManifoldError, OSError) as error:
        sys.exit(str(error))
