"""Fit an adapter and its controls by reduced-rank ridge regression, within a bound on its norm.

Nothing about the fit is chosen on the held-out part.
"""

import copy
import math
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Integral, Real
from typing import Self, cast

import numpy as np

from manifold import validation
from manifold.errors import InvalidInput
from manifold.lab.adapters import datasets, evaluation
from manifold.lab.adapters.records import Pairs
from manifold.lab.adapters.storage import AdapterArrays, adapter_id, require_free_name, save_adapter
from manifold.runs import mounting
from manifold.schemas import hashing, names
from manifold.schemas.adapters import Adapter, AdapterArm, AdapterCard, AdapterWeights
from manifold.schemas.tensors import Array
from manifold.store import BaseStore

_STRENGTHS = [1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3]
_MIN_GROUPS = 5
_TUNING_SHARE = 0.25
_BOUND_MARGIN = 1 - 1e-5  # Rounding to float32 must not take a norm past its bound.
_MIN_PENALTY = 1e-100  # A penalty that rounds to zero would divide by it.


def fit(
    store: BaseStore,
    pairs: Pairs,
    name: str,
    *,
    rank: int = 4,
    bound: float | None = None,
    strength: float | None = None,
    offset: bool | None = None,
    held_out: float = 0.25,
    seed: int = 0,
) -> Adapter:
    """Fit a low-rank change that takes the model's outputs towards Y, test it, and store it.

    It minimises ‖D - X(BA)ᵀ - c‖² + λ‖BA‖² over all BA of the rank, where D is Y less the untouched
    output. It then cuts BA's singular values off at the bound. That gives the nearest matrix within
    the bound, which need not be the best fit within it. The pairs are held in memory, in float64.

    At a layer, the adapter acts on the prompt's last token and each one after it. At a module, it
    acts on every token. It takes six held-out groups to show that it beats a control.

    Args:
        store: A local or a remote store, which keeps the adapter. The fit runs here.
        pairs: What `read_pairs` or one of the `pairs_from` calls returned.
        name: A name for the adapter.
        rank: The rank of the change.
        bound: A cap on the change's largest singular value. The default is how much the place
            itself stretches its input, which is 1 in the residual stream.
        strength: The ridge penalty, over X's mean square singular value. By default it is tuned
            within the training part.
        offset: Also add a constant. It is on by default in the residual stream, and a module
            cannot have one.
        held_out: What the fit never sees: a share of the groups, or a number of pairs, in whole
            groups.
        seed: The seed of the split and of the shuffled control.

    Returns:
        The adapter, ready to mount. Read `held_out.findings` and `warnings`: one that is not shown
        to beat a control is stored too.

    Raises:
        InvalidInput: An option is out of range, the pairs have fewer than 5 groups, or the
            held-out pairs leave nothing to test.
        Conflict: Another adapter has that name.
    """
    name = names.valid_name(name)
    datasets.require_pairs(pairs)
    require_free_name(store, name)
    site = pairs.provenance.site
    if offset and site.module:
        raise InvalidInput(
            "A LoRA has no offset, so a projection's adapter has none. Leave it out."
        )
    random = np.random.default_rng(validation.whole_number(seed, "The seed", 0, 2**63 - 1))
    if (groups := len(np.unique(pairs.group))) < _MIN_GROUPS:
        raise InvalidInput(
            f"The pairs are from {validation.counted(groups, 'independent group')} of "
            f"conversations or prompts, and a held-out test needs {_MIN_GROUPS}. Collect more."
        )
    training, test = _split(pairs, np.arange(len(pairs)), _held_out_amount(held_out), random)
    x, changes = pairs.x[training], evaluation.wanted_changes(pairs, training)
    most = min(*x.shape, changes.shape[1])
    rank = validation.whole_number(rank, "For these pairs, the rank", 1, most)
    bound = _site_gain(pairs, training) if bound is None else _positive(bound, "The bound")
    has_offset = site.module is None if offset is None else bool(offset)

    if strength is None:
        inner, tuning = _split(pairs, training, _TUNING_SHARE, random)
        solver = ReducedRankSolver(pairs.x[inner], rank, bound, offset=has_offset)
        strength = _best_strength(pairs, solver, inner, tuning)
        # Tuning may meet the bound by a stronger ridge, which would hide that the bound binds.
        unbounded_strength = _best_strength(pairs, solver.unbounded(), inner, tuning)
    else:
        strength = unbounded_strength = _positive(strength, "The strength")
    solver = ReducedRankSolver(x, rank, bound, offset=has_offset)
    needed = _needed_bound(solver.unbounded().solve(changes, [unbounded_strength])[0], x)
    (weights,) = solver.solve(changes, [strength])
    arms: dict[AdapterArm, AdapterWeights] = {
        "adapter": replace(weights, fitted_on=pairs.provenance.fingerprint),
        "offset": _constant_change(changes, x.shape[1]),
        "shuffled": solver.solve(random.permutation(changes), [strength])[0],
    }
    arrays = AdapterArrays(
        arms,
        keys=np.unique(pairs.key[training]),
        groups=np.unique(pairs.group[training]),
        prompts=datasets.known_prompts(pairs, training),
    )

    scores = evaluation.score_held_out(pairs, test, arms)
    warnings = [*pairs.provenance.warnings, *scores.warnings]
    if isinstance(held_out, Integral) and scores.pairs != held_out:
        warnings.append(f"Whole groups came to {scores.pairs:,} pairs, not {held_out:,}.")
    if needed > bound:
        warnings.append(
            f"The bound of {bound:.3g} cut the fit, which needs {needed:.3g}. To allow so large a "
            f"change, fit again with a bound of {needed * 1.01:.3g} or more."
        )
    site = site.model_copy(update={"model": mounting.canonical_model_name(store, site.model)})
    card = AdapterCard(
        id=adapter_id(name, site, weights),
        name=name,
        made_at=datetime.now(UTC),
        site=site,
        loaded_from=pairs.provenance.loaded_from,
        multimodal=pairs.provenance.multimodal,
        chat=_is_chat(pairs),
        rank=len(weights.down),
        strength=strength,
        bound=bound,
        norm=_spectral_norm(weights),
        offset_norm=_offset_norm(weights),
        data=_content_hash(pairs),
        made_from=pairs.provenance.made_from,
        pairs=len(training),
        groups=len(arrays.groups),
        held_out=scores,
        warnings=warnings,
    )
    return save_adapter(store, card, arrays)


class ReducedRankSolver:
    """Minimises |changes - x M' - c|² + penalty |M|² over all M of a rank, with c free or zero.

    Ridge regression is least squares on a taller matrix, so the best M of a rank is the ridge
    solution, projected onto the leading directions of that taller fit. M's singular values are then
    cut off at `bound`, and c's length at `bound` times the median norm of x.
    """

    def __init__(self, x: Array, rank: int, bound: float, *, offset: bool) -> None:
        x = x.astype(np.float64)
        self.bound = bound
        self._rank, self._has_offset, self._input_norm = rank, offset, _median_norm(x)
        self._centre = x.mean(axis=0) if offset else np.zeros(x.shape[1])
        self._u, self._s, self._vt = np.linalg.svd(x - self._centre, full_matrices=False)

    def unbounded(self) -> Self:
        """Return a solver without the bound, which shares this one's decomposition."""
        solver = copy.copy(self)
        solver.bound = math.inf
        return solver

    def solve(self, changes: Array, strengths: list[float]) -> list[AdapterWeights]:
        """Solve once for each strength: a penalty in units of x's mean square singular value."""
        changes = changes.astype(np.float64)
        mean = changes.mean(axis=0) if self._has_offset else np.zeros(changes.shape[1])
        projected = self._u.T @ (changes - mean)
        scale = float(np.mean(self._s**2)) or 1.0
        return [self._solve(projected, mean, max(s * scale, _MIN_PENALTY)) for s in strengths]

    def _solve(self, projected: Array, mean: Array, penalty: float) -> AdapterWeights:
        s, bound = self._s[:, None], self.bound * _BOUND_MARGIN
        outputs = _leading_right_vectors(s / np.sqrt(s**2 + penalty) * projected, self._rank)
        inputs = (s / (s**2 + penalty) * (projected @ outputs)).T @ self._vt
        # Of all matrices within the bound, the nearest has the singular values cut off at it.
        rotation, gains, down = np.linalg.svd(inputs, full_matrices=False)
        up = outputs @ rotation * np.minimum(gains, bound)
        offset = mean - up @ (down @ self._centre)
        longest = bound * self._input_norm if bound < math.inf else math.inf
        if (length := np.linalg.norm(offset)) > longest:
            offset *= longest / length
        down, up, offset = (part.astype(np.float32) for part in (down, up, offset))
        return AdapterWeights(down, up, offset)


def _leading_right_vectors(matrix: Array, count: int) -> Array:
    """Return the leading right singular vectors as columns, by way of the smaller Gram matrix."""
    if len(matrix) >= matrix.shape[1]:
        return np.linalg.eigh(matrix.T @ matrix)[1][:, -count:]
    return np.linalg.qr(matrix.T @ np.linalg.eigh(matrix @ matrix.T)[1][:, -count:])[0]


def _split(
    pairs: Pairs, rows: Array, amount: float, random: np.random.Generator
) -> tuple[Array, Array]:
    """Split row indices into training and test, in whole groups.

    A test row whose input or prompt is also in training, as a template's tokens are, is dropped.
    """
    groups = random.permutation(np.unique(pairs.group[rows]))
    count = round(amount * len(groups))
    if amount >= 1:
        sizes = Counter(pairs.group[rows].tolist())
        count = int((np.cumsum([sizes[group] for group in groups]) <= amount).sum())
    count = min(max(count, 1), max(len(groups) - 2, 1))
    is_held_out = np.isin(pairs.group[rows], groups[:count])
    training, test = rows[~is_held_out], rows[is_held_out]
    for keys in (pairs.key, datasets.prompt_keys(pairs)):
        test = test[~np.isin(keys[test], keys[training])]
    if not len(test):
        raise InvalidInput(
            "Every X that was set aside is also in the training part, so nothing can be tested. "
            "Collect pairs with different inputs."
        )
    return training, test


def _best_strength(pairs: Pairs, solver: ReducedRankSolver, rows: Array, tuning: Array) -> float:
    """Fit on `rows` at each of _STRENGTHS, and return the one with the least error on `tuning`."""
    x, changes = pairs.x[tuning], evaluation.wanted_changes(pairs, tuning)
    fits = solver.solve(evaluation.wanted_changes(pairs, rows), _STRENGTHS)
    errors = [evaluation.squared_errors(weights, x, changes).sum() for weights in fits]
    return _STRENGTHS[np.argmin(errors)]


def _constant_change(changes: Array, input_width: int) -> AdapterWeights:
    """Return the `offset` control: the mean change, whatever the input."""
    return AdapterWeights(
        down=np.zeros((0, input_width), np.float32),
        up=np.zeros((changes.shape[1], 0), np.float32),
        offset=changes.mean(axis=0, dtype=np.float64).astype(np.float32),
    )


def _site_gain(pairs: Pairs, rows: Array) -> float:
    """Return how much the untouched model stretches its input at this place."""
    before, after = _median_norm(pairs.x[rows]), _median_norm(pairs.untouched[rows])
    return after / before if before and after else 1.0


def _needed_bound(weights: AdapterWeights, x: Array) -> float:
    """Return the least bound that would cut neither the matrix nor the offset."""
    return max(_spectral_norm(weights), _offset_norm(weights) / (_median_norm(x) or np.inf))


def _spectral_norm(weights: AdapterWeights) -> float:
    """Return the largest singular value of up @ down, without forming that matrix."""
    left, right = (np.linalg.qr(m.astype(np.float64)).R for m in (weights.up, weights.down.T))
    return float(np.linalg.norm(left @ right.T, 2))


def _offset_norm(weights: AdapterWeights) -> float:
    return float(np.linalg.norm(weights.offset.astype(np.float64)))


def _median_norm(rows: Array) -> float:
    return float(np.median(np.linalg.norm(rows.astype(np.float64, copy=False), axis=1)))


def _is_chat(pairs: Pairs) -> bool | None:
    """Return whether the prompts were chats. None unless there were prompts, all of one form."""
    forms = {isinstance(s["prompt"], list) for s in pairs.provenance.sources if "prompt" in s}
    return forms.pop() if len(forms) == 1 else None


def _content_hash(pairs: Pairs) -> str:
    return hashing.stream_hash(each.tobytes() for each in (pairs.x, pairs.y, pairs.untouched))


def _held_out_amount(value: object) -> float:
    if isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) < 2**63:
        return int(value)
    if isinstance(value, Real) and 0 < cast(float, value) < 1:
        return float(value)
    raise InvalidInput(
        f"{validation.quoted(value)} cannot be held out. Give a share between 0 and 1, or a whole "
        "number of pairs."
    )


def _positive(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InvalidInput(f"{name} must be above 0 and finite, not {validation.quoted(value)}.")
    return float(value)
