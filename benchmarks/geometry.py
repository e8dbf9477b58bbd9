"""Geometry: its speed at a 70B model's size, and its error rates by simulation."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np

import manifold
from benchmarks.measure import Report, timed
from manifold.lab.geometry import bootstrap, intrinsic_dimension, linalg, trajectory

_LAYERS, _WIDTH, _VARIANTS, _TOKENS = range(-1, 80), 8192, 10, 80
_TRACED = range(9, 80, 10)
_MODELS = ("persona", "base")
_RUNS = 400


def geometry(report: Report, folder: Path) -> None:
    random = np.random.default_rng(0)
    with manifold.open(folder / "store") as store:
        for model in _MODELS:
            for layer in _LAYERS:
                rows = 3 + random.normal(size=(_VARIANTS, _WIDTH))
                store.add_many(rows.astype(ml_dtypes.bfloat16), model, layer, origin="variants")
                for row in rows if layer in _TRACED else ():
                    trace = row + random.normal(size=(_TOKENS, _WIDTH))
                    store.add(trace.astype(ml_dtypes.bfloat16), model, layer)
    with manifold.open(folder / "store") as store:
        spread, _ = timed(lambda: manifold.geometry.divergence(store, *_MODELS))
        curves = [
            timed(lambda m=model, n=layer: manifold.geometry.trajectories(store, model=m, layer=n))
            for model in _MODELS
            for layer in _TRACED
        ]
    traced = sum(seconds for seconds, _ in curves)
    report.figure("divergence and 16 trajectory analyses, 8,192 wide", spread + traced, " s")
    report.note(
        "  divergence; trajectories; load",
        f"{spread:.1f} s; {traced:.1f} s; {os.getloadavg()[0]:.1f}",
    )


def calibration(report: Report, folder: Path) -> None:
    random, long = np.random.default_rng(0), np.arange(1, 33) ** -0.7
    for prompts in (5, 10, 40):
        covered = np.mean([_covered(random, prompts, long, seed) for seed in range(_RUNS)], axis=0)
        figures = ", ".join(f"{share:.1%}" for share in covered)
        report.note(f"ratio's coverage, {prompts} prompts: one layer, all 12 at once", figures)
    clouds = {
        "round": lambda: random.normal(size=(10, 32)),
        "long": lambda: random.normal(size=(10, 32)) * long,
        "long, heavy-tailed": lambda: (
            random.normal(size=(10, 32)) * long * np.exp(random.normal(size=(10, 1)) / 2)
        ),
    }
    for name, cloud in clouds.items():
        rate = np.mean(
            [trajectory.find_clusters(cloud(), seed).p <= trajectory.LEVEL for seed in range(_RUNS)]
        )
        report.note(f"false basins among 10 traces of one cloud, {name}", f"{rate:.1%}")
    for count in (10, 40):
        lines = (
            random.uniform(size=(count, 1)) * random.normal(size=32)
            + 0.02 * random.normal(size=(count, 32))
            for _ in range(_RUNS)
        )
        rate = np.mean(
            [
                trajectory.find_clusters(c, seed).p <= trajectory.LEVEL
                for seed, c in enumerate(lines)
            ]
        )
        report.note(f"false basins among {count} traces spread evenly on a line", f"{rate:.1%}")
    for true in (2, 5, 10, 20, 50, 100):
        sphere = linalg.normalize(random.normal(size=(2000, true + 1)))
        found = intrinsic_dimension.mle_dimensions(sphere, 20).mean()
        report.note(f"dimension of a {true}-sphere, 2,000 points", f"{found:.1f}")


def _covered(random: np.random.Generator, count: int, scale: np.ndarray, seed: int) -> list[float]:
    """Simulate two models whose true ratio is 1, and say whether the intervals cover it."""
    prompts, measured = random.normal(size=(count, len(scale))), {}
    for side in (0, 1):
        drift = random.normal(size=(12, *prompts.shape)).cumsum(axis=0) / 3
        for layer, rows in enumerate(1 + 0.3 * scale * (prompts + drift)):
            units = linalg.normalize(rows)
            terms = linalg.squared_norms(units - units.mean(axis=0))
            measured[layer, side] = [bootstrap.Stem(range(count), terms)]
    found = bootstrap.layer_divergences(measured, seed, [])
    return [
        np.mean([each.ratio_interval[0] < 1 < each.ratio_interval[1] for each in found]),
        all(each.simultaneous_interval[0] < 1 < each.simultaneous_interval[1] for each in found),
    ]
