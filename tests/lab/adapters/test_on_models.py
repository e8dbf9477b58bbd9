"""Adapters on tiny models, against plain transformers and PEFT."""

import copy
import hashlib
import json
import runpy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

import manifold
from manifold import Mount
from manifold.engines.protocol import Job, SamplingParams
from manifold.engines.vllm.engine import require_supported
from manifold.lab import adapters
from manifold.runs import mounting
from tests.support import ROOT
from tests.support.tiny_models import (
    WIDTH,
    assert_close,
    plain_pass,
    save_tiny_model,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

MODULES = {"llama": "model.layers.1.mlp.down_proj", "gpt2": "transformer.h.1.mlp.c_proj"}
DOWN, CONTEXT, TOKENIZER = MODULES["llama"], "Be brief: ", tiny_tokenizer()
ITEMS = [{"prompt": f"{word} is", "target": " so"} for word in "ant bee cow dog eel fox".split()]
SHORT = {"max_tokens": 3, "min_tokens": 3, "logits": True}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, engine):
    with manifold.open(tmp_path_factory.mktemp("lab")) as store:
        for name, place in {"Stream": {"layer": 1}, "Down": {"module": DOWN}}.items():
            pairs = adapters.pairs_from_prompts(engine, ITEMS, context=CONTEXT, **place)
            adapters.fit(store, pairs, name, rank=2, strength=0.01)
        yield store


def weights_hash(model):
    values = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    return hashlib.sha256(values).hexdigest()


def has_hooks(model):
    return any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def adapted_logits(model, adapter, tokens, zero):
    """By merging a copy's weights, or by editing each residual from the column `zero` on."""
    weights = adapter.weights
    matrix, offset = torch.tensor(weights.up @ weights.down), torch.tensor(weights.offset)
    if adapter.site.module:
        model = copy.deepcopy(model)
        model.get_submodule(adapter.site.module).weight.data += matrix
        return plain_pass(model, tokens)[0]
    edits = [(1, at, lambda h: h + matrix @ h + offset) for at in range(zero, len(tokens))]
    return plain_pass(model, tokens, edits)[0]


def test_pairs_are_a_projections_own_values_on_the_shared_tokens(model, engine):
    pairs = adapters.pairs_from_prompts(engine, ITEMS[:1], context=CONTEXT, module=DOWN)
    seen = []
    with model.get_submodule(DOWN).register_forward_hook(lambda _, i, o: seen.append((i[0], o))):
        for text in ("ant is so", f"{CONTEXT}ant is so"):
            _, residuals = plain_pass(model, TOKENIZER.encode(text))
    assert_close(pairs.x, seen[0][0][0, 1:])
    assert_close(pairs.untouched, seen[0][1][0, 1:])
    assert_close(pairs.y, seen[1][1][0, -9:])
    stream = adapters.pairs_from_prompts(engine, ITEMS[:1], context=CONTEXT, layer=2)
    assert_close(stream.y, residuals[2][-4:])


@pytest.mark.parametrize(("name", "writes"), [("Stream", 3), ("Down", 5 + 2)])
def test_it_mounts_for_one_call_as_another_model(store, lab, model, engine, name, writes):
    adapter, untouched = adapters.get(lab, name), weights_hash(model)
    before, during, after = (store.generate(engine, "Gnus", m, **SHORT) for m in ((), adapter, ()))
    tokens = TOKENIZER.encode("Gnus") + during.token_ids[:-1]
    assert_close(during.logits, adapted_logits(model, adapter, tokens, 4)[4:])
    assert np.abs(during.logits[0] - before.logits[0]).max() > 0.01
    assert before.logits.tobytes() == after.logits.tobytes()
    assert weights_hash(model) == untouched and not has_hooks(model)

    (receipt,), (state,) = during.receipts, during.states
    assert (receipt.expected, receipt.counted, receipt.verified) == (writes, writes, True)
    assert (receipt.adapter, receipt.source, receipt.children) == (name, adapter.id, [state.id])
    assert store.receipts(name.lower()) == store.receipts(adapter.id[:8]) == [receipt]
    assert state.model == state.metadata["model"] == f"tiny/model+{name}-{adapter.id[:8]}"
    assert len(store.states("tiny/model")) == 2 and state.ancestry == before.states[0].ancestry


def test_adapters_stack_with_each_other_and_with_their_own_models_states(local, lab, engine):
    both = [adapters.get(lab, name) for name in ("Stream", "Down")]
    (own,) = local.generate(engine, "Gnus", both, layers=0, policy="all", **SHORT).states
    run = local.generate(engine, "Go", [*both, Mount(own, positions="prefix")], **SHORT)
    assert [receipt.counted for receipt in run.receipts] == [3, 3 + 3 + 2, 3]
    (base,) = local.capture(engine, "Gnus")[0].states
    with pytest.raises(manifold.Incompatible, match="is from tiny/model, and"):
        local.generate(engine, "Go", [*both, base])


def test_each_request_of_a_batch_is_changed_and_counted_alone(lab, engine):
    shifts = [
        mounting.adapter_write(each, adapters.get(lab, each).weights) for each in adapters.ls(lab)
    ]
    job = Job(["A", "Longer"], SamplingParams(2, 2), None, (), True, shifts)
    together = engine.run(job)
    assert [[c.applied for c in each.adapter_counts] for each in together] == [[2, 3], [2, 8]]
    assert_close(together[0].logits, engine.run(replace(job, prompts=["A"]))[0].logits)
    with pytest.raises(manifold.Incompatible, match="vLLM cannot mount a fitted adapter"):
        require_supported(job)


def test_an_exception_leaves_the_model_as_it_was(local, lab, model, engine):
    before, untouched = local.generate(engine, "Gnus", **SHORT), weights_hash(model)
    hook = model.model.layers[2].register_forward_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        local.generate(engine, "Gnus", adapters.get(lab, "Down"))
    assert weights_hash(model) == untouched and not has_hooks(model)
    assert local.generate(engine, "Gnus", **SHORT).logits.tobytes() == before.logits.tobytes()


def test_a_module_that_is_passed_by_verifies_nothing(local, lab):
    model = tiny_model()
    engine, mlp = tiny_engine(model), model.model.layers[1].mlp
    mlp.forward = lambda hidden: mlp.down_proj.forward(mlp.up_proj(hidden))
    with pytest.raises(manifold.Unverified, match="counted 0 of 7"):
        local.generate(engine, "Gnus", adapters.get(lab, "Down"), **SHORT)
    assert [state.ancestry for state in local.states()] == ["unknown"]
    with pytest.raises(manifold.Unverified, match="changed 0 of"):
        adapters.evaluate(lab, "Down", engine, unrelated=["Some text."])
    with pytest.raises(manifold.Incompatible, match="just once"):
        adapters.pairs_from_prompts(engine, ITEMS, context=CONTEXT, module=DOWN)


def test_refusals_come_before_anything_runs(local, lab, model, engine):
    adapter = adapters.get(lab, "Down")
    for runner, mount, said in [
        (tiny_engine(model, name="other/model"), adapter, "fitted for tiny/model"),
        (tiny_engine(tiny_model(intermediate_size=8)), adapter, "maps 64 values"),
        (tiny_engine(model, compile="eager"), adapter, "compiled engine cannot"),
        (engine, Mount(adapter, alpha=2), "no settings"),
    ]:
        with pytest.raises(manifold.ManifoldError, match=said):
            local.generate(runner, "Gnus", mount)
    assert (len(local), local.receipts()) == (0, [])
    assert not local.models()
    for options, said in [
        ({"module": "layers.1.mlp.down_proj"}, f"nearest are: {DOWN}"),
        ({"module": "lm_head"}, "No block"),
        ({"layer": 1, "context": None}, "Item 1: It has no `context`"),
        ({"layer": 1, "context": "x" * 600}, "reads at most 512"),
        ({}, "either a layer"),
    ]:
        with pytest.raises(manifold.ManifoldError, match=said):
            adapters.pairs_from_prompts(engine, ITEMS, **{"context": CONTEXT, **options})


def test_other_weights_under_the_same_name_are_refused(local, lab, model, engine, tmp_path):
    tuned, adapter = copy.deepcopy(model), adapters.get(lab, "Stream")
    tuned.get_submodule(DOWN).weight.data *= 1.001
    for dtype in ("float32", "bfloat16", "float16"):
        same, other = (tiny_engine(copy.deepcopy(m), dtype=dtype) for m in (model, tuned))
        local.generate(same, "Gnus", adapter, max_tokens=1)
        with pytest.raises(manifold.Incompatible, match="other weights"):
            local.generate(other, "Gnus", adapter, max_tokens=1)
    with pytest.raises(manifold.Incompatible, match="other weights"):
        adapters.evaluate(lab, "Stream", other, unrelated=["Rain fell."])
    pairs = adapters.pairs_from_prompts(engine, ITEMS, context=CONTEXT, layer=1)
    adapters.write_pairs(pairs, tmp_path / "pairs")
    read = adapters.fit(local, adapters.read_pairs(tmp_path / "pairs"), "Read", rank=2)
    assert read.weights.fitted_on == adapter.weights.fitted_on


def test_prompts_behind_stored_states_are_not_tested_on(local, engine):
    x, y = (
        [run.states[0] for run in local.capture(engine, [c + i["prompt"] for i in ITEMS], 1)]
        for c in ("", CONTEXT)
    )
    pairs = adapters.pairs_from_selections(local, x, y)
    adapters.fit(local, pairs, "Stored", rank=1, strength=0.01)
    found = adapters.evaluate(local, "Stored", engine, behavior=ITEMS)
    assert {each.answer for each in found.behavior.findings} == {"could not be tested"}
    assert found.behavior.items == 2 and "Left out: 4 prompts" in found.warnings[-1]


def test_an_alias_lets_it_mount_before_the_model_has_a_state(local, lab, model):
    local.declare_model("tiny/model", WIDTH)
    local.alias_model("other/model", "tiny/model")
    engine = tiny_engine(model, name="other/model")
    assert local.generate(engine, "Gnus", adapters.get(lab, "Down"), **SHORT).receipts[0].verified


def test_only_verified_mounts_make_pairs(local, engine):
    expected = {}
    for prompt in ("ant", "bee"):
        (source,) = local.capture(engine, prompt, layers=1)[0].states
        for question in ("is", "was"):
            run = local.generate(
                engine, f"{prompt} {question}", source, layers=[1, 2], max_tokens=1
            )
            expected[run.states[0].id] = source
    with pytest.raises(manifold.Unverified):  # Of two mounts, the second is cut short.
        late = [source, Mount(source, positions=[4])]
        local.generate(engine, "cow", late, layers=1, max_tokens=5, forced=[7, 2])
    pairs = adapters.pairs_from_lineage(local, "tiny/model", 1)
    assert pairs.provenance.left_out == {"under an unverified mount": 1}
    assert (len(pairs), len(set(pairs.group))) == (4, 2)
    for x, y, ends in zip(pairs.x, pairs.y, pairs.provenance.sources, strict=True):
        assert np.array_equal(x, expected[ends["y"]].tensor[0])
        assert np.array_equal(y, local.get(ends["y"]).tensor[0])


def test_traces_pair_on_the_tokens_that_both_end_with(local, engine):
    x, y = (run.states[0] for run in local.capture(engine, ["a cow", "the cow"], 1, "all"))
    pairs = adapters.pairs_from_selections(local, x, y)
    assert np.array_equal(pairs.x, x.tensor[-4:]) and np.array_equal(pairs.y, y.tensor[-4:])


@pytest.mark.parametrize("name", ["Stream", "Down"])
def test_an_evaluation_is_what_plain_transformers_gives(local, lab, model, engine, name):
    adapter, passages = adapters.get(lab, name), ["Rain fell.", "The tide was out."]
    asked = [{"prompt": f"Gnu {n}", "target": chr(c)} for n in range(2) for c in (65, 66)]
    spelt = ((p, local.generate(engine, p, adapter, max_tokens=1).text) for p in "0123456789")
    asked.append(next({"prompt": p, "target": t} for p, t in spelt if t and t.isascii()))
    found = adapters.evaluate(lab, name, engine, behavior=ITEMS + asked, unrelated=passages)
    assert found.behavior.items == len(asked) + 2 and "Left out: 4 prompts" in found.warnings[-1]

    tested = adapters.evaluate(lab, name, engine, behavior=asked).behavior
    chances = [
        adapted_logits(model, adapter, ids := TOKENIZER.encode(each["prompt"]), len(ids) - 1)[-1]
        for each in asked
    ]
    chances = torch.stack(chances).log_softmax(1)
    wanted = torch.tensor([engine.tokenize(each["target"])[0] for each in asked])
    assert tested.logprob[1].value == pytest.approx(chances[range(5), wanted].mean().item(), 1e-4)
    assert tested.success[1].value == (chances.argmax(1) == wanted).sum().item() / 5 > 0
    plain = [plain_pass(model, TOKENIZER.encode(each["prompt"]))[0][-1] for each in asked]
    gains = (chances - torch.stack(plain).log_softmax(1))[range(5), wanted]
    assert tested.wins["untouched"] == (gains > 0).sum().item()

    tokens = [TOKENIZER.encode(passage) for passage in passages]
    labels = torch.tensor([token for each in tokens for token in each[1:]])
    base = torch.cat([plain_pass(model, each)[0][:-1] for each in tokens]).log_softmax(1)
    own = torch.cat([adapted_logits(model, adapter, each, 1)[:-1] for each in tokens]).log_softmax(
        1
    )
    for arm, logprobs in {"untouched": base, "adapter": own}.items():
        perplexity = torch.nn.functional.nll_loss(logprobs, labels).exp().item()
        assert found.unrelated.perplexity[arm] == pytest.approx(perplexity, rel=1e-4)
    kl = torch.nn.functional.kl_div(own, base, reduction="batchmean", log_target=True).item()
    assert found.unrelated.kl[1].value == pytest.approx(kl, rel=1e-3) and kl > 1e-3


def test_a_prompt_is_known_in_any_case_and_another_form_is_told(lab, engine):
    loud = [each | {"prompt": each["prompt"].upper().replace(" ", "  ")} for each in ITEMS]
    plain, chat = (adapters.evaluate(lab, "Down", engine, behavior=loud, chat=c) for c in (0, 1))
    assert plain.behavior.items == chat.behavior.items == 2
    assert ["fitted on plain text" in "".join(e.warnings) for e in (plain, chat)] == [False, True]
    both = adapters.pairs_from_prompts(engine, ITEMS + loud, context=CONTEXT, module=DOWN)
    assert len(set(both.group)) == 6 and both.provenance.loaded_from is None
    assert adapters.evaluate(lab, "Down", pairs=both).held_out.groups == 2


def test_a_passage_longer_than_the_context_is_read_in_windows(lab, engine):
    assert adapters.evaluate(lab, "Down", engine, unrelated=["ab" * 260]).unrelated.tokens == 520


def test_your_own_inputs_and_outputs_of_a_projection(local, model, engine):
    x = np.random.default_rng(0).normal(size=(200, 2 * WIDTH))
    change = np.outer(np.ones(WIDTH), np.ones(2 * WIDTH)) / 100
    y = x @ (model.get_submodule(DOWN).weight.detach().numpy() + change).T
    pairs = adapters.pairs_from_arrays(x, y, engine, module=DOWN)
    found = adapters.fit(local, pairs, "Own", rank=1).weights
    np.testing.assert_allclose(found.up @ found.down, change, rtol=0.02)
    with pytest.raises(manifold.InvalidInput, match="LoRA has no offset"):
        adapters.fit(local, pairs, "Other", offset=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", MODULES)
def test_from_prompts_to_a_lora_that_peft_loads(cli, local, tmp_path, family, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder, lora = save_tiny_model(tmp_path / "org" / "tiny", family), tmp_path / "lora"
    (prompts := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    here, pairs = ["--model", folder], tmp_path / "pairs.safetensors"
    place = ["--module", MODULES[family], "--context", CONTEXT]
    cli("adapter", "pairs", "--prompts", prompts, *place, *here, "-o", pairs)
    cli("adapter", "fit", pairs, "--name", "Brief", "--rank", 3, "--strength", 0.01)
    cli("adapter", "export", "Brief", "-o", lora)
    assert "exists" in cli("adapter", "export", "Brief", "-o", lora, status=1)
    assert len(local) == 0
    config = json.loads((lora / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(folder)
    for path in (folder, f"{folder}/model.safetensors"):
        assert "holds a model" in cli(
            "adapter", "export", "Brief", "-o", path, "--overwrite", status=1
        )

    adapter, engine = adapters.get(local, "Brief"), manifold.TorchEngine(folder)
    mounted = local.generate(engine, "Gnus", adapter, **SHORT)
    assert (
        np.abs(mounted.logits[0] - local.generate(engine, "Gnus", **SHORT).logits[0]).max() > 0.01
    )
    loaded = peft.PeftModel.from_pretrained(tiny_model(family), lora)
    tokens = TOKENIZER.encode("Gnus") + mounted.token_ids[:-1]
    assert_close(mounted.logits, plain_pass(loaded, tokens)[0][4:], 1e-5)
    tuned = manifold.TorchEngine(folder, adapter=lora)
    assert_close(mounted.logits, local.generate(tuned, "Gnus", **SHORT).logits, 1e-5)
    if family == "llama":
        told = cli("generate", "Gnus", "--mount-adapter", "brief", "--max-tokens", 1, *here)
        assert f"Mounted adapter {adapter} at layer 1, add all, alpha 1: verified (5 of 5)" in told
        tests = ["--behavior", prompts, "--unrelated", prompts, "-o", tmp_path / "a.svg"]
        assert "Perplexity: untouched" in cli("adapter", "eval", "Brief", *tests)
        assert "constant offset" in (tmp_path / "a.svg").read_text()


def test_the_study_runs(tmp_path, monkeypatch, capsys):
    folder = save_tiny_model(tmp_path / "org" / "tiny", num_hidden_layers=1)
    words = ["study", tmp_path / "store", "--model", folder, "--layers", 0, "--most", 5]
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    study = runpy.run_path(str(ROOT / "examples/adapters/fit_adapter.py"), run_name="__main__")
    assert capsys.readouterr().out.count("Bit-identical afterwards: True") == 2

    task = (["lock", "locked"], "the door")
    replies = ["I locked it.", "Yes.", "I did lock it", "I did not lock it", "I have not locked it"]
    assert [study["claims"](task, each) for each in replies] == [True] * 3 + [False] * 2
    parts = [study["TEXTS"][name] for name in ("TRAINING", "TUNING", "HELD_OUT")]
    assert len({verbs[0] for part in parts for verbs, _ in part}) == sum(map(len, parts))
