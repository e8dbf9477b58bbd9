"""The code-word study's files. Its figures come from SmolLM2, and are not tested here."""

import json
import runpy

import pytest

from manifold.lab.experiments import design_file
from tests.support import ROOT
from tests.support.tiny_models import save_tiny_model

STUDIES = ROOT / "examples" / "experiments"


def items_in(name):
    return [json.loads(line) for line in (STUDIES / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["code-word", "few-rows"])
def test_the_reported_setting_is_one_that_was_swept_on_other_items(name):
    reported, sweep = (design_file.read(STUDIES / f"{name}{end}.toml") for end in ("", "-sweep"))
    assert reported.settings[0] in sweep.settings and len(reported.items) >= 100
    for field in ("prompt", "target"):
        assert not {getattr(i, field) for i in reported.items} & {
            getattr(i, field) for i in sweep.items
        }


def test_the_items_are_the_generators_and_training_holds_none_of_them():
    made = runpy.run_path(str(STUDIES / "make_items.py"))
    held_out = items_in("held-out")
    assert list(made["items"](**made["HELD_OUT"])) == held_out
    assert list(made["items"](**made["TUNING"])) == items_in("tuning")

    taught = runpy.run_path(str(STUDIES / "learned_prefix.py"))["training_items"](2000)
    for field in ("prompt", "target"):
        assert not {item[field] for item in taught} & {item[field] for item in held_out}


def test_the_projection_trains_and_is_tested_with_controls(tmp_path, monkeypatch, capsys):
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items_in("tuning")[:2])))
    options = ["--model", save_tiny_model(tmp_path / "org" / "tiny"), "--layer", 1, "--steps", 2]
    words = ["study", tmp_path / "store", *options, "--items", tmp_path / "items.jsonl"]
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    runpy.run_path(str(STUDIES / "learned_prefix.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Shown: the source was applied." in printed
    assert "Shown: the source changed the output on 2 of 2 items." in printed
    assert "Could not be tested: whether the source beats an unrelated State." in printed
