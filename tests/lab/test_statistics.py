"""The tests behind the verdicts: they find a planted effect, and keep their level on noise."""

import itertools
from datetime import UTC, datetime

import numpy as np
import pytest
import torch

from manifold.lab import statistics
from manifold.lab.experiments.analysis import analyse
from manifold.lab.experiments.records import ArmSources, Design, Experiment, FrozenPlan, Trial

ITEMS, SETTINGS = 24, 4
ARMS = ("source", "unrelated", "random", "shuffled")
PLAN = FrozenPlan(
    design=Design(
        title="t",
        items=[{"id": str(item), "prompt": "p"} for item in range(ITEMS)],
        settings=[{"layer": layer, "mode": "add", "alpha": 1} for layer in range(SETTINGS)],
        measure="logprob",
    ),
    model="m",
    versions={},
    limits=[],
    units=list(map(str, range(ITEMS))),
    sources=[[ArmSources(states={}, alphas={}, rows=1)] * SETTINGS] * ITEMS,
)
ABOUT = Experiment(
    hash="0", design_hash="0", title="t", frozen_at=datetime.now(UTC), items=ITEMS, items_done=ITEMS
)


def report_on(seed, lift, unverified=lambda item, arm: None):
    """`lift(setting, arm)` is what a mount adds to the log-probability, besides skewed noise."""
    random, trials = np.random.default_rng(seed), []
    for item in map(str, range(ITEMS)):
        base = random.normal(-10, 3)
        for arm in ("none", "repeat"):
            trials.append(Trial(item=item, arm=arm, setting=None, logprob=base, logits_hash="same"))
        for setting, arm in itertools.product(range(SETTINGS), ARMS):
            value = base + lift(setting, arm) + random.exponential() - 1
            about = {"item": item, "arm": arm, "setting": setting, "logprob": value}
            trials.append(Trial(**about, unverified=unverified(item, arm)))
    return analyse(ABOUT, PLAN, trials, {})


def test_a_planted_effect_is_found_at_its_own_setting():
    report = report_on(0, lambda setting, arm: 2 * ((setting, arm) == (2, "source")))
    assert [each.verdicts.specific for each in report.settings] == [False, False, True, False]
    source, random = (
        np.array([run.logprob for run in report.runs if (run.setting, run.arm) == (2, arm)])
        for arm in ("source", "random")
    )
    [effect] = [each for each in report.settings[2].effects if each.against == "random"]
    assert 0 < effect.low < effect.mean == pytest.approx((source - random).mean())
    assert effect.wrong_way == (source < random).mean() > 0


@pytest.mark.parametrize(
    "lift",
    [
        lambda setting, arm: 3,
        lambda setting, arm: 3 * (arm != "random"),
        # The hardest null: in each setting the source ties with one control, and beats the rest.
        lambda setting, arm: 5 * (arm in ("source", ARMS[1 + setting % 3])),
    ],
    ids=["any mount helps", "any real State helps", "one tie in each setting"],
)
def test_noise_is_called_specific_no_more_often_than_the_level(lift, monkeypatch):
    monkeypatch.setattr(statistics, "_DRAWS", 399)
    monkeypatch.setattr(statistics, "bootstrap_interval", lambda *_: None)
    reports = [report_on(seed, lift) for seed in range(100)]
    assert all(report.verdicts.changed for report in reports)
    assert sum(report.verdicts.specific for report in reports) <= 5


@pytest.mark.parametrize(("sources", "seeds"), [(1, 19), (6, 2)])
def test_a_shared_source_that_is_noise_is_not_replicated_by_its_prompts(
    sources, seeds, monkeypatch
):
    """Each State has a leaning of its own, which it shows on every prompt."""
    monkeypatch.setattr(statistics, "_DRAWS", 399)
    monkeypatch.setattr(statistics, "bootstrap_interval", lambda *_: None)
    changes = {"settings": PLAN.design.settings[:1], "random_seeds": seeds}
    units = [str(item % sources) for item in range(ITEMS)]
    plan = PLAN.model_copy(
        update={"design": PLAN.design.model_copy(update=changes), "units": units}
    )
    mounted = [*((arm, 0) for arm in ARMS), *(("random", draw) for draw in range(1, seeds))]

    def is_specific(seed, planted=0):
        random, trials = np.random.default_rng(seed), []
        leanings = random.normal(size=(sources, len(mounted)))
        leanings[:, 0] += planted
        for item in range(ITEMS):
            unmounted = {"item": str(item), "setting": None, "logprob": -5, "logits_hash": "same"}
            trials += [Trial(arm="none", **unmounted), Trial(arm="repeat", **unmounted)]
            for (arm, draw), leaning in zip(mounted, leanings[item % sources], strict=True):
                value = leaning + random.normal(0, 0.1)
                trials.append(Trial(item=str(item), arm=arm, setting=0, draw=draw, logprob=value))
        return analyse(ABOUT, plan, trials, {}).verdicts.specific

    assert sum(map(is_specific, range(100))) <= 5  # Prompt by prompt, a quarter would pass.
    assert is_specific(0, planted=20)


def test_unverified_runs_are_in_no_estimate():
    def lift(setting, arm):
        return 0

    def some(item, arm):
        return "Not counted." if int(item) < 4 and arm == "source" else None

    report = report_on(0, lift, some)
    kept = [r for r in report.runs if (r.setting, r.arm, r.unverified) == (0, "source", None)]
    assert (len(report.unverified), report.verdicts.applied) == (4 * SETTINGS, False)
    assert report.settings[0].arms[0].logprob == pytest.approx(np.mean([r.logprob for r in kept]))
    assert {effect.items for effect in report.settings[0].effects} == {ITEMS - 4}


def test_p_values_equal_an_enumeration_of_students_t():
    values = np.random.default_rng(0).normal(0.5, size=(9, 3))

    def t(sample):
        return sample.mean(axis=0) / sample.std(axis=0, ddof=1)

    flips = itertools.product((1, -1), repeat=9)
    largest = np.array([t(np.array(signs)[:, None] * values).max() for signs in flips])
    expected = [(largest >= each - 1e-12).mean() for each in t(values)]
    assert statistics.sign_flip_p_values(values).tolist() == expected
    assert statistics.sign_flip_p_values(np.full((20, 1), np.nan)).tolist() == [1]


def test_a_sweep_of_noise_rejects_at_the_level_and_not_far_below(monkeypatch):
    monkeypatch.setattr(statistics, "_DRAWS", 399)
    random = np.random.default_rng(0)
    smallest = [
        statistics.sign_flip_p_values(random.normal(size=(30, 12))).min() for _ in range(1000)
    ]
    assert 0.03 < np.mean(np.array(smallest) <= 0.05) < 0.07  # Uncorrected, it would be 0.46.


def test_an_interval_is_near_the_normal_one_and_kl_is_torchs():
    values = np.random.default_rng(0).normal(size=400)
    half = 1.96 * values.std() / 20
    expected = (values.mean() - half, values.mean() + half)
    assert statistics.bootstrap_interval(values) == pytest.approx(expected, abs=0.01)

    a, b = torch.tensor(values).reshape(2, 4, 50)
    own, other = (torch.distributions.Categorical(logits=each) for each in (a, b))
    found = statistics.kl_divergence(a.numpy(), b.numpy())
    np.testing.assert_allclose(found, torch.distributions.kl_divergence(own, other))
