"""Geometry and differences on too little data, degenerate data and plenty; and older records."""

import shutil

import numpy as np

import manifold
from manifold.lab import figures, geometry
from manifold.lab.geometry import findings
from manifold.lab.maps.records import Baseline, why_not_accepted
from tests.support import ROOT

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "could not be tested"


def answers(result):
    return [finding.answer for finding in result.findings]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def test_divergence_answers_for_each_layer_and_names_only_those_that_it_measured(local):
    rows = noise(12, 16)
    lopsided = np.vstack([np.ones((11, 16)), -np.ones(16)])
    own = {0: 5 + 4 * rows, 2: 5 + 4 * rows, 3: 5 + rows, 4: rows[:4], 5: np.ones((6, 16)), 6: rows}
    for layer, tensor in (own | {7: lopsided}).items():
        local.add_many(tensor, "a", layer)
        local.add_many(5 + rows[: 1 if layer == 6 else None], "b", layer)
    found = geometry.divergence(local, "a", "b", layers=list(own))
    assert [finding.headline for finding in found.findings] == [
        "Shown: the ratio is above 1 at layers 0, 2.",
        "Not shown: that the ratio differs from 1 at layer 3.",
        *(
            f"Could not be tested: whether the ratio differs from 1 at layer {n}."
            for n in (4, 5, 6)
        ),
    ]
    low, high = found.layers[2].simultaneous_interval
    reasons = [f"{low:.3g} to {high:.3g}", "There are 4", "distance is 0", "has no pair"]
    assert all(r in f.reason for r, f in zip(reasons, found.findings[1:], strict=True))
    drawn = figures.to_svg(geometry.figure(found))
    assert all(words in drawn for words in ("are unpaired", "Not every layer", "Could not be"))
    shaded = geometry.figure(found).axes[1].patches
    assert [(each.get_x(), each.get_width()) for each in shaded] == [(-0.5, 1), (1.5, 1)]

    alone = geometry.divergence(local, "a", layers=[4])
    assert alone.findings == [] and len(alone.caveats) == 1 and "needs 5" in alone.caveats[0]


def add_traces(store, model, centres):
    traces = noise(len(centres), 3, 8) / 10 + centres[:, None]
    return [store.add(trace, model, 0).id for trace in traces]


def test_basins_are_untested_on_few_or_repeated_traces(local):
    add_traces(local, "few", noise(3, 8))
    add_traces(local, "cloud", noise(10, 8))
    add_traces(local, "split", noise(10, 8) + 30 * (np.arange(10) % 2)[:, None])
    for number in range(6):  # They differ only in their sinks, which are left out.
        local.add(np.vstack([np.full(8, 1e4 + number), noise(3, 8) + number % 2]), "copies", 0)
    few, copies, cloud, split = (
        geometry.trajectories(local, model=model) for model in ("few", "copies", "cloud", "split")
    )
    assert [answers(each)[0] for each in (few, copies, cloud)] == [UNTESTED, UNTESTED, NOT_SHOWN]
    assert "needs 4 different traces. This has 3" in str(few.findings[0]) and few.caveats == []
    assert split.findings[0].headline == "Shown: the traces fall into 2 basins."

    def in_a_study(p_value, layers):
        test = split.separation.model_copy(update={"p": p_value})
        others = [cloud.model_copy(update={"layer": n}) for n in range(1, layers)]
        return findings.basins_at_any_layer(
            [split.model_copy(update={"separation": test}), *others]
        )

    assert [in_a_study(0.02, layers).answer for layers in (2, 3, 51)] == [
        SHOWN,
        NOT_SHOWN,
        UNTESTED,
    ]


def test_groups_are_untested_just_when_a_perfect_split_cannot_pass(local):
    sides = [add_traces(local, "m", noise(5, 8) + 50 * np.eye(8)[side]) for side in range(3)]
    for sizes in [(3, 3), (2, 4), (2, 2, 2), (2, 5), (3, 4), (4, 4)]:
        groups = {str(n): sides[n][:size] for n, size in enumerate(sizes)}
        found = geometry.trajectories(local, groups=groups)
        p_value, finding = found.group_separation.p, found.findings[1]
        assert finding.answer == (SHOWN if p_value <= 0.05 else UNTESTED)
        assert f"{p_value:.2g}" in finding.reason

    copies = {str(n): [local.add(noise(3, 8) + n, "c", 0) for _ in range(4)] for n in range(2)}
    found = geometry.trajectories(local, groups=copies)
    assert len(found.curves) == 8 and answers(found) == [UNTESTED, UNTESTED]


def test_health_and_dimension_say_when_they_had_too_little(local):
    plenty = noise(60, 8) * [50, *[1] * 7]
    spaces = {"zero": np.zeros((3, 8)), "one": plenty[:1], "same": plenty[[0] * 5], "all": plenty}
    for model, rows in (spaces | {"few": plenty[:8]}).items():
        local.add_many(rows, model, 0)
    zero, one, same, full = (geometry.health(local, model=model) for model in spaces)
    assert answers(zero) == answers(one) == [UNTESTED, UNTESTED, UNTESTED, SHOWN]
    assert answers(same)[0] == UNTESTED and "4 of the 5 States" in same.findings[2].claim
    assert full.findings[0].claim.startswith("1 of 8 dimensions is") and full.caveats == []
    assert "about -0.14" in geometry.health(local, model="few").caveats[0]

    few, enough = (geometry.dimension(local, model=model) for model in ("few", "all"))
    assert (answers(few), answers(enough)) == ([UNTESTED], []) and "reads low" in enough.caveats[0]


def test_a_difference_is_untested_just_when_a_perfect_separation_cannot_pass(local, cli):
    plus, minus = (local.add_many(noise(12, 8) + shift, "m", 0) for shift in (50, -50))
    for sizes in [(2, 9), (3, 3), (5, 5), (3, 4), (3, 12), (6, 6)]:
        found = local.derive.difference(plus[: sizes[0]], minus[: sizes[1]])
        passed = found.separation and found.separation.p_value <= 0.05
        assert answers(found) == [SHOWN if passed else UNTESTED], sizes
    assert passed and str(found.findings[0]) in cli("show", found.id)
    assert answers(local.derive.difference(plus[:6], plus[6:])) == [NOT_SHOWN]
    assert local.derive.mean(plus).findings == []


def test_a_map_that_misses_a_test_is_not_called_worse():
    passed, missed = (Baseline(r2=0, top1=0, r2_p=0.01, top1_p=p) for p in (0.05, 0.0504))
    assert why_not_accepted(passed, passed, 0.05) is None
    assert why_not_accepted(missed, passed, 0.05) == (
        "It is not shown to beat the training mean on top-1 (p = 0.0504)."
    )


def test_what_the_first_release_stored_gets_its_verdicts(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "formats" / "format-1.tar.xz", tmp_path, filter="data")
    with manifold.open(tmp_path / "store") as store:
        assert answers(manifold.experiments.report(store, "Trial"))[2] == UNTESTED
        [arm] = geometry.get(store, "Hi").arms
        assert arm.basins.answer == UNTESTED and "no interval" in arm.divergence.caveats[0]
        assert answers(manifold.maps.get(store, "Across")) == [SHOWN, SHOWN]
        untouched, offset, _ = manifold.adapters.get(store, "Shift").held_out.findings
        assert (untouched.answer, offset.answer) == (SHOWN, NOT_SHOWN)
        assert "over 10 held-out pairs" in untouched.claim
