"""Layer divergence, against its definition and against simulation."""

import itertools

import numpy as np
import pytest

import manifold
from manifold.lab import geometry
from manifold.lab.geometry import bootstrap
from tests.support import BF16, write_deposit, write_transcript


def pair_distances(rows):
    rows = np.asarray(rows).astype(np.float64)
    return [1 - a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in itertools.combinations(rows, 2)]


def terms(rows):
    units = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
    return ((units - units.mean(axis=-2, keepdims=True)) ** 2).sum(axis=-1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_it_is_the_mean_over_pairs_however_the_states_came(local, inbox, monkeypatch):
    rows = (3 + noise(6, 2, 8)).astype("f4")
    for layer in (0, 1):
        local.add_many(rows[:, layer], "many", layer)
        for row in rows[:, layer]:
            local.add(row, "single", layer, origin="the same for all")
    for number, own in enumerate(rows):
        write_deposit(inbox, f"r{number}", own, layers=(0, 1))
    local.ingest(inbox)
    np.save(inbox / "a.npy", rows)
    layout = {"axes": "sample,layer,width", "layers": [0, 1], "numbering": "block"}
    assert local.ingest(inbox / "a.npy", "array", **layout).failed == []
    expected = [np.mean(pair_distances(rows[:, layer])) for layer in (0, 1)]
    for model, tied in {"many": False, "single": False, "org/m": True, "array": True}.items():
        found = geometry.divergence(local, model)
        assert [each.distance for each in found.layers] == pytest.approx(expected, rel=1e-12)
        assert (found.tied, found.paired, found.warnings) == (tied, False, [])
        assert all(each.interval[0] < each.distance < each.interval[1] for each in found.layers)
    assert (
        geometry.divergence(local, "array") == found != geometry.divergence(local, "array", seed=1)
    )
    monkeypatch.setattr("manifold.lab.geometry.linalg.VALUES_HELD", 1)
    monkeypatch.setattr("manifold.lab.geometry.linalg.VALUES_AT_A_TIME", 8)
    (streamed,) = geometry.divergence(local, "many", layers=[1]).layers
    assert streamed.distance == pytest.approx(expected[1], rel=1e-12)


def test_identical_states_are_at_zero_and_get_no_ratio(local):
    same = np.tile(noise(1, 64), (7, 1))
    for model, layers in {"a": [same.astype(BF16), same, noise(7, 64)], "b": [same] * 3}.items():
        for layer, rows in enumerate(layers):
            local.add_many(rows * np.arange(1, 8)[:, None] if layer == 1 else rows, model, layer)
    for pair in ("ab", "ba"):
        found = geometry.divergence(local, *pair)
        assert [each.distance for each in found.layers[:2]] == [0, 0]
        assert {(each.ratio, each.ratio_interval) for each in found.layers} == {(None, None)}
        assert found.bands == []


def test_pairs_stay_within_a_stem(local):
    stems = {"x": 5 + noise(3, 8), "y": -5 + noise(5, 8, seed=1)}
    for (name, rows), (model, shift) in itertools.product(stems.items(), [("a", 0), ("b", 1)]):
        local.add_many(rows + shift, model, 0, session=name)
    (found,) = geometry.divergence(local, "a", "b", stems=["session/x", ["session/y"]]).layers
    a, b = (np.mean([d for r in stems.values() for d in pair_distances(r + s)]) for s in (0, 1))
    assert (found.distance, found.against_distance, found.ratio) == pytest.approx((a, b, a / b))
    with pytest.raises(manifold.InvalidInput, match="two stems"):
        geometry.divergence(local, "a", stems=["session/x", "model/a"])
    with pytest.raises(manifold.NotFound, match="in stem 2"):
        geometry.divergence(local, "a", stems=["session/x", "model/b"])
    apart = geometry.divergence(local, "a", "b", stems=["model/a", "model/b"])
    assert "different stems" in apart.warnings[0]
    few = geometry.divergence(local, "a", stems="session/x")
    assert few.layers[0].interval is None and "needs 5 prompts" in few.warnings[0]


def test_kinds_of_state_are_never_mixed(local):
    rows, traces = noise(5, 8), noise(6, 4, 8, seed=1)
    local.add_many(rows, "m", 0, policy="last")
    local.add_many(noise(9, 8, seed=2), "m", 0, policy="last", site="final_norm")
    local.add(np.zeros(8), "m", 0, policy="last")
    for trace in traces:
        local.add(np.vstack([np.full(8, 1e3), trace]), "m", 0)
    found = geometry.divergence(local)
    assert found.layers[0].distance == pytest.approx(np.mean(pair_distances(rows)))
    assert "1 State: zero" in found.warnings[0]
    assert "9 final_norm last, 6 residual all" in found.warnings[1]
    (of_traces,) = geometry.divergence(local, policy="all").layers
    assert of_traces.distance == pytest.approx(np.mean(pair_distances(traces.mean(axis=1))))
    assert geometry.divergence(local, site="final_norm").layers[0].states == 9


def test_models_are_paired_by_text_and_bands_are_found(local, inbox):
    base = noise(10, 1, 32) * np.linspace(0.5, 2, 10)[:, None, None] + 0.05 * noise(
        10, 6, 32, seed=1
    )
    tuned = base * np.array([1, 1, 1.2, 1.2, 1, 0.8])[:, None]
    turns = []
    for model, rows in {"base": base, "tuned": tuned, "other": tuned}.items():
        for number in np.random.default_rng(len(model)).permutation(10):
            request = f"{model}{number}"
            write_deposit(inbox, request, 10 + rows[number], range(6), model=model)
            text = f"Prompt {number}{'!' * (request == 'other3')}"
            reply = {"speaker": "assistant", "text": request, "request_id": f"{request}-0123abcd"}
            turns += [{"conversation": request, "speaker": "user", "text": text}]
            turns += [{"conversation": request, **reply}]
    write_transcript(inbox / "turns.jsonl", turns)
    local.ingest(inbox)
    found = geometry.divergence(local, "tuned", "base")
    assert found.paired and found.tied
    assert [(b.first, b.last, b.direction) for b in found.bands] == [
        (2, 3, "above"),
        (5, 5, "below"),
    ]
    assert [band.ratio for band in found.bands] == pytest.approx([1.44, 0.64], rel=0.02)
    assert found.layers[0].simultaneous_interval == pytest.approx((1, 1))
    unpaired = geometry.divergence(local, "other", "base")
    assert not unpaired.paired and unpaired.bands == []


def test_a_prompts_influence_is_the_jackknifes():
    rows = 1 + noise(7, 5)
    without = [np.mean(pair_distances(np.delete(rows, row, 0))) for row in range(7)]
    assert (bootstrap.influence(terms(rows)) ** 2).sum() == pytest.approx(6 * np.var(without))


@pytest.mark.parametrize("paired", [True, False])
def test_intervals_cover_the_truth_at_ten_prompts(paired):
    random, layers, scale = np.random.default_rng(0), 6, 0.3 / np.sqrt(np.arange(1, 25))

    def model(prompts):
        return terms(1 + scale * (prompts + random.normal(size=(layers, *prompts.shape))))

    truth, covered = model(random.normal(size=(20_000, 24))).mean(), []
    for seed in range(150):
        own, other = random.normal(size=(2, 10, 24))
        sides = [(range(10), own), (range(10), own) if paired else (range(10, 20), other)]
        measured = {
            (layer, side): [bootstrap.Stem(keys, each)]
            for side, (keys, prompts) in enumerate(sides)
            for layer, each in enumerate(model(prompts))
        }
        found = bootstrap.layer_divergences(measured, seed, [])
        covered.append(
            [
                np.mean([f.interval[0] < truth < f.interval[1] for f in found]),
                np.mean([f.ratio_interval[0] < 1 < f.ratio_interval[1] for f in found]),
                all(f.simultaneous_interval[0] < 1 < f.simultaneous_interval[1] for f in found),
            ]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.04)


def test_refusals(local, monkeypatch):
    local.add_many(noise(3, 4), "a", 0)
    local.add(noise(4), "b", 0)
    for arguments, options, message in [
        ((), {}, "Give the model"),
        (("a", "a"), {}, "against itself"),
        (("a", "b"), {}, "No layer of b has two"),
        (("a",), {"layers": [4]}, "No State of a fits"),
        (("a",), {"stems": []}, "Give a stem"),
        (("a",), {"stems": [3]}, "is no selection"),
        (("a",), {"stems": itertools.repeat("x")}, "over 100 stems"),
        (("a",), {"seed": -1}, "The seed"),
        (("a",), {"policy": "most"}, "not a policy"),
    ]:
        with pytest.raises(manifold.ManifoldError, match=message):
            geometry.divergence(local, *arguments, **options)
    monkeypatch.setattr("manifold.limits.GEOMETRY_VALUES", 11)
    with pytest.raises(manifold.TooLarge, match="over 11 values"):
        geometry.divergence(local, "a")
