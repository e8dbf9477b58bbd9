"""The stacking and concept-attention studies, on a tiny random model."""

import importlib

import numpy as np
import pytest
import torch

import manifold
from tests.support import ROOT
from tests.support.tiny_models import plain_pass, save_tiny_model, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "experiments")
    return importlib.import_module


def test_stacking_scores_what_the_model_says_and_records_its_lineage(
    study, model, tmp_path, capsys
):
    arguments = [str(tmp_path / "lab"), "--model", model, "--items", "1"]
    answers = study("stacking").main(arguments)
    assert "| 8 mounts, backwards | 0 |" in capsys.readouterr().out
    assert answers["rival before"] != answers["rival after"]
    assert answers["8 mounts, forwards"] != answers["8 mounts, backwards"]

    store = manifold.open(tmp_path / "lab")
    [fact] = [
        p.text for p in store.propositions() if p.text.startswith("The code word is ") and p.span[0]
    ][:1]
    tokens = tiny_tokenizer().encode(fact.removesuffix("."))
    logits, _ = plain_pass(tiny_model(), tokens)
    asked = len(tiny_tokenizer().encode("The code word is"))
    expected = torch.log_softmax(logits, -1)[range(asked - 1, len(tokens) - 1), tokens[asked:]]
    assert answers["no State"][0].log_probability == pytest.approx(expected.sum().item(), abs=1e-3)

    receipts = store.receipts()
    assert all(each.verified and each.positions == "prefix" for each in receipts)
    mounted = store.lineage.descendants(receipts[-1].source, kinds="mount")
    assert mounted.states
    with pytest.raises(SystemExit):
        study("stacking").main(arguments)
    assert "already holds States" in capsys.readouterr().err


def test_concept_attention_runs_and_never_mounts_the_sibling(study, model, tmp_path, capsys):
    values = study("concept_attention").main([str(tmp_path), "--model", model, "--items", "1"])
    assert "| chance |" in capsys.readouterr().out
    assert all(np.isfinite(each).all() for each in values.values())
    assert values["the right sentence", "tight gain"] != 0

    store = manifold.open(tmp_path)
    facts = [p for p in store.propositions() if p.text.startswith("The code word is ")]
    own, sibling = (each.states[0] for each in facts)
    sources = {receipt.source for receipt in store.receipts()}
    assert own in sources and sibling not in sources and len(sources) == 6


@pytest.mark.parametrize("attend", [True, False])
def test_the_study_mounts_what_recall_plans(study, model, tmp_path, monkeypatch, attend):
    tokenizer = tiny_tokenizer().backend_tokenizer
    monkeypatch.setattr("manifold.codecs.tokenizers._cached", lambda _: tokenizer)
    module = study("concept_attention")
    bench = study("facts").Bench.from_command_line("A study", 6, [str(tmp_path), "--model", model])
    for number in range(2, 6):
        item = module.Item(bench, number)
        for size in (1, 2):
            budget = item.budget(size)
            mounts = item.mounts(item.by_words(attend).sentences, budget)
            offers = item.recall(item.question, attend=attend, engine_kind="torch", max_rows=budget)
            assert 0 < sum(len(mount.rows) for mount in mounts) <= budget
            assert [(o.state.id, o.mount.rows) for o in offers] == [
                (mount.source.id, mount.rows) for mount in mounts
            ]
