"""From runs to verdicts. Applied, changed and specific are three questions, answered apart."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from manifold.lab import statistics
from manifold.lab.experiments import ratings
from manifold.lab.experiments.records import (
    ArmSummary,
    Effect,
    ExperimentReport,
    SettingResult,
    Verdicts,
)
from manifold.schemas.experiments import (
    BASELINES,
    CONTROLS,
    Arm,
    Design,
    Experiment,
    FrozenPlan,
    Measure,
    Rater,
    Setting,
    Trial,
)
from manifold.schemas.tensors import Array
from manifold.validation import counted

# MERGED: The verified runs as numbers: a value for each item, or NaN where it has none.


NEGLIGIBLE_KL = 0.01
NEGLIGIBLE_LOGPROB = 0.1


class TrialTable:
    def __init__(self, digest: str, trials: Sequence[Trial], rated: Mapping[str, float]) -> None:
        self._controls = {trial.item: trial for trial in trials if trial.arm == "none"}
        self.items = list(self._controls)
        self._runs: defaultdict[tuple[int | None, Arm, str], list[Trial]] = defaultdict(list)
        for trial in trials:
            if trial.unverified is None:
                self._runs[trial.setting, trial.arm, trial.item].append(trial)
        self._readers: dict[str, Callable[[Trial], float | None]] = {
            "hit": lambda trial: trial.hit,
            "logprob": lambda trial: trial.logprob,
            "rating": lambda trial: rated.get(ratings.code(digest, trial)) if rated else None,
            "kl": lambda trial: trial.kl,
            "changed": self._has_changed,
        }

    def values(self, setting: int | None, arm: Arm, measure: str, draw: int | None = None) -> Array:
        """`random` gives its mean over the seeds, unless one `draw` is asked for."""
        read, place, values = self._readers[measure], None if arm in BASELINES else setting, []
        for item in self._controls:
            runs = [
                run for run in self._runs.get((place, arm, item), ()) if draw in (None, run.draw)
            ]
            own = [value for value in map(read, runs) if value is not None]
            values.append(sum(own) / len(own) if own else np.nan)
        return np.array(values, np.float64)

    def summary(self, setting: int | None, arm: Arm) -> ArmSummary:
        present = {name: drop_nan(self.values(setting, arm, name)) for name in self._readers}
        means = {name: float(own.mean()) if len(own) else None for name, own in present.items()}
        return ArmSummary(arm=arm, items=len(present["changed"]), **means)

    def repeats_exactly(self) -> bool:
        """Whether every repeat gave the control's logits, bit for bit."""
        return all(
            control.logits_hash is not None
            and [run.logits_hash for run in self._runs.get((None, "repeat", item), ())]
            == [control.logits_hash]
            for item, control in self._controls.items()
        )

    def _has_changed(self, trial: Trial) -> bool:
        """Placeholders alone change a reply, so a prefix is held against them."""
        control, kl = self._controls[trial.item], trial.kl
        blanks = self._runs.get((trial.setting, "blank", trial.item))
        if blanks and trial.arm != "blank":
            control, kl = blanks[0], trial.kl_from_blank
        moved = abs((trial.logprob or 0) - (control.logprob or 0)) > NEGLIGIBLE_LOGPROB
        return trial.text != control.text or (kl or 0) > NEGLIGIBLE_KL or moved


def drop_nan(values: Array) -> Array:
    return np.asarray(values[~np.isnan(values)])


# MERGED: The source against each other arm.
# MERGED:
# MERGED: Prompts that share a source are no evidence about sources: any one direction favours a target or
# MERGED: not, on all of them alike. So what is replicated is the source, wherever there are enough of them.


def paired_effects(plan: FrozenPlan, table: TrialTable) -> list[list[Effect]]:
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
    tests = zip(
        by_item.items(), differences.T, statistics.sign_flip_p_values(differences), strict=True
    )
    for ((place, arm), items), column, p_value in tests:
        if not len(paired := drop_nan(column)):
            continue
        if are_few and arm == "random":
            p_value = max(p_value, _rank_among_draws(design, table, place, measure))
        low, high = statistics.bootstrap_interval(paired, design.level) or (None, None)
        effect = Effect(
            against=arm,
            items=len(drop_nan(items)),
            mean=paired.mean(),
            low=low,
            high=high,
            p_value=p_value,
            wrong_way=(drop_nan(items) < 0).mean(),
        )
        found[place].append(effect)
    return found


def power_limits(design: Design, units: Sequence[str]) -> Iterator[str]:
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


def _rank_among_draws(design: Design, table: TrialTable, place: int, measure: Measure) -> float:
    """The chance of so high a rank if the source were one more draw, times the settings."""
    source, unbeaten = table.values(place, "source", measure), 0
    for draw in range(design.random_seeds):
        lead = drop_nan(source - table.values(place, "random", measure, draw))
        unbeaten += lead.sum() <= 0
    return float(min(1, len(design.settings) * (1 + unbeaten) / (1 + design.random_seeds)))


_CEILING = 0.5
_NEEDED: tuple[Arm, ...] = ("unrelated", "random")
_RESULTS = {"item", "arm", "setting", "draw", "text", "logprob", "kl", "logits_hash"}


def analyse(
    experiment: Experiment,
    plan: FrozenPlan,
    trials: list[Trial],
    rated: Mapping[str, float],
    raters: Sequence[Rater] = (),
) -> ExperimentReport:
    design, table = plan.design, TrialTable(experiment.hash, trials, rated)
    effects, changed = paired_effects(plan, table), _changed(design, table)
    outcomes = []
    for place, setting in enumerate(design.settings):
        own = [trial for trial in trials if (trial.setting, trial.arm) == (place, "source")]
        doubt = _why_not_specific(design, effects[place], changed=changed[place])
        verdicts = Verdicts(
            applied=bool(own) and all(trial.unverified is None for trial in own),
            changed=changed[place],
            specific=doubt is None,
        )
        outcome = SettingResult(
            setting=setting,
            label=str(setting),
            rows=float(np.mean([each[place].rows for each in plan.sources])),
            verdicts=verdicts,
            why_not_specific=doubt,
            arms=[table.summary(place, arm) for arm in _mounted(design, setting)],
            effects=effects[place],
        )
        outcomes.append(outcome)
    baselines = [table.summary(None, arm) for arm in BASELINES if arm in design.arms]
    replies = {(trial.item, trial.text) for trial in trials if trial.unverified is None}
    warnings = [*_warnings(experiment, design, table, baselines), *_of_raters(raters, len(replies))]
    warnings += dict.fromkeys(warning for trial in trials for warning in trial.warnings)
    results = json.dumps([trial.model_dump(include=_RESULTS) for trial in trials], sort_keys=True)
    return ExperimentReport(
        experiment=experiment,
        model=plan.model,
        versions=plan.versions,
        measure=design.measure,
        level=design.level,
        verdicts=Verdicts(
            applied=all(each.verdicts.applied for each in outcomes),
            changed=any(each.verdicts.changed for each in outcomes),
            specific=any(each.verdicts.specific for each in outcomes),
        ),
        baselines=baselines,
        settings=outcomes,
        raters=list(raters),
        limits=plan.limits,
        warnings=warnings,
        unverified=[trial for trial in trials if trial.unverified is not None],
        results_hash=hashlib.sha256(results.encode()).hexdigest(),
        runs=trials,
    )


def _mounted(design: Design, setting: Setting) -> list[Arm]:
    arms: list[Arm] = ["source", *CONTROLS, "blank"]
    return [a for a in arms if a in design.arms and (a != "blank" or setting.positions == "prefix")]


def _changed(design: Design, table: TrialTable) -> list[bool]:
    """Where a repeat changes no bit, one changed item is proof. Otherwise it takes a test."""
    moved = [table.values(place, "source", "changed") for place in range(len(design.settings))]
    if table.repeats_exactly():
        return [bool(drop_nan(own).any()) for own in moved]
    noise = table.values(None, "repeat", "changed") if "repeat" in design.arms else 0
    p_values = statistics.sign_flip_p_values(np.column_stack([own - noise for own in moved]))
    return [bool(p_value <= design.level) for p_value in p_values]


def _why_not_specific(design: Design, effects: list[Effect], *, changed: bool) -> str | None:
    if design.measure is None:
        return "There is no measure."
    by_arm = {effect.against: effect for effect in effects}
    needed = [arm for arm in ("none", *CONTROLS) if arm in (*design.arms, *_NEEDED)]
    if missing := [arm for arm in needed if arm not in by_arm]:
        return f"It could not be compared with: {', '.join(missing)}."
    if unbeaten := [arm for arm in needed if by_arm[arm].p_value > design.level]:
        return f"It did not beat: {', '.join(unbeaten)}."
    return None if changed else "Its effect is too small to count as a change."


def _warnings(
    experiment: Experiment, design: Design, table: TrialTable, baselines: list[ArmSummary]
) -> Iterator[str]:
    by_arm, items = {each.arm: each for each in baselines}, experiment.items_done
    if items < experiment.items:
        yield (
            f"Only {items:,} of {experiment.items:,} items are done, and the level holds only for "
            "the whole. Run the file again."
        )
    if (hit := by_arm["none"].hit) is not None and hit >= _CEILING:
        yield (
            f"Ceiling: with no State, the model already gives the target on {hit:.0%} of the "
            "items, which leaves a mount little to show."
        )
    if "text" in by_arm and (hit := by_arm["text"].hit) is not None and hit < _CEILING:
        yield f"Even the explicit text gives the target on only {hit:.0%} of the items."
    if "repeat" in by_arm and (noise := by_arm["repeat"].changed):
        yield f"The engine is noisy: a repeat with no State differed on {noise:.0%} of the items."
    if design.measure == "rating" and np.isnan(table.values(None, "none", "rating")).any():
        yield "Some replies are not rated. Use `manifold experiment blind`, and then `rate`."


def _of_raters(raters: Sequence[Rater], replies: int) -> Iterator[str]:
    for rater in raters:
        if rater.changed:
            yield (
                f"{rater.name} changed {counted(rater.changed, 'rating')} after giving them, when "
                "the report could be seen. They may not be blind."
            )
        if rater.ratings < replies:
            yield f"{rater.name} rated only {rater.ratings:,} of the {replies:,} replies."
