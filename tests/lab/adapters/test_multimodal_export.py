"""A LoRA loads under both classes of a multimodal checkpoint, whichever it was fitted under."""

import copy

import peft
import pytest
import torch

import manifold
from manifold.engines.protocol import Job, SamplingParams
from manifold.lab import adapters
from tests.support.multimodal import FAMILIES, both_classes, fit_lora, merged
from tests.support.tiny_models import assert_close, tiny_tokenizer

TOKENS = tiny_tokenizer().encode("Gnus")


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("fitted_under", [0, 1], ids=["text", "multimodal"])
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_it_under_either_class(local, tmp_path, family, fitted_under):
    models = both_classes(family)
    adapter = fit_lora(local, models[fitted_under])
    adapters.export(local, adapter, tmp_path / "lora")
    expected = logits(merged(models[fitted_under], adapter))
    for model in models:
        assert (logits(model) - expected).abs().max() > 0.01
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "lora")
        assert_close(logits(loaded), expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_torch_engine_loads_it_onto_the_checkpoint_without_a_warning(local, tmp_path, family):
    text, whole = both_classes(family)
    whole.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    adapters.export(local, adapter := fit_lora(local, text), tmp_path / "lora")
    engine = manifold.TorchEngine(tmp_path / "model", adapter=tmp_path / "lora")
    (done,) = engine.run(Job(["Gnus"], SamplingParams(1), keep_logits=True))
    assert_close(done.logits[0], logits(merged(text, adapter))[-1])
