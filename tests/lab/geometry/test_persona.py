"""A study of a model and its LoRA, and the LoRA turned off in a band."""

import importlib
import sqlite3

import numpy as np
import peft
import pytest
from scipy.spatial.distance import pdist

import manifold
from manifold.lab import geometry
from tests.support import ROOT
from tests.support.tiny_models import (
    DEPTH,
    plain_pass,
    save_tiny_lora,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
)

VARIANTS = ["hi there", "hi, there", "hello there", "hey <i>you</i>", "hi again", "oh, hi"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("persona")
    (folder / "hi.txt").write_text("\r\n\r\n".join(VARIANTS), encoding="utf-16")
    return folder / "hi.txt", save_tiny_model(folder / "base"), save_tiny_lora(folder / "lora")


def test_a_band_is_off_as_if_its_weights_were_zero(local, files):
    found = geometry.run(
        local, *files, off=[[1, 2]], template="A: {}\nB:", max_tokens=5, trace_layers=[1], name="Hi"
    )
    base, whole, partly = found.arms
    assert partly.model == f"{whole.model}-off-1to2" and whole.model.startswith(f"{base.model}+")

    def distances(model):
        prompts = [tiny_tokenizer().encode(f"A: {variant}\nB:") for variant in VARIANTS]
        passes = [plain_pass(model, prompt)[1] for prompt in prompts]
        return np.array([pdist([p[n][-1] for p in passes], "cosine").mean() for n in range(DEPTH)])

    adapted = peft.PeftModel.from_pretrained(tiny_model(), files[2]).get_base_model()
    of_base, of_whole = distances(tiny_model()), distances(adapted)
    for name, weight in adapted.model.layers[1:3].named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    of_part = distances(adapted)
    for divergence, expected in (
        (whole.divergence, of_whole / of_base),
        (partly.divergence, of_part / of_base),
        (partly.against_adapter, of_part / of_whole),
    ):
        embedding, *blocks = divergence.layers
        assert divergence.paired and (embedding.distance, embedding.ratio) == (0, None)
        np.testing.assert_allclose([each.ratio for each in blocks], expected, rtol=1e-3)
    assert abs(of_part[2] / of_whole[2] - 1) > 0.01

    assert [len(curves.curves) for curves in partly.trajectories] == [len(VARIANTS)]
    assert local.get(partly.trajectories[0].curves[0].state).model == partly.model
    assert geometry.get(local, "hi") == found
    page = geometry.html(found)
    assert page.count("<svg") == 3 + 3 and "&lt;i&gt;you" in page and "<i>" not in page


def test_the_commands_keep_a_study_and_verify_notices_its_damage(cli, local, files):
    prompts, model, lora = files
    run = ["geometry", "run", prompts, "--model", model, "--adapter", lora, "--max-tokens", 0]
    made = cli(*run, "--off", "0-1", "--template", "{}\\n", "--name", "First", "--json")
    assert made["protocol"]["template"] == "{}\n" and made["arms"][0]["trajectories"] == []
    assert cli("geometry", "report", "first", "--json") == made
    assert "Adapter off in 0 to 1" in cli("geometry", "report", made["id"][:8])
    assert "has that name" in cli(*run, "--name", "first", status=1)
    assert "First" in cli("geometry", "ls") and local.verify().is_sound

    with sqlite3.connect(local.path / "catalog.sqlite") as catalog:
        catalog.execute("UPDATE artifacts SET content = substr(content, 2)")
    assert "study First" in cli("verify", status=1)
    assert "does not match its hash" in cli("geometry", "report", "first", status=1)
    cli("geometry", "rm", "first")
    assert geometry.ls(local) == [] and len(local) == 3 * len(VARIANTS) * (DEPTH + 1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"template": "no place"}, "needs one {}"),
        ({"off": [[DEPTH]]}, "A layer of the adapter"),
        ({"off": [1, 2]}, "list of bands"),
        ({"trace_layers": [DEPTH]}, "A trace's layer"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_a_bad_study_stores_nothing(local, files, options, said):
    with pytest.raises(manifold.InvalidInput, match=said):
        geometry.run(local, *files, **options)
    assert len(local) == 0


def test_a_repeated_variant_is_refused(local, files, tmp_path):
    (tmp_path / "twice.txt").write_text("a\nb\na\n")
    with pytest.raises(manifold.InvalidInput, match="3 lines, of which 2 differ"):
        geometry.run(local, tmp_path / "twice.txt", files[1])


def test_an_adapter_that_replaces_weights_cannot_be_turned_off(files, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    peft.get_peft_model(tiny_model(), config).save_pretrained(tmp_path)
    with pytest.raises(manifold.Incompatible, match="Only a plain LoRA"):
        manifold.TorchEngine(files[1], adapter=tmp_path, adapter_off=[0])


def test_the_example_trains_a_persona_and_turns_it_off(files, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples" / "persona")
    example = importlib.import_module("study")
    example.train(str(files[1]), tmp_path / "beacon", epochs=2)
    example.main(tmp_path, str(files[1]), bands=2, max_tokens=0)
    base, whole, *partly = (
        float(line.split()[-2]) for line in capsys.readouterr().out.splitlines()[-4:]
    )
    assert whole < min(partly) <= max(partly) < base
