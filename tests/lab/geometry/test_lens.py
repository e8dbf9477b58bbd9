"""The logit lens, against each architecture's own forward pass."""

import re

import numpy as np
import pytest
import torch

import manifold
from manifold.lab import geometry
from tests.support.tiny_models import (
    DEPTH,
    WIDTH,
    plain_pass,
    save_tiny_model,
    tiny_engine,
    tiny_model,
)

PROMPTS = ["Hello there", "<b>Goodbye</b> $x$"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("gemma4", {"final_logit_softcapping": 1.5}),
    ],
)
def test_the_last_layer_gives_the_models_own_logits(local, family, changes):
    model = tiny_model(family, **changes)
    engine = tiny_engine(model)
    runs = local.capture(engine, PROMPTS, "all")
    found = geometry.lens(local, engine, k=100)
    assert [variant.label for variant in found.variants] == PROMPTS
    for run, variant in zip(runs, found.variants, strict=True):
        logits = plain_pass(model, local.tokens(run.conversation, 1).token_ids)[0][-1]
        if changes:  # The cap is at work, so a lens that left it out would fail.
            assert 1.3 < logits.abs().max() < 1.5
        last = variant.layers[-1]
        assert (last.layer, last.state) == (DEPTH - 1, run.states[-1].id)
        chances, ids = logits.softmax(0), [token.id for token in last.tokens]
        np.testing.assert_allclose([t.probability for t in last.tokens], chances[ids], rtol=1e-4)
        np.testing.assert_allclose(chances[ids], chances.topk(100).values, rtol=1e-4)
        np.testing.assert_allclose(engine.unembed(run.states[-1].tensor)[0], logits, atol=1e-4)


def test_an_earlier_layer_goes_through_the_final_norm_and_the_head(local):
    engine = tiny_engine(model := tiny_model())
    (run,) = local.capture(engine, "Hello", [-1, 1], "all")
    (variant,) = geometry.lens(local, engine, run.states, row=2, k=3).variants
    for state, cell in zip(run.states, variant.layers, strict=True):
        with torch.no_grad():
            top = model.lm_head(model.model.norm(torch.tensor(state.tensor[2]))).softmax(0).topk(3)
        assert [token.id for token in cell.tokens] == top.indices.tolist()
        np.testing.assert_allclose([t.probability for t in cell.tokens], top.values, rtol=1e-4)


def test_what_the_head_cannot_read_is_refused(local):
    engine = tiny_engine()
    local.capture(engine, "Hello")
    foreign = local.add(np.ones(WIDTH), "other/model", 1)
    normed = local.add(np.ones(WIDTH), "tiny/llama", DEPTH - 1, site="final_norm")
    with pytest.raises(manifold.Incompatible, match="is from other/model"):
        geometry.lens(local, engine, foreign)
    with pytest.raises(manifold.Incompatible, match="after the final norm"):
        geometry.lens(local, engine, normed)
    assert "Left out 1 State" in geometry.lens(local, engine).warnings[0]


def test_the_command_writes_a_coloured_table_in_which_prompts_stay_text(cli, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    cli("capture", *PROMPTS, "--layers", "all", "--model", model)
    page, figure = tmp_path / "lens.html", tmp_path / "lens.svg"
    found = cli("geometry", "lens", "--model", model, "--html", page, "-o", figure, "--json")
    tops = [[cell["tokens"][0]["probability"] for cell in v["layers"]] for v in found["variants"]]
    shades = list(map(float, re.findall(r"--p: ([\d.]+)", page.read_text())))
    np.testing.assert_allclose(shades, np.transpose(tops).ravel(), atol=5e-4)
    assert "&lt;b&gt;Goodbye" in page.read_text() and "<b>" not in page.read_text()
    assert figure.read_text().count("<text") > 2 * DEPTH
    assert f"2: {PROMPTS[1]}" in cli("geometry", "lens", "--model", model)
