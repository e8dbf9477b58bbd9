"""States that are like a source in all but its meaning. The seed and the unit fix each."""

import numpy as np

from manifold.schemas import identity, tensors
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.schemas.words import CONTROL_SESSION
from manifold.store import Store


def random(store: Store, source: State, seed: int, unit: str, draw: int) -> State:
    """A Gaussian direction for each row, at that row's norm."""
    noise = _generator(seed, unit, draw).normal(size=(source.rows, source.width))
    noise *= (tensors.row_norms(source.tensor) / tensors.row_norms(noise))[:, None]
    return made_from(store, source, noise.astype(np.float32), f"random {seed} {draw}")


def shuffled(store: Store, source: State, seed: int, unit: str) -> State:
    """A trace's rows in another order, or a single row's dimensions."""
    generator = _generator(seed, unit, -1)
    count = source.rows if source.rows > 1 else source.width
    order = generator.permutation(count)
    while count > 1 and (order == np.arange(count)).all():
        order = generator.permutation(count)
    if source.rows > 1:
        return store.derive.slice(source, order.tolist())
    return made_from(store, source, source.tensor[:, order], f"shuffled {seed}")


def made_from(store: Store, source: State, tensor: Array, how: str) -> State:
    origin = f"{how} of {source.id}"
    return store.add(
        tensor, source.model, source.layer, parents=source, origin=origin, session=CONTROL_SESSION
    )


def _generator(seed: int, unit: str, draw: int) -> np.random.Generator:
    return np.random.default_rng([seed, identity.checksum(unit.encode()), draw + 1])
