"""Answer an experiment's questions in words: shown, not shown, or could not be tested."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manifold.lab.experiments.records import Arm, Design, Effect, Experiment, Trial
from manifold.schemas.findings import (
    Finding,
    answer_to_all,
    format_p,
    not_shown,
    shown,
    units_needed,
    untestable,
)
from manifold.validation import counted

ARM_NAMES: dict[Arm, str] = {
    "none": "mounting nothing",
    "unrelated": "an unrelated State",
    "random": "a random State",
    "shuffled": "a shuffled copy",
}
_APPLIED = "the source was applied"
_CHANGED = "the source changed the output"
_SPECIFIC = "the effect is specific to the source"
_NO_MEASURE = "There is no measure. Give each item a `target`, or the file a `rubric`."
_FINISH = "Run the file again to finish its items."


class ArmComparison(NamedTuple):
    """The source against one other arm, at one setting."""

    arm: Arm
    effect: Effect | None = None
    """None if no item has a value in both arms."""
    units: int = 0
    """How many independent values were tested: sources, or items if the sources are few."""
    winnable: int = 0
    """How many of those the arm left room to beat. Nothing beats a hit."""


class Change(NamedTuple):
    """How often the source changed the output, at one setting."""

    changed: int
    items: int
    p_value: float | None
    """Against the repeats. None if they are exact, since one changed item is then proof."""


def power_limits(design: Design, units: Sequence[str]) -> Iterator[str]:
    """Yield the reasons why nothing could come out specific, whatever the model does."""
    if design.measure is None:
        return
    if len(units) < units_needed(design.level):
        yield _too_few(design, len(units), "item")
    elif lack := _too_few_seeds(design, units):
        yield lack


def has_few_sources(design: Design, units: Sequence[str]) -> bool:
    """Return whether a sign-flip test over the distinct sources could never reach the level."""
    return len(set(units)) < units_needed(design.level)


def applied(trials: Sequence[Trial]) -> Finding:
    """Say whether the engine's counter proved every one of these runs of the source."""
    if not trials:
        return untestable("applied", _APPLIED, f"No item is done. {_FINISH}")
    proved = sum(trial.unverified is None for trial in trials)
    reason = f"The engine's counter proved {proved:,} of {counted(len(trials), 'mount')}."
    return (shown if proved == len(trials) else not_shown)("applied", _APPLIED, reason)


def changed(experiment: Experiment, design: Design, change: Change) -> Finding:
    """Say whether the source changed the output by more than a repeat does."""
    if not change.items:
        reason = f"The source has no verified run. {_cure(experiment, lacks_values=True)}"
        return untestable("changed", _CHANGED, reason)
    share = f"on {change.changed:,} of {counted(change.items, 'item')}"
    if change.p_value is None:
        if change.changed:
            return shown("changed", f"{_CHANGED} {share}", "A repeat changed no bit.")
        return not_shown("changed", _CHANGED, f"It made more than a negligible difference {share}.")
    p_value = format_p(change.p_value, design.level)
    if change.p_value <= design.level:
        return shown("changed", f"{_CHANGED} {share} ({p_value})")
    if change.items < units_needed(design.level):
        reason = (
            f"The output differed {share}, but repeats are not known to be exact, so that takes a "
            f"test. {_too_few(design, change.items, 'item')} {_cure(experiment)}"
        )
        return untestable("changed", _CHANGED, reason)
    reason = f"The output differed {share}, which the engine's noise could explain ({p_value})."
    return not_shown("changed", _CHANGED, reason)


def specific(
    experiment: Experiment,
    design: Design,
    units: Sequence[str],
    comparisons: Sequence[ArmComparison],
    change: Finding,
) -> tuple[Finding, list[Finding]]:
    """Say whether the effect is specific, and give a verdict for each control."""
    if design.measure is None:
        return untestable("specific", _SPECIFIC, _NO_MEASURE), []
    obstacles = [_obstacle(experiment, design, units, each) for each in comparisons]
    controls = [_control(design, *each) for each in zip(comparisons, obstacles, strict=True)]
    answer = answer_to_all(controls)
    if answer == "could not be tested":
        reason = " ".join(dict.fromkeys(filter(None, obstacles)))
    elif answer == "not shown":
        unbeaten = [
            ARM_NAMES[c.arm]
            for c, f in zip(comparisons, controls, strict=True)
            if f.answer != "shown"
        ]
        reason = f"The source is not shown to beat {' or '.join(unbeaten)}. That is no refutation."
    elif change.answer != "shown":
        answer, reason = (
            change.answer,
            "It beats every control, by too little to count as a change.",
        )
    else:
        reason = "It beats mounting nothing, and every control."
    return Finding(topic="specific", answer=answer, claim=_SPECIFIC, reason=reason), controls


def at_any_setting(findings: Sequence[Finding]) -> Finding:
    """Join the settings' findings on `changed` or `specific`. Their tests allow for the sweep."""
    first, count = findings[0], len(findings)
    if count == 1:
        return first
    claim = _CHANGED if first.topic == "changed" else _SPECIFIC
    answers = [finding.answer for finding in findings]
    if passed := answers.count("shown"):
        return shown(first.topic, f"{claim} at {passed:,} of {count:,} settings")
    if not (tested := answers.count("not shown")):
        return untestable(first.topic, claim, first.reason)
    reason = f"It was tested at {tested:,} of {count:,} settings. That is no refutation."
    return not_shown(first.topic, claim, reason)


def _control(design: Design, comparison: ArmComparison, obstacle: str | None) -> Finding:
    arm, effect = comparison.arm, comparison.effect
    claim = f"the source beats {ARM_NAMES[arm]}"
    if effect is None:
        return untestable(arm, claim, str(obstacle))
    share = f"on {effect.wins:,} of {counted(effect.items, 'item')}"
    score = f"{share}, and level on {effect.ties:,}" if effect.ties else share
    if obstacle:
        return untestable(arm, claim, f"It is ahead {score}. {obstacle}")
    p_value = format_p(effect.p_value, design.level)
    if effect.p_value <= design.level:
        return shown(arm, f"{claim} {share} ({p_value})")
    return not_shown(arm, claim, f"It is ahead {score} ({p_value}).")


def _obstacle(
    experiment: Experiment, design: Design, units: Sequence[str], comparison: ArmComparison
) -> str | None:
    """Say why no result could have passed this comparison's test, and what would let one."""
    arm, effect, tested, winnable = comparison
    needed = units_needed(design.level)
    if effect and effect.p_value <= design.level:
        return None
    if arm not in design.arms:
        return f"Add `{arm}` to the file's `arms`."
    if tested < needed:
        are_items = effect is None or effect.items == tested
        lacks_values = (effect.items if effect else 0) < experiment.items_done
        cure = _cure(experiment, lacks_values=lacks_values, is_rated=design.measure == "rating")
        return f"{_too_few(design, tested, 'item' if are_items else 'source')} {cure}"
    if winnable < needed:
        return (
            f"The `{arm}` arm already gives the target so often that only {winnable} of {tested:,} "
            f"could be won, and it takes {needed}. Use targets that the model does not guess."
        )
    return _too_few_seeds(design, units) if arm == "random" else None


def _too_few(design: Design, count: int, noun: str) -> str:
    return (
        f"With {counted(count, noun)}, no effect can reach the level {design.level:g}: that takes "
        f"at least {units_needed(design.level)}."
    )


def _too_few_seeds(design: Design, units: Sequence[str]) -> str | None:
    needed = math.ceil(len(design.settings) / design.level) - 1
    if not has_few_sources(design, units) or design.random_seeds >= needed:
        return None
    return (
        f"The items share {counted(len(set(units)), 'source')}, which must then outrank random "
        f"ones. Nothing can be called specific until random_seeds is {needed:,} or more."
    )


def _cure(experiment: Experiment, *, lacks_values: bool = False, is_rated: bool = False) -> str:
    """Say how to get more items into a test. `lacks_values`: some that are done are not in it."""
    if experiment.items_done < experiment.items:
        return _FINISH
    if not lacks_values:
        return "Add items."
    if is_rated:
        return "Only verified, rated replies count: use `manifold experiment blind`, and `rate`."
    return "Only verified runs count: mend what the unverified ones report, and run it anew."
