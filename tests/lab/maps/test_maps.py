"""Maps in a store: pairs, the split, mapped States, and the commands."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import manifold
from manifold import limits
from manifold.codecs import pair_lists
from manifold.lab import maps, pairs, splits
from tests.support import ROOT, ids, write_deposit, write_transcript
from tests.support.tiny_models import save_tiny_model, tiny_engine

A, B = "model/org/a@3", "model/org/b@5"


@pytest.fixture
def planted(local):
    """Two spaces of other widths and far from the origin, one a noisy image of the other."""
    random = np.random.default_rng(0)
    x, matrix = np.float32(random.normal(size=(200, 12)) + 30), random.normal(size=(12, 8))
    y = np.float32(x @ matrix - 7 + 0.5 * random.normal(size=(200, 8)))
    a, b = local.add_many(x, "org/a", 3), local.add_many(y, "org/b", 5)
    listed = [(a[n], b[n], f"talk {n // 5}") for n in range(200)]
    return SimpleNamespace(x=x, y=y, a=a, b=b, matrix=matrix, pairs=listed)


def test_the_scores_and_the_image_are_those_of_a_plain_fit_on_the_training_part(local, planted):
    found = maps.fit(local, pairs=planted.pairs, strength=0, held_out=50)
    held = np.isin(planted.a, [source for source, _ in found.held_out_pairs])
    assert held.sum() == 50 and set(held.reshape(40, 5).sum(axis=1)) == {0, 5}
    assert (found.unit, found.training.groups, found.held_out.groups) == ("group", 30, 10)

    x, y = np.c_[planted.x, np.ones(200)], np.float64(planted.y)
    predicted, centre = x[held] @ np.linalg.lstsq(x[~held], y[~held])[0], y[~held].mean(axis=0)
    r2 = 1 - ((predicted - y[held]) ** 2).sum() / ((y[held] - centre) ** 2).sum()
    unit = (y[held] - centre) / np.linalg.norm(y[held] - centre, axis=1, keepdims=True)
    top1 = (((predicted - centre) @ unit.T).argmax(axis=1) == range(50)).mean()
    assert (found.score.r2, found.score.top1) == pytest.approx((r2, top1))
    assert (found.mean.r2, found.mean.top1) == pytest.approx((0, 1 / 50))
    assert found.accepted and found.shuffled.r2 < 0 and not found.warnings

    images = maps.apply(local, found, np.array(planted.a)[held].tolist())
    assert np.allclose(np.concatenate([each.tensor for each in images]), predicted, atol=1e-4)
    assert not any(each.warnings for each in images)
    assert maps.fit(local, pairs=planted.pairs, strength=0, held_out=50).id == found.id
    assert len(maps.ls(local)) == 1


def test_a_mapped_state_is_the_child_of_its_input_and_says_when_it_is_doubtful(local, planted):
    found = maps.fit(local, A, B, in_order=True, name="a to b")
    assert found.unit == "pair" and "no conversation" in found.warnings[0]
    taught = next(each for each in planted.a if each not in dict(found.held_out_pairs))
    local.lineage.declare_root(taught)
    image = maps.apply(local, "A-to-B", taught, name="Image")
    assert (image.space, image.width, image.ancestry) == (("org/b", 5, "residual"), 8, "recorded")
    assert image.metadata["map"] == found.id and "trained on this input" in image.warnings[0]
    assert [(e.parent, e.kind) for e in local.lineage.ancestors(image).edges] == [
        (taught, "mapped")
    ]
    assert ids(local.lineage.descendants(taught).states) == [image.id]

    local.rename_model("org/a", "org/first")
    local.rename_model("org/b", "org/second")
    assert maps.apply(local, found, taught).id == image.id and len(local) == 401
    with pytest.raises(manifold.Conflict, match="mapped before"):
        maps.apply(local, found, taught, name="Other")
    # A pattern leaves mapped States out, or a map would be scored on another's predictions.
    assert maps.fit(local, A, B, in_order=True).score == found.score

    rows = np.float32([planted.x[0] * 40, planted.x[1], planted.x[2]])
    trace = maps.apply(local, found, local.add(rows, "org/a", 3))
    assert trace.policy == "all" and np.allclose(trace.tensor[1:], planted.y[1:3], atol=2.5)
    assert "row by row" in trace.warnings[0] and "extrapolates for 1 row" in trace.warnings[1]
    last = local.add(planted.x[0] + 0.1, "org/a", 3, policy="last")
    assert "policy is last" in maps.apply(local, found, last).warnings[0]

    count = len(local)
    for stranger in (planted.b[0], local.add(rows, "org/a", 4), local.add(rows, "org/c", 3)):
        with pytest.raises(manifold.Incompatible, match="takes States of org/first layer 3"):
            maps.apply(local, found, [planted.a[7], stranger])
    assert len(local) == count + 2


def test_the_edge_between_models_survives_what_other_edges_survive(local, planted, tmp_path):
    found, parent = maps.fit(local, pairs=planted.pairs), planted.a[0]
    local.lineage.declare_root(parent)
    image = maps.apply(local, found, parent)
    (offer,) = local.recall(vector=image.tensor[0], within=image)
    assert offer.state.id == image.id and offer.mount.layer == 5
    assert any("a map's prediction" in warning for warning in offer.mount.warnings)
    with pytest.raises(manifold.Incompatible):
        local.lineage.link(planted.a[1], image)

    with manifold.open(tmp_path / "other") as other:
        for state in (image, parent):
            local.export(state, tmp_path / f"{local.get(state).layer}.safetensors")
            assert not other.ingest(tmp_path / f"{local.get(state).layer}.safetensors").failed
        assert [edge.kind for edge in other.lineage.ancestors(image.id).edges] == ["mapped"]
        assert other.get(image.id).metadata["map"] == found.id

    local.remove(image)
    assert maps.apply(local, found, parent).ancestry == "recorded"
    erased = local.erase(parent)
    assert not erased.remains and local.get(image).ancestry == "broken"
    assert "Any map that was made from it is unchanged." in erased.notes
    local.lineage.unlink(parent, image)
    assert maps.remove(local, found).id == found.id and not maps.ls(local)
    assert local.get(image).ancestry == "unknown"


def test_a_name_never_moves(local, planted):
    numbered = [(a, b, n // 5) for n, (a, b, _) in enumerate(planted.pairs)]
    asked = {"pairs": numbered, "held_out": range(5), "strength": 1}
    names = [maps.fit(local, **asked, name=name).name for name in (None, "One", "one", None)]
    assert names == [None, "One", "One", "One"]
    with pytest.raises(manifold.Conflict, match="made before"):
        maps.fit(local, **asked, name="Two")
    assert [(each.name, each.held_out.pairs) for each in maps.ls(local)] == [("One", 25)]


@pytest.mark.parametrize(
    "sessions, unit", [((10, 10), "session"), ((1, 10), "session"), ((1, 1), "pair")]
)
def test_sessions_are_kept_whole_or_named(local, sessions, unit):
    random = np.random.default_rng(0)
    for model, count in zip("ab", sessions, strict=True):
        rows = random.normal(size=(10, 16)).repeat(12, 0) + 0.1 * random.normal(size=(120, 16))
        for n, part in enumerate(np.split(rows, count)):
            local.add_many(part, f"org/{model}", 0, session=f"{model}{n}")
    found = maps.fit(local, "model/org/a", "model/org/b", in_order=True)
    assert found.unit == unit and (found.score.r2 > 0.9) == (unit == "pair")
    assert ("a0" in "".join(found.warnings)) == (sessions[0] == 1)
    assert unit == "pair" or not found.accepted


def test_a_map_that_fails_is_kept_and_cannot_be_applied(local, planted, cli):
    local.add_many(np.random.default_rng(1).normal(size=(200, 8)), "org/noise", 0)
    said = cli("map", "fit", A, "model/org/noise", "--in-order", "--name", "Noise", status=1)
    assert said.index("Not shown: that the map beats the training mean.") < said.index("\n  map ")
    assert "top-1           The share of predictions" in said and "does not" not in said
    (kept,) = cli("map", "ls", "--json")["maps"]
    assert not kept["accepted"] and kept["score"]["r2"] < 0.02
    assert "cannot be applied" in cli("map", "apply", "noise", planted.a[0], status=1)
    assert len(local) == 600


def test_the_commands_read_a_file_of_pairs_and_draw(local, planted, cli, tmp_path):
    rows = ["Pairs;;", "Group;Source;Target", *(f"{g};{a[:12]};{b}" for a, b, g in planted.pairs)]
    (sheet := tmp_path / "pairs.csv").write_text("\r\n".join([*rows, ";;"]), encoding="utf-16")
    records = [dict(zip(("source", "target", "group"), p, strict=True)) for p in planted.pairs]
    lines = write_transcript(tmp_path / "pairs.jsonl", records)
    hold = [word for n in range(8) for word in ("--held-out-group", f"talk {n}")]
    found = cli("map", "fit", "--pairs", sheet, *hold, "--method", "procrustes", "--json")
    assert [source for source, _ in found["held_out_pairs"]] == planted.a[:40]
    assert found["id"][:8] in cli("map", "fit", "--pairs", lines, *hold, "--method", "procrustes")

    assert "can be applied" in cli("map", "report", found["id"], "-o", tmp_path / "map.svg")
    assert f"top-1 {found['score']['top1']:.3f}" in (tmp_path / "map.svg").read_text()
    made = cli("map", "apply", found["id"], *planted.a[:2], "--json")["states"]
    assert [each["parent"] for each in made] == planted.a[:2]
    assert "Removed" in cli("map", "rm", found["id"]) and "0 maps" in cli("map", "ls")


def test_what_cannot_be_fitted_is_refused_with_the_cause(local, planted, monkeypatch):
    a, b, listed = planted.a, planted.b, planted.pairs
    last = local.add(planted.x[0], "org/a", 3, policy="last")
    for message, asked in {
        "30 pairs in 6 groups leave 5 in 1 to train on, and 25 in 5": {"pairs": listed[:30]},
        "200 pairs in 4 groups": {"pairs": [(a[n], b[n], n // 50) for n in range(200)]},
        "200 pairs in 1 group": {"pairs": [(a[n], b[n], f"A{' ' * (n + 1)}b") for n in range(200)]},
        "Left out 190 pairs": {"pairs": listed[:10] * 20},
        "There are no pairs": {"pairs": []},
        "None of 200 sources has the text": {"source": a, "target": b},
        "200 sources and 199 targets": {"source": a, "target": b[1:], "in_order": True},
        "Both sides are in": {"source": a, "target": a[::-1], "in_order": True},
        "more than one space": {"pairs": [*listed, (b[0], a[0], "x")]},
        "one policy": {"pairs": [*listed, (last, b[0], "x")]},
        "only a list": {"source": a, "pairs": listed},
        "Pair 2: No State": {"pairs": [listed[0], ("nobody", b[0], "x")]},
        "Pair 1 is": {"pairs": a},
        "one has a group": {"pairs": [listed[0], listed[1][:2]]},
        "called 'talk 99'": {"pairs": listed, "held_out": ["talk 99"]},
        "nan cannot be held out": {"pairs": listed, "held_out": float("nan")},
        "strength cannot be nan": {"pairs": listed, "strength": float("nan")},
        "Only ridge": {"pairs": listed, "method": "procrustes", "strength": 1},
    }.items():
        with pytest.raises(manifold.ManifoldError, match=message):
            maps.fit(local, **asked)
    monkeypatch.setattr(limits, "MAP_VALUES", 2000)
    with pytest.raises(manifold.TooLarge, match="takes 100 pairs, not 200"):
        maps.fit(local, pairs=listed)
    assert not maps.ls(local)


@pytest.mark.parametrize(
    "content, message",
    [
        ("a,b\nc,d", "lacks a `source`"),
        ("source,target\na,", "Line 2 lacks"),
        ("source,target,conversation\na,b,c", "'conversation', but no `group`"),
        ('{"source": 1, "target": "b"}', "must be text"),
        ('[["a", "b"]]', "is not like"),
    ],
)
def test_a_doubtful_file_of_pairs_is_refused(content, message):
    with pytest.raises(manifold.InvalidInput, match=message):
        list(pair_lists.decode(content.encode()))


def ingest_talks(store, folder, model, talks, **metadata):
    """Ingest talks of prompts and replies in turn. Returns the States by talk and reply."""
    turns = []
    for name, texts in talks.items():
        for number, text in enumerate(texts):
            turns.append({"conversation": f"{model}{name}", "speaker": "user", "text": text})
            if number % 2:
                request = f"{model}{name}{number // 2}"
                turns[-1] |= {"speaker": "assistant", "request_id": request}
                write_deposit(folder / model, request, model=f"org/{model}", **metadata)
    write_transcript(folder / model / "talks.jsonl", turns)
    assert not store.ingest(folder / model).failed
    return store.select(f"model/org/{model}")


@pytest.mark.parametrize(
    "policy, expected", [("last", {"x0", "x1"}), ("first", {"x0", "x1", "y0"})]
)
def test_states_pair_by_all_that_their_models_had_read(local, inbox, policy, expected):
    x = ["Hello.", "Hi.", "Go on.", "Well."]
    ours = {"x": x, "y": ["Why?", "Because.", "Go on.", "Well."], "z": ["Ours.", "Yes."]}
    theirs = {"y": ["Why?", "Why not?", "Go on.", "Well."], "x": x, "z": ["Theirs.", "Yes."]}
    sources = ingest_talks(local, inbox, "a", ours, token_reduce=policy)
    targets = ingest_talks(local, inbox, "b", theirs, token_reduce=policy)
    found = pairs.by_text(local.storage, sources, targets)
    both = {(p.source.request_id[1:3], p.target.request_id[1:3]) for p in found.pairs}
    assert both == {(each, each) for each in expected}
    assert f"Left out {5 - len(expected)} sources" in found.warnings[0]


def test_no_conversation_and_no_text_is_on_both_sides(local, inbox):
    talks = {name: ["Hello.", "Hi.", f"Is it {name}?", "No.", "Why?", name] for name in "pqrstu"}
    sources = ingest_talks(local, inbox, "a", talks | {"v": ["is it  P?", "no."]})
    later = [state for state in sources if state.ancestry != "root" or state.conversation == "av"]
    targets = local.add_many(np.random.default_rng(0).normal(size=(13, 4)), "org/b", 0)
    given = pairs.in_order(later, local.select(targets)).pairs
    for seed in range(8):
        split = splits.split(local.storage, given, 0.5, seed, min_pairs=1, min_groups=1)
        taught = {pair.source.conversation for pair in split.training.pairs}
        held = {pair.source.conversation for pair in split.held_out.pairs}
        assert not taught & held and ("ap" in held) == ("av" in held)
        assert split.unit == "conversation"
        assert split.training.group_count + split.held_out.group_count == 6

    # A greeting that all share is kept once, and does not join them.
    by_text = pairs.by_text(local.storage, sources, ingest_talks(local, inbox, "c", talks)).pairs
    split = splits.split(local.storage, by_text, 0.5, min_pairs=1, min_groups=3)
    assert len(split.training.pairs) + len(split.held_out.pairs) == 13


def test_captured_traces_pair_by_text_and_a_mounted_run_does_not(local):
    engine, random = tiny_engine(batch_size=64), np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefgh"), 6)) for _ in range(60)]
    early = [run.states[0] for run in local.capture(engine, texts, 0, "all")]
    late = [run.states[0] for run in local.capture(engine, texts[::-1], 1, "all")][::-1]
    found = maps.fit(local, early, late[::-1], reduce="rest", strength=0.01)
    assert (found.pairing, found.source.policy, found.accepted) == ("text", "mean", True)
    assert set(found.held_out_pairs) < set(zip(ids(early), ids(late), strict=True))

    held = np.isin(ids(early), [source for source, _ in found.held_out_pairs])
    means = np.array([trace.tensor[1:].mean(axis=0) for trace in late])
    images = maps.apply(local, found, [e for e, out in zip(early, held, strict=True) if out])
    errors = np.array([image.tensor[1:].mean(axis=0) for image in images]) - means[held]
    spread = means[held] - means[~held].mean(axis=0)
    assert found.score.r2 == pytest.approx(1 - (errors**2).sum() / (spread**2).sum(), abs=1e-4)

    reduced = local.derive.reduce(late[0])
    options = {"layers": 1, "policy": "first", "max_tokens": 1}
    (mounted,) = local.generate(engine, texts[1], early[2], **options).states
    (plain,) = local.generate(engine, texts[2], **options).states
    paired = pairs.by_text(local.storage, early[:3], [mounted, plain, reduced]).pairs
    assert {pair.target.id for pair in paired} == {plain.id, reduced.id}


def test_the_study_holds_out_whole_conversations_and_mounts(tmp_path, monkeypatch, capsys):
    random = np.random.default_rng(0)
    said = ["".join(random.choice(list("abcdefgh"), 6)) for _ in range(130)]
    turns = [{"conversation": f"c{n // 3}", "text": text} for n, text in enumerate(said)]
    models = [save_tiny_model(tmp_path / "org" / name) for name in "ab"]
    words = ["study", tmp_path / "store", "--source", models[0], "--target", models[1]]
    words += ["--source-layers", 0, "--target-layers", 1, "--held-out", 25, "--items", 2]
    words += ["--transcript", write_transcript(tmp_path / "talks.jsonl", turns)]
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    monkeypatch.syspath_prepend(ROOT / "examples" / "maps")
    runpy.run_path(str(ROOT / "examples" / "maps" / "map_models.py"), run_name="__main__")
    assert capsys.readouterr().out.count("applied=True") == 5
    with manifold.open(tmp_path / "store") as store:
        assert [each.held_out.pairs for each in maps.ls(store)][-2:] == [25, 25]
