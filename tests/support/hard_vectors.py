"""Vectors that are built to trip a search."""

import numpy as np

from tests.support import BF16

COUNT, WIDTH = 1500, 96


def low_rank(rng):
    return rng.normal(size=(COUNT, 6)) @ rng.normal(size=(6, WIDTH)) + 0.1 * isotropic(rng)


def isotropic(rng):
    return rng.normal(size=(COUNT, WIDTH))


def drifting(rng):
    return np.concatenate([low_rank(rng)[:500], low_rank(rng)[:500] + 40, isotropic(rng)[:500]])


SHAPES = {
    "low rank": low_rank,
    "isotropic": isotropic,
    "bfloat16": lambda rng: low_rank(rng).astype(BF16),
    "duplicates": lambda rng: low_rank(rng)[rng.integers(0, 40, COUNT)],
    "scaled twins": lambda rng: (
        isotropic(rng)[np.arange(COUNT) % 90] * 2.0 ** rng.integers(-9, 9, (COUNT, 1))
    ),
    "near ties": lambda rng: isotropic(rng)[np.arange(COUNT) % 9] + 1e-3 * isotropic(rng),
    "huge offset": lambda rng: isotropic(rng) + 1e3 * rng.normal(size=WIDTH),
    "outlier dimensions": lambda rng: isotropic(rng) * np.where(np.arange(WIDTH) % 40, 1, 1e4),
    "tiny and huge norms": lambda rng: low_rank(rng) * 10.0 ** rng.uniform(-35, 35, (COUNT, 1)),
    "sparse": lambda rng: (
        (rng.random((COUNT, WIDTH)) < 0.03) + np.eye(WIDTH)[np.arange(COUNT) % WIDTH]
    ),
    "drift": drifting,
}
