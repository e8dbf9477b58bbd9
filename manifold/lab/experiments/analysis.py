"""From runs to verdicts. Applied, changed and specific are three questions, answered apart."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from manifold.lab import statistics
from manifold.lab.experiments import comparisons
from manifold.lab.experiments.table import Table, present_in
from manifold.schemas.checks import counted
from manifold.schemas.experiments import (
    BASELINES,
    CONTROLS,
    Arm,
    Design,
    Experiment,
    Frozen,
    Rater,
    Setting,
    Trial,
)
from manifold.schemas.findings import ArmSummary, Effect, Outcome, Report, Verdicts

_CEILING = 0.5
_NEEDED: tuple[Arm, ...] = ("unrelated", "random")
_RESULTS = {"item", "arm", "setting", "draw", "text", "logprob", "kl", "logits_hash"}


def analyse(
    experiment: Experiment,
    plan: Frozen,
    trials: list[Trial],
    rated: Mapping[str, float],
    raters: Sequence[Rater] = (),
) -> Report:
    design, table = plan.design, Table(experiment.hash, trials, rated)
    effects, changed = comparisons.effects(plan, table), _changed(design, table)
    outcomes = []
    for place, setting in enumerate(design.settings):
        own = [trial for trial in trials if (trial.setting, trial.arm) == (place, "source")]
        doubt = _why_not_specific(design, effects[place], changed=changed[place])
        verdicts = Verdicts(
            applied=bool(own) and all(trial.unverified is None for trial in own),
            changed=changed[place],
            specific=doubt is None,
        )
        outcome = Outcome(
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
    return Report(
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


def _changed(design: Design, table: Table) -> list[bool]:
    """Where a repeat changes no bit, one changed item is proof. Otherwise it takes a test."""
    moved = [table.values(place, "source", "changed") for place in range(len(design.settings))]
    if table.repeats_exactly():
        return [bool(present_in(own).any()) for own in moved]
    noise = table.values(None, "repeat", "changed") if "repeat" in design.arms else 0
    p_values = statistics.p_values(np.column_stack([own - noise for own in moved]))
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
    experiment: Experiment, design: Design, table: Table, baselines: list[ArmSummary]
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
