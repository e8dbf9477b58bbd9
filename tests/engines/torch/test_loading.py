"""How the in-process engine loads and names a model, and what it refuses."""

import json
import re
import shutil
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

from manifold import Incompatible, InvalidInput, NotFound, Unavailable
from manifold.engines.protocol import CaptureParams, Job, ModelCard, SamplingParams
from manifold.engines.torch import TorchEngine
from manifold.schemas import names
from tests.support import output_of, python
from tests.support.tiny_models import (
    DEPTH,
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    save_tiny_lora,
    save_tiny_model,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

JOB = Job(["Hello"], SamplingParams(4, 4), CaptureParams(None, "all", "both"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "org" / "base")


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return save_tiny_lora(tmp_path_factory.mktemp("adapters") / "tuned")


def test_a_folder_loads_quietly_under_its_absolute_path(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder.parent)
    capfd.readouterr()
    engine = TorchEngine("base", device="cpu")
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.is_progress_bar_enabled()
    assert engine.describe() == ModelCard(
        str(folder), "transformers", WIDTH, DEPTH, "LlamaForCausalLM", str(folder)
    )
    assert_close(captured(engine.run(JOB)[0]), captured(tiny_engine().run(JOB)[0]))


def test_a_multimodal_checkpoint_runs_as_its_language_model(tmp_path):
    engine = TorchEngine(save_tiny_model(tmp_path, "gemma4-vision"), device="cpu")
    assert_close(captured(engine.run(JOB)[0]), captured(tiny_engine("gemma4-vision").run(JOB)[0]))


@pytest.mark.parametrize(
    ("asked", "dtype"),
    [(None, torch.float32), ("bfloat16", torch.bfloat16), (torch.float64, torch.float64)],
)
def test_a_cpu_runs_float32_unless_asked(tmp_path, asked, dtype):
    engine = TorchEngine(save_tiny_model(tmp_path, dtype=torch.bfloat16), device="cpu", dtype=asked)
    assert captured(engine.run(JOB)[0]).dtype == dtype


def test_an_adapter_runs_as_its_merged_weights_do(folder, lora):
    merged = peft.PeftModel.from_pretrained(tiny_model(), lora).merge_and_unload()
    wrapped = peft.PeftModel.from_pretrained(tiny_model(), lora)
    for engine in (TorchEngine(folder, adapter=lora, device="cpu"), tiny_engine(wrapped)):
        [completion] = engine.run(JOB)
        tokens = fed_tokens(completion)
        assert_close(captured(completion), plain_pass(merged, tokens)[1][DEPTH - 1])
        assert (captured(completion) - plain_pass(tiny_model(), tokens)[1][DEPTH - 1]).norm() > 1


def test_an_adapter_is_named_for_its_content(folder, lora, tmp_path):
    moved = shutil.copytree(lora, tmp_path / "moved" / "tuned")
    retrained = save_tiny_lora(tmp_path / "retrained" / "tuned", seed=1)
    rescaled = shutil.copytree(lora, tmp_path / "rescaled" / "tuned")
    config = rescaled / "adapter_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "lora_alpha": 1}))
    name, same, *others = (
        TorchEngine(folder, adapter=each).describe().model
        for each in (lora, moved, retrained, rescaled)
    )
    assert re.fullmatch(r"org/base\+tuned-[0-9a-f]{8}", name)
    assert not names.is_host_path(name)
    assert name == same
    assert name not in others


def test_a_model_in_training_runs_without_dropout():
    engine = tiny_engine(tiny_model("gpt2").train())
    assert torch.equal(captured(engine.run(JOB)[0]), captured(tiny_engine("gpt2").run(JOB)[0]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "./nowhere"}, NotFound, "no folder at ./nowhere"),
        ({"model": "not a hub id"}, NotFound, "Check the hub id"),
        ({"model": 7}, InvalidInput, "must be text"),
        ({"adapter": "./nowhere"}, NotFound, "the adapter's folder"),
        ({"device": "gpu"}, InvalidInput, "cannot use the device 'gpu'"),
        ({"device": "cuda:99"}, InvalidInput, "cannot use the device 'cuda:99'"),
        ({"dtype": "int8"}, InvalidInput, "bfloat16, float16, float32, float64"),
        ({"batch_size": 0}, InvalidInput, "batch_size"),
    ],
)
def test_bad_arguments_are_refused(folder, options, error, message):
    with pytest.raises(error, match=message):
        TorchEngine(**{"model": folder, **options})


def test_a_loaded_model_is_never_named_by_guess_or_given_an_adapter(lora):
    for options in ({"name": "m"}, {"tokenizer": tiny_tokenizer()}):
        with pytest.raises(InvalidInput, match=r"Give name=.* and tokenizer="):
            TorchEngine(tiny_model(), **options)
    with pytest.raises(InvalidInput, match="would change your loaded model"):
        tiny_engine(adapter=lora)


def without_a_weight(source, copy, file):
    weights = safetensors.torch.load_file(source / file)
    weights.popitem()
    safetensors.torch.save_file(weights, shutil.copytree(source, copy) / file)
    return copy


def test_checkpoints_that_would_run_wrongly_are_refused(folder, lora, tmp_path):
    with pytest.raises(InvalidInput, match="lacks 1 weight"):
        TorchEngine(without_a_weight(folder, tmp_path / "a", "model.safetensors"))
    with pytest.raises(Incompatible, match="missing adapter keys"):
        TorchEngine(
            folder, adapter=without_a_weight(lora, tmp_path / "b", "adapter_model.safetensors")
        )
    with pytest.raises(Incompatible, match="the model that it was trained on"):
        TorchEngine(save_tiny_model(tmp_path / "c", hidden_size=16), adapter=lora)
    with pytest.raises(InvalidInput, match="is an adapter"):
        TorchEngine(lora)
    with pytest.raises(NotFound, match=r"has no adapter_config\.json"):
        TorchEngine(folder, adapter=folder)
    tiny_model("gpt2").save_pretrained(tmp_path / "d")
    with pytest.raises(NotFound, match="holds no tokenizer"):
        TorchEngine(tmp_path / "d")
    with pytest.raises(Incompatible, match="the model's own tokenizer"):
        tiny_engine(tiny_model(vocab_size=8)).run(JOB)


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    with pytest.raises(InvalidInput, match="needs no code of its own"):
        TorchEngine(tmp_path)


def test_models_whose_stream_is_unclear_are_refused():
    ambiguous, skipping = tiny_model(), tiny_model()
    ambiguous.model.others = torch.nn.ModuleList(torch.nn.Identity() for _ in range(DEPTH))
    skipping.model.layers[1] = skipping.model.layers[0]
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, message in [
        (torch.nn.Linear(2, 2), "not a transformers model that generates"),
        (tiny_model().model, "not a transformers model that generates"),
        (ambiguous, "no single list of 4 decoder blocks"),
        (skipping, "do not each pass on one stream"),
        (peft.get_peft_model(tiny_model(), prompted), "adds tokens of its own"),
    ]:
        with pytest.raises(Incompatible, match=message):
            tiny_engine(model)


@pytest.mark.parametrize("package", ["torch", "transformers", "peft"])
def test_a_missing_package_gives_the_install_command(folder, lora, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(Unavailable, match=rf"needs {package}.*pip install '\.\[torch\]'"):
        TorchEngine(folder, adapter=lora)


def test_importing_the_engine_does_not_import_torch():
    script = "import sys, manifold.engines.torch; print('torch' in sys.modules)"
    assert output_of(python("-c", script)).strip() == "False"
