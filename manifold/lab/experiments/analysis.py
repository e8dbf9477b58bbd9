"""Turn an experiment's trials into effects and verdicts.

Applied, changed and specific are three questions, and each is answered by itself.

Prompts that share a source are no evidence about sources: any one direction favours a target or
not, on all of them alike. So the source is the unit of replication, wherever there are enough.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from manifold.lab import statistics
from manifold.lab.experiments import ratings
from manifold.lab.experiments.records import (
    BASELINES,
    CONTROLS,
    Arm,
    ArmSummary,
    Design,
    Effect,
    Experiment,
    ExperimentReport,
    FrozenPlan,
    Measure,
    Rater,
    Setting,
    SettingResult,
    Trial,
    Verdicts,
)
from manifold.schemas.tensors import Array
from manifold.validation import counted

_NEGLIGIBLE_KL = 0.01
_NEGLIGIBLE_LOGPROB = 0.1
_CEILING_HIT_RATE = 0.5
_REQUIRED_CONTROLS: tuple[Arm, ...] = ("unrelated", "random")
_HASHED_FIELDS = {"item", "arm", "setting", "draw", "text", "logprob", "kl", "logits_hash"}


class _TrialTable:
    """The verified trials as arrays, with a value for each item and NaN where it has none."""

    def __init__(
        self, plan_hash: str, trials: Sequence[Trial], mean_ratings: Mapping[str, float]
    ) -> None:
        self._controls = {trial.item: trial for trial in trials if trial.arm == "none"}
        self.items = list(self._controls)
        self._runs: defaultdict[tuple[int | None, Arm, str], list[Trial]] = defaultdict(list)
        for trial in trials:
            if trial.unverified is None:
                self._runs[trial.setting, trial.arm, trial.item].append(trial)
        self._readers: dict[str, Callable[[Trial], float | None]] = {
            "hit": lambda trial: trial.hit,
            "logprob": lambda trial: trial.logprob,
            "rating": lambda trial: (
                mean_ratings.get(ratings.reply_code(plan_hash, trial)) if mean_ratings else None
            ),
            "kl": lambda trial: trial.kl,
            "changed": self._has_changed,
        }

    def values(self, setting: int | None, arm: Arm, measure: str, draw: int | None = None) -> Array:
        """Return each item's measure. `random` is averaged over its seeds, unless given `draw`."""
        read, index, values = self._readers[measure], None if arm in BASELINES else setting, []
        for item in self._controls:
            runs = [
                run for run in self._runs.get((index, arm, item), ()) if draw in (None, run.draw)
            ]
            own = [value for value in map(read, runs) if value is not None]
            values.append(sum(own) / len(own) if own else np.nan)
        return np.array(values, np.float64)

    def summary(self, setting: int | None, arm: Arm) -> ArmSummary:
        present = {name: _drop_nan(self.values(setting, arm, name)) for name in self._readers}
        means = {name: float(own.mean()) if len(own) else None for name, own in present.items()}
        return ArmSummary(arm=arm, items=len(present["changed"]), **means)

    def repeats_exactly(self) -> bool:
        """Return whether every repeat gave the control's logits, bit for bit."""
        return all(
            control.logits_hash is not None
            and [run.logits_hash for run in self._runs.get((None, "repeat", item), ())]
            == [control.logits_hash]
            for item, control in self._controls.items()
        )

    def _has_changed(self, trial: Trial) -> bool:
        """Compare a trial with the control, or a prefix with its blank.

        Placeholders alone change a reply, which is no change by the source.
        """
        control, kl = self._controls[trial.item], trial.kl
        blanks = self._runs.get((trial.setting, "blank", trial.item))
        if blanks and trial.arm != "blank":
            control, kl = blanks[0], trial.kl_from_blank
        moved = abs((trial.logprob or 0) - (control.logprob or 0)) > _NEGLIGIBLE_LOGPROB
        return trial.text != control.text or (kl or 0) > _NEGLIGIBLE_KL or moved


def analyse(
    experiment: Experiment,
    plan: FrozenPlan,
    trials: list[Trial],
    mean_ratings: Mapping[str, float],
    raters: Sequence[Rater] = (),
) -> ExperimentReport:
    """Build the report from an experiment's trials, and the mean rating of each reply's code."""
    design, table = plan.design, _TrialTable(experiment.hash, trials, mean_ratings)
    effects, changed = _paired_effects(plan, table), _changed_by_setting(design, table)
    setting_results = []
    for index, setting in enumerate(design.settings):
        source_trials = [
            trial for trial in trials if (trial.setting, trial.arm) == (index, "source")
        ]
        why_not = _why_not_specific(design, effects[index], changed=changed[index])
        verdicts = Verdicts(
            applied=bool(source_trials)
            and all(trial.unverified is None for trial in source_trials),
            changed=changed[index],
            specific=why_not is None,
        )
        result = SettingResult(
            setting=setting,
            label=str(setting),
            rows=float(np.mean([each[index].rows for each in plan.sources])),
            verdicts=verdicts,
            why_not_specific=why_not,
            arms=[table.summary(index, arm) for arm in _mounted_arms(design, setting)],
            effects=effects[index],
        )
        setting_results.append(result)
    baselines = [table.summary(None, arm) for arm in BASELINES if arm in design.arms]
    replies = {(trial.item, trial.text) for trial in trials if trial.unverified is None}
    warnings = [
        *_warnings(experiment, design, table, baselines),
        *_rater_warnings(raters, len(replies)),
    ]
    warnings += dict.fromkeys(warning for trial in trials for warning in trial.warnings)
    results = json.dumps(
        [trial.model_dump(include=_HASHED_FIELDS) for trial in trials], sort_keys=True
    )
    return ExperimentReport(
        experiment=experiment,
        model=plan.model,
        versions=plan.versions,
        measure=design.measure,
        level=design.level,
        verdicts=Verdicts(
            applied=all(each.verdicts.applied for each in setting_results),
            changed=any(each.verdicts.changed for each in setting_results),
            specific=any(each.verdicts.specific for each in setting_results),
        ),
        baselines=baselines,
        settings=setting_results,
        raters=list(raters),
        limits=plan.limits,
        warnings=warnings,
        unverified=[trial for trial in trials if trial.unverified is not None],
        results_hash=hashlib.sha256(results.encode()).hexdigest(),
        runs=trials,
    )


def power_limits(design: Design, units: Sequence[str]) -> Iterator[str]:
    """Yield the reasons why nothing could come out specific, whatever the model does."""
    if design.measure is None:
        return
    needed = math.ceil(len(design.settings) / design.level) - 1
    if 0.5 ** len(units) > design.level:
        yield f"With {counted(len(units), 'item')}, no effect can reach the level {design.level:g}."
    elif _has_few_sources(design, units) and design.random_seeds < needed:
        yield (
            f"The items share {counted(len(set(units)), 'source')}, which must then outrank random "
            f"ones. Nothing can be called specific until random_seeds is {needed:,} or more."
        )


def _mounted_arms(design: Design, setting: Setting) -> list[Arm]:
    arms: list[Arm] = ["source", *CONTROLS, "blank"]
    return [a for a in arms if a in design.arms and (a != "blank" or setting.positions == "prefix")]


def _changed_by_setting(design: Design, table: _TrialTable) -> list[bool]:
    """Decide for each setting whether the source changed the output.

    Where a repeat changes no bit, one changed item is proof. Otherwise it takes a test.
    """
    moved = [table.values(index, "source", "changed") for index in range(len(design.settings))]
    if table.repeats_exactly():
        return [bool(_drop_nan(own).any()) for own in moved]
    noise = table.values(None, "repeat", "changed") if "repeat" in design.arms else 0
    p_values = statistics.sign_flip_p_values(np.column_stack([own - noise for own in moved]))
    return [bool(p_value <= design.level) for p_value in p_values]


def _why_not_specific(design: Design, effects: list[Effect], *, changed: bool) -> str | None:
    if design.measure is None:
        return "There is no measure."
    by_arm = {effect.against: effect for effect in effects}
    needed = [arm for arm in ("none", *CONTROLS) if arm in (*design.arms, *_REQUIRED_CONTROLS)]
    if missing := [arm for arm in needed if arm not in by_arm]:
        return f"It could not be compared with: {', '.join(missing)}."
    if unbeaten := [arm for arm in needed if by_arm[arm].p_value > design.level]:
        return f"It did not beat: {', '.join(unbeaten)}."
    return None if changed else "Its effect is too small to count as a change."


def _paired_effects(plan: FrozenPlan, table: _TrialTable) -> list[list[Effect]]:
    """Compare the source with each other arm, by setting. They are all one family of tests."""
    design = plan.design
    effects: list[list[Effect]] = [[] for _ in design.settings]
    if (measure := design.measure) is None:
        return effects
    by_item = {
        (index, arm): table.values(index, "source", measure) - table.values(index, arm, measure)
        for index in range(len(design.settings))
        for arm in ("none", *CONTROLS)
        if arm in design.arms
    }
    differences, few_sources = (
        np.column_stack(list(by_item.values())),
        _has_few_sources(design, plan.units),
    )
    if not few_sources:
        unit_of = dict(zip((item.id for item in design.items), plan.units, strict=True))
        differences = _mean_by_unit(differences, [unit_of[item] for item in table.items])
    tests = zip(
        by_item.items(), differences.T, statistics.sign_flip_p_values(differences), strict=True
    )
    for ((index, arm), items), column, p_value in tests:
        if not len(paired := _drop_nan(column)):
            continue
        if few_sources and arm == "random":
            p_value = max(p_value, _rank_p_value(design, table, index, measure))
        low, high = statistics.bootstrap_interval(paired, design.level) or (None, None)
        effect = Effect(
            against=arm,
            items=len(_drop_nan(items)),
            mean=paired.mean(),
            low=low,
            high=high,
            p_value=p_value,
            wrong_way=(_drop_nan(items) < 0).mean(),
        )
        effects[index].append(effect)
    return effects


def _has_few_sources(design: Design, units: Sequence[str]) -> bool:
    """Return whether a sign-flip test over the distinct sources could never reach the level."""
    return 0.5 ** len(set(units)) > design.level


def _mean_by_unit(differences: Array, units: Sequence[str]) -> Array:
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    sums, counts = np.zeros((2, len(numbers), differences.shape[1]))
    np.add.at(sums, rows := [numbers[unit] for unit in units], np.nan_to_num(differences))
    np.add.at(counts, rows, ~np.isnan(differences))
    return np.asarray(sums / np.where(counts, counts, np.nan))


def _rank_p_value(design: Design, table: _TrialTable, index: int, measure: Measure) -> float:
    """Return the chance of so high a rank if the source were one more random draw.

    It is multiplied by the number of settings, as Bonferroni's correction.
    """
    source, unbeaten = table.values(index, "source", measure), 0
    for draw in range(design.random_seeds):
        lead = _drop_nan(source - table.values(index, "random", measure, draw))
        unbeaten += lead.sum() <= 0
    return float(min(1, len(design.settings) * (1 + unbeaten) / (1 + design.random_seeds)))


def _warnings(
    experiment: Experiment, design: Design, table: _TrialTable, baselines: list[ArmSummary]
) -> Iterator[str]:
    by_arm, items = {each.arm: each for each in baselines}, experiment.items_done
    if items < experiment.items:
        yield (
            f"Only {items:,} of {experiment.items:,} items are done, and the level holds only for "
            "the whole. Run the file again."
        )
    if (hit := by_arm["none"].hit) is not None and hit >= _CEILING_HIT_RATE:
        yield (
            f"Ceiling: with no State, the model already gives the target on {hit:.0%} of the "
            "items, which leaves a mount little to show."
        )
    if "text" in by_arm and (hit := by_arm["text"].hit) is not None and hit < _CEILING_HIT_RATE:
        yield f"Even the explicit text gives the target on only {hit:.0%} of the items."
    if "repeat" in by_arm and (noise := by_arm["repeat"].changed):
        yield f"The engine is noisy: a repeat with no State differed on {noise:.0%} of the items."
    if design.measure == "rating" and np.isnan(table.values(None, "none", "rating")).any():
        yield "Some replies are not rated. Use `manifold experiment blind`, and then `rate`."


def _rater_warnings(raters: Sequence[Rater], replies: int) -> Iterator[str]:
    for rater in raters:
        if rater.changed:
            yield (
                f"{rater.name} changed {counted(rater.changed, 'rating')} after giving them, when "
                "the report could be seen. They may not be blind."
            )
        if rater.ratings < replies:
            yield f"{rater.name} rated only {rater.ratings:,} of the {replies:,} replies."


def _drop_nan(values: Array) -> Array:
    return np.asarray(values[~np.isnan(values)])
