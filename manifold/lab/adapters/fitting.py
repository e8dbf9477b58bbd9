"""From pairs to a kept adapter. Nothing about it is chosen on the held-out part."""

import math
from collections import Counter
from datetime import UTC, datetime
from numbers import Integral, Real
from typing import cast

import numpy as np

from manifold import validation
from manifold.errors import InvalidInput
from manifold.lab.adapters import datasets, judging, keeping, solving
from manifold.lab.adapters.records import Pairs
from manifold.lab.local import storage_of
from manifold.runs import mounting
from manifold.schemas import names
from manifold.schemas.adapters import Adapter, AdapterArm, AdapterCard, AdapterWeights
from manifold.schemas.tensors import Array
from manifold.store import Store

_RIDGES = [1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3]
_FEWEST_GROUPS = 5
_TUNING_SHARE = 0.25


def fit(
    store: Store,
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
    """Fit a change of low rank that takes the model's outputs towards Y, and keep it.

    `bound` caps its largest singular value. By default that is how much the place itself
    stretches its input, which is 1 in the residual stream. The ridge's `strength` is by default
    tuned within the training part. Only a residual adapter can have an offset, and it has one by
    default. `held_out` is a share of the groups, or a number of pairs.
    """
    name, site = names.valid_name(name), datasets.checked(pairs).provenance.site
    storage_of(store).artifacts.valid_name("adapter", name)
    if offset and site.module:
        raise InvalidInput(
            "A LoRA has no offset, so a projection's adapter has none. Leave it out."
        )
    random = np.random.default_rng(validation.whole_number(seed, "The seed", 0, 2**63 - 1))
    if (groups := len(np.unique(pairs.group))) < _FEWEST_GROUPS:
        raise InvalidInput(
            f"The pairs are from {validation.counted(groups, 'independent group')} of conversations "
            f"or prompts, and a held-out test needs {_FEWEST_GROUPS}. Collect more."
        )
    training, testing = _split(pairs, np.arange(len(pairs)), _amount(held_out), random)
    x, wanted = pairs.x[training], judging.changes(pairs, training)
    rank = validation.whole_number(
        rank, "For these pairs, the rank", 1, min(*x.shape, wanted.shape[1])
    )
    bound = _gain(pairs, training) if bound is None else _positive(bound, "The bound")
    has_offset = site.module is None if offset is None else bool(offset)

    def solver(rows: Array) -> solving.Solver:
        return solving.Solver(pairs.x[rows], rank, bound, offset=has_offset)

    if strength is None:
        inner, tuning = _split(pairs, training, _TUNING_SHARE, random)
        strength = _best_ridge(pairs, trial := solver(inner), inner, tuning)
        # Tuning may meet the bound by a stronger ridge, which would hide that it binds.
        free_strength = _best_ridge(pairs, trial.unbounded(), inner, tuning)
    else:
        strength = free_strength = _positive(strength, "The strength")
    whole = solver(training)
    needed = solving.least_bound(whole.unbounded().solve(wanted, [free_strength])[0], x)
    arms: dict[AdapterArm, AdapterWeights] = {
        "adapter": whole.solve(wanted, [strength])[0],
        "offset": solving.constant(wanted, x.shape[1]),
        "shuffled": whole.solve(random.permutation(wanted), [strength])[0],
    }
    labels = (pairs.key, pairs.group, datasets.prompt_numbers(pairs))
    kept = keeping.Kept(arms, *(np.unique(each[training]) for each in labels))
    found = judging.held_out(pairs, testing, arms)
    warnings = [*pairs.provenance.warnings, *judging.doubts(found)]
    if isinstance(held_out, Integral) and found.pairs != held_out:
        warnings.append(f"Whole groups came to {found.pairs:,} pairs, not {held_out:,}.")
    if needed > bound:
        warnings.append(
            f"The bound of {bound:.3g} cut the fit, which needs {needed:.3g}. To allow so large a "
            f"change, fit again with a bound of {needed * 1.01:.3g} or more."
        )
    site = site.model_copy(update={"model": mounting.canonical_model_name(store, site.model)})
    card = AdapterCard(
        id=keeping.id_of(name, site, arms["adapter"]),
        name=name,
        made_at=datetime.now(UTC),
        site=site,
        loaded_from=pairs.provenance.loaded_from,
        chat=datasets.is_chat(pairs),
        rank=len(arms["adapter"].down),
        strength=strength,
        bound=bound,
        norm=solving.norm(arms["adapter"]),
        offset_norm=float(np.linalg.norm(arms["adapter"].offset.astype(np.float64))),
        data=datasets.hash_of(pairs),
        made_from=pairs.provenance.made_from,
        pairs=len(training),
        groups=len(kept.groups),
        held_out=found,
        warnings=warnings,
    )
    return keeping.put(store, card, kept)


def _split(
    pairs: Pairs, rows: Array, amount: float, random: np.random.Generator
) -> tuple[Array, Array]:
    """Whole groups go to one side. An input that both have, as of a template, is not scored."""
    groups = random.permutation(np.unique(pairs.group[rows]))
    count = round(amount * len(groups))
    if amount >= 1:
        sizes = Counter(pairs.group[rows].tolist())
        count = int((np.cumsum([sizes[group] for group in groups]) <= amount).sum())
    count = min(max(count, 1), max(len(groups) - 2, 1))
    is_aside = np.isin(pairs.group[rows], groups[:count])
    training, aside = rows[~is_aside], rows[is_aside]
    unseen = aside
    for labels in (pairs.key, datasets.prompt_numbers(pairs)):
        unseen = unseen[~np.isin(labels[unseen], labels[training])]
    if not len(unseen):
        raise InvalidInput(
            "Every X that was set aside is also in the training part, so nothing can be tested. "
            "Collect pairs with different inputs."
        )
    return training, unseen


def _best_ridge(pairs: Pairs, solver: solving.Solver, rows: Array, tuning: Array) -> float:
    x, wanted = pairs.x[tuning], judging.changes(pairs, tuning)
    tried = solver.solve(judging.changes(pairs, rows), _RIDGES)
    return _RIDGES[np.argmin([judging.squared_errors(each, x, wanted).sum() for each in tried])]


def _gain(pairs: Pairs, rows: Array) -> float:
    given, made = solving.typical_norm(pairs.x[rows]), solving.typical_norm(pairs.untouched[rows])
    return made / given if given and made else 1.0


def _amount(asked: object) -> float:
    if isinstance(asked, Integral) and not isinstance(asked, bool) and 1 <= int(asked) < 2**63:
        return int(asked)
    if isinstance(asked, Real) and 0 < cast(float, asked) < 1:
        return float(asked)
    raise InvalidInput(
        f"{validation.quoted(asked)} cannot be held out. Give a share between 0 and 1, or a whole "
        "number of pairs."
    )


def _positive(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InvalidInput(f"{what} must be above 0 and finite, not {validation.quoted(value)}.")
    return float(value)
