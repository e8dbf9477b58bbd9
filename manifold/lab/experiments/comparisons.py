"""The source against each other arm.

Prompts that share a source are no evidence about sources: any one direction favours a target or
not, on all of them alike. So what is replicated is the source, wherever there are enough of them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from manifold.lab import statistics
from manifold.lab.experiments.table import Table, present_in
from manifold.schemas.checks import counted
from manifold.schemas.experiments import CONTROLS, Design, Frozen, Measure
from manifold.schemas.findings import Effect
from manifold.schemas.tensors import Array


def effects(plan: Frozen, table: Table) -> list[list[Effect]]:
    """By setting. Every comparison of the sweep is in one family of tests."""
    design = plan.design
    found: list[list[Effect]] = [[] for _ in design.settings]
    if (measure := design.measure) is None:
        return found
    by_item = {
        (place, arm): table.values(place, "source", measure) - table.values(place, arm, measure)
        for place in range(len(design.settings))
        for arm in ("none", *CONTROLS)
        if arm in design.arms
    }
    differences, are_few = np.column_stack(list(by_item.values())), _are_few(design, plan.units)
    if not are_few:
        unit_of = dict(zip((item.id for item in design.items), plan.units, strict=True))
        differences = _by_unit(differences, [unit_of[item] for item in table.items])
    tests = zip(by_item.items(), differences.T, statistics.p_values(differences), strict=True)
    for ((place, arm), items), column, p_value in tests:
        if not len(paired := present_in(column)):
            continue
        if are_few and arm == "random":
            p_value = max(p_value, _rank_among_draws(design, table, place, measure))
        low, high = statistics.interval(paired, design.level) or (None, None)
        effect = Effect(
            against=arm,
            items=len(present_in(items)),
            mean=paired.mean(),
            low=low,
            high=high,
            p_value=p_value,
            wrong_way=(present_in(items) < 0).mean(),
        )
        found[place].append(effect)
    return found


def shortfalls(design: Design, units: Sequence[str]) -> Iterator[str]:
    """Why nothing could come out specific, whatever the model does."""
    if design.measure is None:
        return
    needed = math.ceil(len(design.settings) / design.level) - 1
    if 0.5 ** len(units) > design.level:
        yield f"With {counted(len(units), 'item')}, no effect can reach the level {design.level:g}."
    elif _are_few(design, units) and design.random_seeds < needed:
        yield (
            f"The items share {counted(len(set(units)), 'source')}, which must then outrank random "
            f"ones. Nothing can be called specific until random_seeds is {needed:,} or more."
        )


def _are_few(design: Design, units: Sequence[str]) -> bool:
    return 0.5 ** len(set(units)) > design.level


def _by_unit(differences: Array, units: Sequence[str]) -> Array:
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    sums, counts = np.zeros((2, len(numbers), differences.shape[1]))
    np.add.at(sums, rows := [numbers[unit] for unit in units], np.nan_to_num(differences))
    np.add.at(counts, rows, ~np.isnan(differences))
    return np.asarray(sums / np.where(counts, counts, np.nan))


def _rank_among_draws(design: Design, table: Table, place: int, measure: Measure) -> float:
    """The chance of so high a rank if the source were one more draw, times the settings."""
    source, unbeaten = table.values(place, "source", measure), 0
    for draw in range(design.random_seeds):
        lead = present_in(source - table.values(place, "random", measure, draw))
        unbeaten += lead.sum() <= 0
    return float(min(1, len(design.settings) * (1 + unbeaten) / (1 + design.random_seeds)))
