"""Shown, not shown and could not be tested are kept apart, on trials whose values are known."""

from datetime import UTC, datetime

import pytest

from manifold.lab.experiments import rendering
from manifold.lab.experiments.analysis import analyse
from manifold.lab.experiments.records import ArmSources, Design, Experiment, FrozenPlan, Trial
from manifold.schemas.findings import format_p

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "could not be tested"
ARMS = ["none", "repeat", "source", "unrelated", "random"]


def source_wins(item, arm, setting):
    return arm == "source"


def report_on(
    items, value=source_wins, *, sources=None, done=None, exact=True, unverified=None, **design
):
    """`value(item, arm, setting)` is a run's hit, and its log-probability but for a constant."""
    design = {"measure": "logprob", "arms": ARMS, "random_seeds": 1, "layers": 1} | design
    settings = [{"layer": n, "mode": "add", "alpha": 1} for n in range(design.pop("layers"))]
    listed = [{"id": item, "prompt": "p"} for item in range(items)]
    plan = FrozenPlan(
        design=Design(title="t", items=listed, settings=settings, **design),
        model="m",
        versions={},
        limits=[],
        units=[str(item % (sources or items)) for item in range(items)],
        sources=[[ArmSources(states={}, alphas={}, rows=1)] * len(settings)] * items,
    )
    done = items if done is None else done
    trials = [
        Trial(
            item=str(item),
            arm=arm,
            setting=setting,
            draw=draw,
            hit=bool(value(item, arm, setting)),
            logprob=value(item, arm, setting) - 5,
            logits_hash="same" if exact else None,
            unverified=unverified if arm == "source" else None,
        )
        for item in range(done)
        for arm in design["arms"]
        for setting in ([None] if arm in ("none", "repeat") else range(len(settings)))
        for draw in range(design["random_seeds"] if arm == "random" else 1)
    ]
    about = {"hash": "0", "design_hash": "0", "title": "t", "frozen_at": datetime.now(UTC)}
    return analyse(Experiment(**about, items=items, items_done=done), plan, trials, {})


def answers(findings):
    return [finding.answer for finding in findings]


@pytest.mark.parametrize(("level", "needed"), [(0.05, 5), (0.01, 7), (0.125, 3)])
def test_the_number_of_items_that_it_asks_for_is_the_least_that_can_pass(level, needed):
    few, enough = (report_on(items, level=level) for items in (needed - 1, needed))
    assert answers(few.findings) == [SHOWN, SHOWN, UNTESTED] and not few.verdicts.specific
    assert answers(few.settings[0].controls) == [UNTESTED] * 3
    assert few.findings[2].reason.endswith(f"that takes at least {needed}. Add items.")
    assert answers(enough.findings + enough.settings[0].controls) == [SHOWN] * 6


def test_each_control_gets_its_own_verdict_with_its_count():
    def value(item, arm, setting):
        return {"source": 1, "unrelated": 2 * (item < 2), "random": item % 3}.get(arm, 0)

    report = report_on(60, value)
    nothing, unrelated, random = map(str, report.settings[0].controls)
    assert nothing.startswith("Shown: the source beats mounting nothing on 60 of 60 items")
    assert unrelated.startswith("Shown: the source beats an unrelated State on 58 of 60 items")
    assert random.startswith(
        "Not shown: that the source beats a random State. It is ahead on 20 of 60 items, and level "
        "on 20 (p = "
    )
    assert report.findings[2].answer == NOT_SHOWN
    assert "not shown to beat a random State." in report.settings[0].why_not_specific


@pytest.mark.parametrize(
    ("options", "expected", "cure"),
    [
        ({"done": 0}, [UNTESTED] * 3, "Run the file again"),
        ({"done": 3}, [SHOWN, SHOWN, UNTESTED], "With 3 items, "),
        ({"done": 3, "exact": False}, [SHOWN, UNTESTED, UNTESTED], "Run the file again"),
        ({"unverified": "No count."}, [NOT_SHOWN, UNTESTED, UNTESTED], "Only verified runs"),
        ({"measure": None}, [SHOWN, SHOWN, UNTESTED], "a `target`"),
        ({"measure": "rating"}, [SHOWN, SHOWN, UNTESTED], "experiment blind"),
        ({"arms": ARMS[:-1]}, [SHOWN, SHOWN, UNTESTED], "Add `random`"),
        ({"sources": 1}, [SHOWN, SHOWN, UNTESTED], "random_seeds is 19"),
        ({"sources": 1, "layers": 2, "random_seeds": 38}, [SHOWN, SHOWN, UNTESTED], "is 39"),
        ({"sources": 1, "layers": 2, "random_seeds": 39}, [SHOWN] * 3, ""),
    ],
)
def test_a_perfect_source_that_cannot_pass_is_untested_and_the_cure_is_named(
    options, expected, cure
):
    report = report_on(8, **options)
    assert answers(report.findings) == expected and cure in report.findings[2].reason
    assert list(dict(report.verdicts).values()) == [each == SHOWN for each in expected]
    assert ("nothing of other sources" in "".join(report.warnings)) == report.verdicts.specific


def test_a_tie_is_not_shown_but_a_ceiling_is_untested():
    def guessed(count):
        return report_on(9, lambda item, arm, _: arm == "source" or item < count, measure="hit")

    assert [guessed(count).findings[2].answer for count in (4, 5, 9)] == [SHOWN, UNTESTED, UNTESTED]
    assert "only 4 of 9 could be won" in guessed(5).findings[2].reason
    for exact in (True, False):
        idle = report_on(9, lambda *_: 0, measure="hit", exact=exact)
        assert answers(idle.findings) == [SHOWN, NOT_SHOWN, NOT_SHOWN]


def test_a_sweep_says_at_how_many_settings():
    report = report_on(8, lambda item, arm, setting: (arm, setting) == ("source", 1), layers=3)
    assert [each.findings[2].answer for each in report.settings] == [NOT_SHOWN, SHOWN, NOT_SHOWN]
    assert (
        str(report.findings[2]) == "Shown: the effect is specific to the source at 1 of 3 settings."
    )


def test_every_arm_and_column_is_explained_and_no_number_is_rounded_into_a_claim():
    report = report_on(5, level=0.001)
    [result] = report.settings
    header, *rows = rendering.arm_rows(report, result.arms + report.baselines, result.effects)
    meanings = rendering.glossary(report)
    assert meanings.keys() == {*header[1:], *(row[0] for row in rows)}
    assert "99.9%" in meanings["interval"]
    assert [format_p(p, 0.05) for p in (0.0504, 0.0496)] == ["p = 0.0504", "p = 0.05"]
