"""Does a band of layers that stands out in a persona's geometry also carry the persona?

    python examples/persona/study.py FOLDER

It trains the LoRA unless FOLDER has it, picks the band on one stem of prompts, and tests that band
on another. The store and two pages of figures go into FOLDER.

Read basins and anchors with care. A small model's replies loop, and variants that share a seed can
fall into one loop, which is enough for a basin. Anchored replies repeat their anchors' words, so
that they stand apart shows no memory, and their count is not corrected for the layers tried.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from train import MODEL, PERSONA, held_out_losses, train

import manifold

HERE = Path(__file__).parent
BANDS = 5


def mean_ratio(divergence: Any, layers: range) -> float:
    ratios = [each.ratio for each in divergence.layers if each.layer in layers and each.ratio]
    return geometric_mean(ratios)


def anchors_stand_apart(store: manifold.Store, trajectories: Any) -> bool:
    """Test whether the last two variants, which name the persona's shared history, separate."""
    traces = [curve.state for curve in trajectories.curves]
    groups = {"plain": traces[:-2], "anchored": traces[-2:]}
    return manifold.geometry.trajectories(store, groups=groups).group_separation.p <= 0.05


def main(folder: Path, model: str = MODEL, bands: int = BANDS, max_tokens: int = 80) -> None:
    adapter, store = folder / "beacon", manifold.open(folder / "store")
    if not adapter.exists():
        train(model, adapter)

    def study(stem: str, **options: Any) -> Any:
        found = manifold.geometry.run(
            store, HERE / f"{stem}.txt", model, adapter, template=PERSONA["template"], **options
        )
        (folder / f"{stem}.html").write_text(manifold.geometry.html(found), encoding="utf-8")
        return found

    first = study("advise", max_tokens=0).arms[1].divergence
    depth = first.layers[-1].layer + 1
    candidates = [range(depth * n // bands, depth * (n + 1) // bands) for n in range(bands)]
    chosen = max(candidates, key=lambda band: mean_ratio(first, band))
    print("Divergence over the base's, on the first stem:")
    for band in candidates:
        print(
            f"  layers {band[0]} to {band[-1]}: {mean_ratio(first, band):.2f}",
            "*" * (band == chosen),
        )

    # Every band is turned off in turn, since turning off any layers changes something.
    second = study("explain", off=candidates, max_tokens=max_tokens)
    for arm in second.arms:
        print(f"{arm.label}. {arm.basins}")
    losses = held_out_losses(model, adapter, [range(depth), range(0), *candidates])
    print("On the second: each band's ratio, the loss, and the layers with anchors.")
    for arm, loss in zip(second.arms, losses, strict=True):
        ratios = [
            mean_ratio(arm.divergence, b) if arm.divergence.against else 1 for b in candidates
        ]
        anchors = sum(anchors_stand_apart(store, found) for found in arm.trajectories)
        print(f"  {arm.label:24}", *(f"{r:.2f}" for r in ratios), f"  {loss:.2f}  ", anchors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
