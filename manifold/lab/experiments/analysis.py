"""Turn an experiment's trials into effects and verdicts.

Applied, changed and specific are three questions, and each is answered by itself.

Prompts that share a source are no evidence about sources: any one direction favours a target or
not, on all of them alike. So the source is the unit of replication, wherever there are enough.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from manifold.lab import statistics
from manifold.lab.experiments import findings, ratings
from manifold.lab.experiments.findings import ArmComparison, Change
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
from manifold.schemas.findings import Finding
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
    comparisons, changes = _comparisons(plan, table), _changes(design, table)
    source_trials = [trial for trial in trials if trial.arm == "source"]
    setting_results = []
    for index, setting in enumerate(design.settings):
        applied = findings.applied([trial for trial in source_trials if trial.setting == index])
        changed = findings.changed(experiment, design, changes[index])
        specific, controls = findings.specific(
            experiment, design, plan.units, comparisons[index], changed
        )
        result = SettingResult(
            setting=setting,
            label=str(setting),
            rows=float(np.mean([each[index].rows for each in plan.sources])),
            verdicts=_verdicts([applied, changed, specific]),
            findings=[applied, changed, specific],
            controls=controls,
            why_not_specific=None if specific.answer == "shown" else specific.reason,
            arms=[table.summary(index, arm) for arm in _mounted_arms(design, setting)],
            effects=[each.effect for each in comparisons[index] if each.effect],
        )
        setting_results.append(result)
    _, *by_question = zip(*(each.findings for each in setting_results), strict=True)
    overall = [findings.applied(source_trials), *map(findings.at_any_setting, by_question)]
    baselines = [table.summary(None, arm) for arm in BASELINES if arm in design.arms]
    replies = {(trial.item, trial.text) for trial in trials if trial.unverified is None}
    warnings = [
        *_warnings(experiment, design, table, baselines),
        *_rater_warnings(raters, len(replies)),
    ]
    warnings += dict.fromkeys(warning for trial in trials for warning in trial.warnings)
    warnings += _scope_warnings(plan, _verdicts(overall))
    results = json.dumps(
        [trial.model_dump(include=_HASHED_FIELDS) for trial in trials], sort_keys=True
    )
    return ExperimentReport(
        experiment=experiment,
        model=plan.model,
        versions=plan.versions,
        measure=design.measure,
        level=design.level,
        verdicts=_verdicts(overall),
        findings=overall,
        baselines=baselines,
        settings=setting_results,
        raters=list(raters),
        limits=plan.limits,
        warnings=warnings,
        unverified=[trial for trial in trials if trial.unverified is not None],
        results_hash=hashlib.sha256(results.encode()).hexdigest(),
        runs=trials,
    )


def _verdicts(answered: Sequence[Finding]) -> Verdicts:
    return Verdicts(**{finding.topic: finding.answer == "shown" for finding in answered})


def _mounted_arms(design: Design, setting: Setting) -> list[Arm]:
    arms: list[Arm] = ["source", *CONTROLS, "blank"]
    return [a for a in arms if a in design.arms and (a != "blank" or setting.positions == "prefix")]


def _changes(design: Design, table: _TrialTable) -> list[Change]:
    """Count the items whose output the source changed, by setting.

    Where a repeat changes no bit, one changed item is proof. Otherwise it takes a test.
    """
    moved = [table.values(index, "source", "changed") for index in range(len(design.settings))]
    p_values = [None] * len(moved)
    if not table.repeats_exactly():
        noise = table.values(None, "repeat", "changed") if "repeat" in design.arms else 0
        beyond_noise = np.column_stack([own - noise for own in moved])
        p_values = statistics.sign_flip_p_values(beyond_noise).tolist()
    return [
        Change(int(own.sum()), len(own), p_value)
        for own, p_value in zip(map(_drop_nan, moved), p_values, strict=True)
    ]


def _comparisons(plan: FrozenPlan, table: _TrialTable) -> list[list[ArmComparison]]:
    """Compare the source with each other arm, by setting. They are all one family of tests."""
    design = plan.design
    comparisons: list[list[ArmComparison]] = [[] for _ in design.settings]
    if (measure := design.measure) is None:
        return comparisons
    arms = [arm for arm in ("none", *CONTROLS) if arm in (*design.arms, *_REQUIRED_CONTROLS)]
    places = [(index, arm) for index in range(len(design.settings)) for arm in arms]
    sources = np.column_stack([table.values(index, "source", measure) for index, _ in places])
    others = np.column_stack([table.values(index, arm, measure) for index, arm in places])
    differences = by_item = sources - others
    room = np.where(np.isnan(by_item), np.nan, 1 - others if measure == "hit" else 1)
    if not (few_sources := findings.has_few_sources(design, plan.units)):
        unit_of = dict(zip((item.id for item in design.items), plan.units, strict=True))
        units = [unit_of[item] for item in table.items]
        differences, room = _mean_by_unit(by_item, units), _mean_by_unit(room, units)
    p_values = statistics.sign_flip_p_values(differences)
    for column, ((index, arm), p_value) in enumerate(zip(places, p_values, strict=True)):
        items, paired = _drop_nan(by_item[:, column]), _drop_nan(differences[:, column])
        if not len(paired):
            comparisons[index].append(ArmComparison(arm))
            continue
        if few_sources and arm == "random":
            p_value = max(p_value, _rank_p_value(design, table, index, measure))
        low, high = statistics.bootstrap_interval(paired, design.level) or (None, None)
        effect = Effect(
            against=arm,
            items=len(items),
            mean=paired.mean(),
            low=low,
            high=high,
            p_value=p_value,
            wrong_way=(items < 0).mean(),
            wins=(items > 0).sum(),
            ties=(items == 0).sum(),
        )
        winnable = int((room[:, column] > 0).sum())
        comparisons[index].append(ArmComparison(arm, effect, len(paired), winnable))
    return comparisons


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


def _scope_warnings(plan: FrozenPlan, verdicts: Verdicts) -> Iterator[str]:
    """Say how far what is shown reaches."""
    if verdicts.changed and "repeat" not in plan.design.arms:
        yield "There is no `repeat` arm, so a change is not set against the engine's own noise."
    if verdicts.specific and findings.has_few_sources(plan.design, plan.units):
        sources = counted(len(set(plan.units)), "source")
        yield f"The items share {sources}, so the result says nothing of other sources."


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
