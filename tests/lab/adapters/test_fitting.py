"""Pairs and the fit, which need no model."""

import json

import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg

import manifold
from manifold.lab import adapters
from manifold.lab.adapters import evaluation, fitting, prompt_items
from manifold.lab.adapters.records import PromptItem
from manifold.lab.adapters.storage import load_adapter

MODEL, WIDTH = "org/m", 12


def planted(rows=240, gain=0.5, seed=0):
    """Y is X with a change of rank 2, a constant and a little noise."""
    random, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    up, down = (np.linalg.qr(fixed.normal(size=(WIDTH, 2)))[0] for _ in range(2))
    x = random.normal(size=(rows, WIDTH))
    y = x + gain * x @ down @ up.T + 0.1 + 0.01 * random.normal(size=x.shape)
    return x, y, gain * up @ down.T


def pairs_of(x, y):
    return adapters.pairs_from_arrays(x, y, MODEL, layer=3, group=np.arange(len(x)) // 6)


def errors(held_out):
    return {each.arm: each.value for each in held_out.error}


@pytest.mark.parametrize("shape", [(40, 9, 7), (6, 9, 14)])
@pytest.mark.parametrize("offset", [False, True])
def test_the_closed_form_is_what_alternating_least_squares_reaches(shape, offset):
    (rows, inputs, outputs), random = shape, np.random.default_rng(1)
    x, wanted = random.normal(1, size=(rows, inputs)), random.normal(1, size=(rows, outputs))
    (found,) = fitting.ReducedRankSolver(x, 2, 100, offset=offset).solve(wanted, [0.3])

    a, b = (m - m.mean(axis=0) if offset else m for m in (x, wanted))
    penalty = 0.3 * (a**2).sum() / min(a.shape)
    a, b = (
        np.vstack([a, penalty**0.5 * np.eye(inputs)]),
        np.vstack([b, np.zeros((inputs, outputs))]),
    )
    down, inverse = random.normal(size=(inputs, 2)), np.linalg.pinv(a)
    for _ in range(600):
        up = np.linalg.lstsq(a @ down, b)[0]
        down = inverse @ b @ np.linalg.pinv(up)
    np.testing.assert_allclose(found.up @ found.down, (down @ up).T, atol=1e-5)
    expected = (wanted - x @ down @ up).mean(axis=0) * offset
    np.testing.assert_allclose(found.offset, expected, atol=1e-5)


def test_a_planted_change_is_found_and_beats_its_controls(local):
    x, y, truth = planted()
    found = adapters.fit(local, pairs_of(x, y), "Planted", rank=2)
    np.testing.assert_allclose(found.weights.up @ found.weights.down, truth, atol=0.01)
    np.testing.assert_allclose(found.weights.offset, 0.1, atol=0.01)
    assert (found.pairs, found.groups, found.held_out.pairs, found.held_out.groups) == (
        180,
        30,
        60,
        10,
    )
    assert found.held_out.beats == ["untouched", "offset", "shuffled"] and not found.warnings

    x, y, _ = planted(seed=1)
    again = errors(adapters.evaluate(local, "planted", pairs=pairs_of(x, y)).held_out)
    change = x @ (found.weights.up @ found.weights.down).T + found.weights.offset
    assert again["adapter"] == pytest.approx(
        ((y - x - change) ** 2).sum() / ((y - x) ** 2).sum(), 1e-3
    )
    assert again["untouched"] == pytest.approx(1) and 0.7 < again["offset"] < 0.9
    with pytest.raises(manifold.InvalidInput, match="fitted on every one"):
        x, y, _ = planted()
        seen = np.isin(pairs_of(x, y).key, load_adapter(local, found)[1].keys)
        adapters.evaluate(local, found, pairs=pairs_of(x[seen], y[seen]))


def test_a_change_that_is_only_a_constant_does_not_beat_the_offset(local):
    found = adapters.fit(local, pairs_of(*planted(gain=0)[:2]), "Flat", rank=2)
    assert "offset" not in found.held_out.beats and "untouched" in found.held_out.beats
    assert "does not clearly beat: offset" in found.warnings[0]
    assert [each.answer for each in found.held_out.findings] == ["shown", *["not shown"] * 2]


@pytest.mark.parametrize("bound", [1e-3, 0.3, None])
def test_the_bound_holds_for_every_input(local, bound):
    x, y, _ = planted(gain=5)
    found = adapters.fit(local, pairs_of(x, y + 50), "Bounded", rank=3, bound=bound)
    matrix = found.weights.up.astype(float) @ found.weights.down
    assert scipy.linalg.svdvals(matrix)[0] == pytest.approx(found.norm)
    assert 0.999 * found.bound < found.norm <= found.bound == (bound or 1)
    assert found.offset_norm <= found.bound * np.linalg.norm(x, axis=1).max()


def test_held_out_pairs_have_no_say_in_the_fit(local):
    x, y, _ = planted()
    pairs = pairs_of(x, y)
    first = adapters.fit(local, pairs, "First")
    is_held = ~np.isin(pairs.group, load_adapter(local, first)[1].groups)
    assert is_held.reshape(-1, 6).std(axis=1).max() == 0
    pairs.y[is_held] *= -3
    second = adapters.fit(local, pairs, "Second")
    assert np.array_equal(first.weights.up, second.weights.up) and first.strength == second.strength
    assert errors(second.held_out)["adapter"] > 0.5 > errors(first.held_out)["adapter"]


def test_an_input_that_every_group_has_is_not_scored(local):
    x, y, _ = planted()
    x[::6] = x[0]
    assert adapters.fit(local, pairs_of(x, y), "Template").held_out.pairs == 50


@pytest.mark.parametrize(("gain", "shift"), [(2, 0), (0.5, 3)])
def test_a_cut_is_told_with_the_bound_that_cures_it(local, gain, shift):
    x, y, _ = planted(gain=gain)
    said = adapters.fit(local, pairs := pairs_of(x, y + shift), "Cut", rank=2).warnings[-1]
    cure = float(said.split("a bound of ")[1].split()[0])
    cured = adapters.fit(local, pairs, "Cured", rank=2, bound=cure)
    assert cure < 3.5 and not cured.warnings and errors(cured.held_out)["adapter"] < 1e-3


def test_beats_is_an_exact_test_over_groups(local):
    x, y, _ = planted()
    few, enough = (adapters.fit(local, pairs_of(x, y), f"N{n}", held_out=n) for n in (32, 36))
    assert (few.held_out.groups, few.held_out.beats) == (5, [])  # 1/32 is over 0.025.
    assert "takes 6 held-out groups" in few.warnings[0] and "30 pairs, not 32" in few.warnings[1]
    assert {each.answer for each in few.held_out.findings} == {"could not be tested"}
    assert "beats the untouched model on 36 of 36 held-out" in str(enough.held_out.findings[0])
    assert (enough.held_out.pairs, len(enough.held_out.beats), enough.warnings) == (36, 3, [])


def test_groups_may_be_text():
    x, y, _ = planted(4)
    for group in (["A b", "a  B", 7, "7"], np.array(list("ppqq"))):
        found = adapters.pairs_from_arrays(x, y, MODEL, layer=3, group=group).group
        assert found[0] == found[1] != found[2] == found[3]
    with pytest.raises(manifold.InvalidInput, match="text or a whole number"):
        adapters.pairs_from_arrays(x, y, MODEL, layer=3, group=["a", None, "b", "b"])


@pytest.mark.parametrize(("sessions", "groups"), [(5, 5), (2, 20)])
def test_sessions_are_groups_if_there_are_enough(local, sessions, groups):
    x, y = (
        [
            state
            for n, part in enumerate(np.split(rows, sessions))
            for state in local.add_many(part, MODEL, 3, session=f"s{n}")
        ]
        for rows in planted(20)[:2]
    )
    pairs = adapters.pairs_from_selections(local, x, y)
    assert len(set(pairs.group)) == groups
    assert ("s0, s1" in "".join(pairs.provenance.warnings)) == (sessions == 2)


def test_a_name_is_not_taken_for_a_hub_id(cli, local, tmp_path, monkeypatch):
    monkeypatch.setattr(manifold, "TorchEngine", lambda *_, **__: pytest.fail("It loaded a model."))
    made = adapters.fit(local, pairs_of(*planted()[:2]), "Own")
    (prose := tmp_path / "prose.txt").write_text("Rain fell.")
    assert "--model" in cli("adapter", "eval", "Own", "--unrelated", prose, status=2)
    assert cli("adapter", "report", "Own", "--json")["id"] == made.id
    assert cli("adapter", "report", "Own").count("Shown: the adapter beats") == 3


def test_intervals_are_over_groups_and_not_rows():
    values = np.repeat(np.random.default_rng(0).normal(size=40), 25)
    (own,) = evaluation.compare_arms({"adapter": values}, np.arange(1000) // 25)
    assert np.diff(own.interval)[0] == pytest.approx(2 * 1.96 * values.std() / 40**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"rank": 13}, "from 1 to 12"),
        ({"bound": float("nan")}, "above 0"),
        ({"strength": 0}, "above 0"),
        ({"held_out": 1.5}, "cannot be held out"),
        ({"seed": -1}, "seed"),
        ({"name": "a/b"}, "cannot be a name"),
        ({"pairs": "pairs.safetensors"}, "no data set"),
        ({"pairs": pairs_of(*planted(24)[:2])}, "4 independent groups"),
        ({"pairs": pairs_of(planted()[0], planted()[0])}, "already gives Y"),
        ({"pairs": pairs_of(np.ones((60, WIDTH)), planted(60)[1])}, "different inputs"),
    ],
)
def test_a_fit_that_cannot_be_made_is_refused(local, options, said):
    with pytest.raises(manifold.InvalidInput, match=said):
        adapters.fit(local, **{"pairs": pairs_of(*planted()[:2]), "name": "A", **options})
    assert adapters.ls(local) == []


def test_selections_and_named_edges_from_the_command_line(cli, local, tmp_path):
    x, y, _ = planted(40)
    for number, rows in enumerate(zip(x, y, strict=True)):
        older = local.add(rows[0], MODEL, 3, f"before {number}")
        local.add(rows[1], MODEL, 3, f"after {number}", parents=older)
    local.add(x[0], MODEL, 4, "deeper", parents="before 0")
    file, other = tmp_path / "pairs.safetensors", tmp_path / "edges.safetensors"
    told = cli("adapter", "pairs", "--x", "name/before*", "--y", "name/after*", "-o", file)
    assert "40 pairs in 40 groups" in told and "no conversation" in told
    arrays, about = safetensors.numpy.load_file(file), adapters.read_pairs(file).provenance
    assert np.array_equal(arrays["x"], np.float32(x)) and np.array_equal(arrays["y"], np.float32(y))
    assert about.sources[7] == {"x": local.get("before 7").id, "y": local.get("after 7").id}

    lineage = ["adapter", "pairs", "--model", MODEL, "--layer", 3, "-o", other]
    assert "No mount edge" in cli(*lineage, status=1)
    assert cli(*lineage, "--kind", "declared", "--json")["pairs"] == 40
    assert "exists" in cli(*lineage, "--kind", "declared", status=1)
    assert "Give --model" in cli(*lineage, "--x", "a", "--overwrite", status=2)
    with pytest.raises(manifold.Incompatible, match="one space"):
        adapters.pairs_from_selections(local, "before 0", "deeper")

    made = cli("adapter", "fit", other, "--name", "Edge", "--rank", 2, "--json")
    assert made["made_from"] == "lineage" and made["held_out"]["error"][1]["value"] < 0.05
    assert "has that name" in cli("adapter", "fit", file, "--name", "edge", status=1)
    assert "10 held-out pairs" in cli("adapter", "eval", made["id"][:8])
    assert "no weight for a LoRA" in cli(
        "adapter", "export", "Edge", "-o", tmp_path / "l", status=1
    )
    assert not (tmp_path / "l").exists()
    cli("adapter", "export", "Edge", "-o", tmp_path / "edge.safetensors")
    plain = safetensors.numpy.load_file(tmp_path / "edge.safetensors")
    np.testing.assert_allclose(
        x + x @ (plain["up"] @ plain["down"]).T + plain["offset"], y, atol=0.1
    )
    assert "Edge" in cli("adapter", "ls") and "Removed" in cli("adapter", "rm", "Edge")
    assert cli("adapter", "ls", "--json") == {"adapters": []}


def test_a_file_of_your_own(cli, tmp_path):
    (x, y, _), file = planted(), tmp_path / "own.npz"
    fit = ["adapter", "fit", file, "--name", "Own", "--model", MODEL, "--layer", 3]
    for arrays, said in [
        ({"X": x}, "Name one array X"),
        ({"X": x, "Y": y[:5]}, "Y must be [240, 12]"),
        ({"X": x, "Y": y * 1e300}, "not finite"),
        ({"X": x, "Y": y, "group": x[:, 0]}, "whole number for each"),
    ]:
        np.savez(file, **arrays)
        assert said in cli(*fit, status=1)
    np.savez(file, X=x, Y=y)
    assert "Say what X and Y are of" in cli(*fit[:5], status=1)
    assert "held out one by one" in cli(*fit)


def test_items_however_they_were_saved():
    records = [{"prompt": "Café ", "target": 4, "group": 1}, {"prompt": "b", "target": " c"}]
    expected = [
        PromptItem(prompt="Café ", target="4", group="1"),
        PromptItem(prompt="b", target=" c"),
    ]
    lines = "\r\n\r\n".join(map(json.dumps, records))
    for data in (lines.encode("utf-16"), json.dumps(records).encode("utf-8-sig")):
        assert list(prompt_items.read_items(data).values()) == expected
    assert [each.prompt for each in prompt_items.read_items(b"[1] one\n\n two\n").values()] == [
        "[1] one",
        "two",
    ]
    with pytest.raises(manifold.InvalidInput, match="line 2: 'wanted' means nothing"):
        prompt_items.read_items(b'{"prompt": "a"}\n{"prompt": "a", "wanted": "b"}')
    with pytest.raises(manifold.InvalidInput, match="Line 1 is not valid JSON"):
        prompt_items.read_items(b'# My prompts\n{"prompt": "a"}\n')


def test_a_context_goes_before_the_prompt():
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
    assert prompt_items.with_context("Hi", "Note: ") == "Note: Hi"
    assert prompt_items.with_context([user], "Be brief.") == [system, user]
    assert prompt_items.with_context([system, user], "Now.")[0]["content"] == "Be brief.\nNow."
    assert prompt_items.with_context([system, user], [user]) == [system, user, user]
