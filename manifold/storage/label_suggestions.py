"""Suggest how a filter that is being typed may go on, from the labels that States have."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from manifold import limits, validation
from manifold.schemas import metadata, where
from manifold.schemas.metadata import Value
from manifold.schemas.responses import FilterSuggestions, SuggestedTerm
from manifold.schemas.tensors import Array
from manifold.storage import filtering
from manifold.storage.catalog.label_columns import KINDS, Column
from manifold.storage.storage import Storage

_VALUES_SHOWN = 12

_Ranks = list[tuple[Column, Array]]
"""Each space's column for a key, with the ranks of those States that are to be counted."""


def suggest(
    storage: Storage, spaces: Sequence[int] | None, text: str, applied: where.Where
) -> FilterSuggestions:
    """Return the keys that contain `text`, or after `KEY=` the commonest values that do the rest.

    A key with many numbers gets bounds at its quartiles. Counts are among the States that fit the
    `applied` filter on the other keys. Call it inside a catalog read.
    """
    key, sign, rest = where.split_term(validation.text(text, "The text"))
    rows = storage.models.space_rows(spaces)
    if not sign:
        known = {each for row in rows for each in storage.label_columns.keys(row)}
        found = [k for k in known if key.casefold() in k.casefold() and not metadata.is_reserved(k)]
        keys = sorted(found, key=lambda each: (each.casefold(), each))
        shown = {
            each: f"{each}=" if where.write_term(each, "=", 0) else None
            for each in keys[: limits.METADATA_KEYS]
        }
        return FilterSuggestions(keys=shown, omitted=len(keys) - len(shown))

    others = [condition for condition in where.parse(applied) if condition.key != key]
    among = filtering.seqs(storage, others, spaces)
    ranks = [
        (column, column.ranks if among is None else column.ranks[np.isin(column.seqs, among)])
        for column in filtering.columns(storage, where.Condition(key, None, []), rows)
    ]
    counts = _count_values(ranks)
    numbers = sorted((value, n) for (kind, value), n in counts.items() if kind == "numbers")
    terms: list[str | None] = []
    if sign != "=" or (len(numbers) > _VALUES_SHOWN and not rest):
        terms += _quartile_terms(key, sign, numbers)
        counts = Counter({of: n for of, n in counts.items() if sign == "=" and of[0] != "numbers"})
    part = rest.strip('"').casefold()
    fitting = [of for of in counts if part in metadata.as_text(of[1]).casefold()]
    commonest = heapq.nsmallest(_VALUES_SHOWN, fitting, key=lambda of: (-counts[of], of))
    values = [term for _, value in commonest if (term := where.write_term(key, "=", value))]
    return FilterSuggestions(
        terms=[_counted(term, ranks) for term in dict.fromkeys([*terms, *values]) if term],
        omitted=len(fitting) - len(values),
        range=(str(numbers[0][0]), str(numbers[-1][0])) if terms else None,
    )


def _count_values(ranks: _Ranks) -> Counter[tuple[str, Value]]:
    """Count States by the kind and the value of their label, since True is not 1."""
    counts: Counter[tuple[str, Value]] = Counter()
    for column, own in ranks:
        values = [value for listed in column.values.values() for value in listed]
        for value, count in zip(values, np.bincount(own).tolist(), strict=False):
            if count:
                counts[KINDS[type(value)], value] += count
    return counts


def _quartile_terms(
    key: str, sign: str, numbers: Sequence[tuple[Value, int]]
) -> Iterator[str | None]:
    """Yield bounds with this sign, or for `=` those of the low and the high quarter and half."""
    if not numbers:
        return
    below = np.cumsum([count for _, count in numbers])
    quartiles = [numbers[i][0] for i in np.searchsorted(below, below[-1] * np.r_[1:4] / 4)]
    # Round to the fewest digits that keep them apart.
    for digits in range(2, 18):
        rounded = [float(f"{q:.{digits}g}") if isinstance(q, float) else q for q in quartiles]
        if len(set(rounded)) == len(set(quartiles)):
            break
    low, median, high = rounded
    ends = [("<", low), ("<", median), (">=", median), (">=", high)]
    for own, bound in ends if sign == "=" else [(sign, each) for each in rounded]:
        yield where.write_term(key, own, bound)


def _counted(term: str, ranks: _Ranks) -> SuggestedTerm:
    (condition,) = where.parse(term)
    states = sum(np.count_nonzero(column.meets(condition, own)) for column, own in ranks)
    return SuggestedTerm(term=term, states=int(states))
