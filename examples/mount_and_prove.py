"""Talk for five turns, name the last State, mount it for ten more, and check the record.

    python examples/mount_and_prove.py lab [MODEL]

It needs the `torch` extra and an empty store, and runs on a CPU. It shows that the mounts happened.
Whether a mounted State carries any meaning is another question, which needs controls.
"""

import sys

import numpy as np

import manifold

OPENING = [
    "We are planning a walk along the coast.",
    "We start at the lighthouse at nine.",
    "Lunch will be at the old harbour.",
    "Our code word is hamburger.",
    "Remember all of that.",
]
LATER = [f"Tell me about stop number {number}." for number in range(1, 11)]


def main(where: str, model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    engine = manifold.TorchEngine(model)
    # Not the last block, after which a write reaches no KV cache.
    settings = {"layers": engine.describe().blocks // 2, "max_tokens": 4}
    with manifold.open(where) as store:

        def control() -> np.ndarray:
            return store.generate(engine, "The weather is", logits=True, **settings).logits

        before = control()
        opening = [store.generate(engine, t, conversation="coast", **settings) for t in OPENING]
        ghost = store.name(opening[-1].states[0], "Manifold Ghost")

        mount = manifold.Mount(ghost, mode="add", positions="first", alpha=0.5)
        for text in LATER:
            last = store.generate(engine, text, mount, conversation="later", **settings)

        receipts = [each for each in store.receipts(ghost) if each.source == ghost.id]
        children = store.lineage.descendants(ghost, kinds=["mount"]).states
        walk = store.lineage.ancestors(last.states[0])
        print(f"Mounted {ghost}.")
        print(f"Verified receipts: {sum(each.verified for each in receipts)} of {len(receipts)}")
        print(f"Children by a mount edge: {len(children)}")
        print(f"Ancestors of the last reply: {len(walk.states)}")
        print(f"They reach the first turn: {walk.complete and opening[0].states[0] in walk.states}")
        print(f"Logits afterwards are bit-identical: {control().tobytes() == before.tobytes()}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:3])
    except manifold.ManifoldError as error:
        sys.exit(str(error))
