"""What would mislead: unlike or repeated prompts, conversations, a continuum, unreadable labels."""

import warnings

import numpy as np
import pytest

import manifold
from manifold.ingest.sources import read_prompts
from manifold.lab import figures, geometry
from manifold.lab.geometry import bootstrap, rendering, studies, trajectory
from tests.support.tiny_models import tiny_engine


def test_uneven_counts_repeats_and_absent_layers_are_warned_of(local):
    rows = np.random.default_rng(0).normal(size=(14, 8))
    local.add_many(rows[:6], "a", 1)
    local.add_many(rows, "b", 1)
    absent, uneven = geometry.divergence(local, "a", "b", layers=[1, 99]).warnings
    assert "[99]" in absent and "6 States where the other has 14" in uneven
    local.add_many(rows[:6], "a", 1)
    assert "identical" in geometry.divergence(local, "a").warnings[0]


def test_copies_in_a_conversation_do_not_narrow_the_interval():
    def interval(terms, *conversations):
        stem = bootstrap.Stem(range(len(terms)), terms, *conversations)
        (found,) = bootstrap.layer_divergences({(0, 0): [stem]}, 0, said := [])
        return np.log(found.interval[1] / found.distance) if found.interval else said[0]

    terms, of = np.random.default_rng(0).uniform(0.1, 0.3, 20), np.arange(20).repeat(5)
    assert interval(terms[of], of.tolist()) == pytest.approx(interval(terms), rel=0.1)
    assert "5 conversations" in interval(terms[of][:20], of[:20].tolist())


def test_recorded_conversations_are_the_unit(local, shared_data):
    local.ingest(shared_data / "captures")
    assert geometry.divergence(local).unit == "conversation"


def test_a_basin_needs_a_gap():
    random = np.random.default_rng(0)

    def p(places):
        line = places[:, None] * random.normal(size=16)
        return trajectory.find_clusters(line + 0.02 * random.normal(size=line.shape), 0).p

    assert sum(p(random.uniform(size=30)) <= 0.05 for _ in range(8)) <= 1
    assert p(random.uniform(size=30) + np.arange(30) % 2 * 2) <= 0.05


def test_the_lens_prefers_one_position_and_repeated_prompts_are_warned_of(local):
    engine = tiny_engine()
    for _ in range(2):
        local.capture(engine, ["a", "b"], "all", policy="mean")
    local.capture(engine, "c", "all")
    assert [variant.label for variant in geometry.lens(local, engine).variants] == ["c"]
    assert len(geometry.lens(local, engine, policy="mean").variants) == 4
    assert "repeated prompts" in " ".join(geometry.divergence(local).warnings)


def test_prompts_and_bands_are_not_guessed(tmp_path):
    (file := tmp_path / "c.jsonl").write_text('{"prompt": "a"}\n\n"b"\n')
    assert read_prompts(file) == ["a", "b"]
    file.write_text('{"prompt": "a"}\n{"other": "b"}')
    with pytest.raises(manifold.InvalidInput, match="Line 2 has no prompt"):
        read_prompts(file)
    file.write_text('[\n  {"prompt": "a"},\n  {"prompt": "b"}\n]')
    assert read_prompts(file) == ["a", "b"]
    file = file.rename(tmp_path / "c.txt")
    assert read_prompts(file) == ["a", "b"]
    file.write_text('Title\n{"prompt": "a"}')
    with pytest.raises(manifold.InvalidInput, match="a line starts like it"):
        read_prompts(file)
    with pytest.raises(manifold.InvalidInput, match=r"range\(0, 3\)"):
        dict(studies._engine_options("adapter", [(0, 2)]))


def test_labels_stay_readable(tmp_path):
    labels = [f"Please explain the selection to {who} now. Beacon:" for who in ("a crew", "me")]
    assert rendering.strip_common_words(labels) == ["…a crew…", "…me…"]
    (drawn := figures.new_figure(2, 1)).suptitle("日本語")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "日本語" in figures.to_svg(drawn) and not caught
        figures.save(drawn, tmp_path / "a.png")
    assert ["boxes" in str(each.message) for each in caught] == [True]


def test_variants_that_differ_early_in_a_long_prompt_are_told_apart(local):
    engine, ending = tiny_engine(), " tell us" * 9
    local.capture(engine, [f"Now {who},{ending}" for who in ("pilot", "cook")])
    labels = [variant.label for variant in geometry.lens(local, engine).variants]
    assert rendering.strip_common_words(labels) == ["…pilot,…", "…cook,…"]
