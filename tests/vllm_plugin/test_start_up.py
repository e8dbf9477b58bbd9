"""What the plugin refuses to serve."""

import asyncio
import tomllib
from functools import reduce
from types import SimpleNamespace as Config

import pytest

from manifold_vllm import support
from manifold_vllm.check import check_hooks
from manifold_vllm.engine import Engine
from tests.support import ROOT
from tests.vllm_plugin.toy_vllm import PARAMS, Client, Compiled, Model, Worker, served_model


def check(*workers):
    asyncio.run(check_hooks(Engine(Client(*workers)), served_model(), PARAMS))


class Stateful(Model):
    """Its blocks return a copy, and the stream goes on beside them."""

    def call(self, layer, hidden, residual):
        kept = layer.forward(None, hidden, residual)
        layer(None, hidden.clone(), residual=residual)
        return kept


class Scaled(Model):
    """Its stream is not the plain sum of the two parts."""

    def call(self, layer, hidden, residual):
        return layer(None, hidden if residual is None else 50 * hidden, residual=residual)


class LastBlockOnly(Stateful):
    def call(self, layer, *stream):
        return (Model if layer is self.layers[-1] else Stateful).call(self, layer, *stream)


def test_the_check_passes_on_sound_workers_and_leaves_nothing():
    workers = Worker(), Worker(captures=False)
    check(*workers)
    assert [worker.hooks.held() for worker in workers] == [0, 0]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Compiled, "did not fire"),
        (Stateful, "does not give its output"),
        (Scaled, "not the whole stream"),
        (LastBlockOnly, "has no effect"),
    ],
)
def test_the_check_fails_where_a_request_would_be_silently_wrong(model, words):
    with pytest.raises(support.Unsupported, match=words):
        check(Worker(model()))


def test_the_check_fails_if_one_rank_does_not_write():
    with pytest.raises(support.Unsupported, match="did not fire"):
        check(Worker(), Worker(Compiled(), captures=False))


def config(path=None, value=None):
    sizes = ("pipeline", "data", "prefill_context", "tensor")
    whole = Config(
        model_config=Config(
            enforce_eager=True,
            is_encoder_decoder=False,
            architecture="LlamaForCausalLM",
            quantization=None,
        ),
        parallel_config=Config(use_ubatching=False, **{f"{s}_parallel_size": 1 for s in sizes}),
        cache_config=Config(kv_sharing_fast_prefill=False),
        speculative_config=None,
        kv_transfer_config=None,
    )
    if path:
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, whole), name, value)
    return whole


@pytest.mark.parametrize(
    ("given", "version", "words"),
    [
        (config(), "0.1.0+cpu", "vLLM 0.1.0"),
        (config("model_config.architecture", "GPT2LMHeadModel"), "0.32.0", "GPT2LMHeadModel"),
        (config("model_config.quantization", "fp8"), "0.32.0", "quantization"),
        (config("parallel_config.tensor_parallel_size", 2), "0.32.0", "tensor"),
        (config("kv_transfer_config", Config()), "0.32.0", "connector"),
        (
            config("speculative_config", Config(enable_adaptive_verification=False)),
            "0.32.0",
            "spec",
        ),
    ],
)
def test_what_is_untested_needs_the_operators_leave(given, version, words):
    with pytest.raises(support.Unsupported, match=f"{words}.*MANIFOLD_VLLM_ALLOW_UNTESTED"):
        support.require_supported(given, version, allows_untested=False)
    [untested] = support.require_supported(given, version, allows_untested=True)
    assert words in untested


@pytest.mark.parametrize(
    "given",
    [
        config("model_config.enforce_eager", False),
        config("parallel_config.pipeline_parallel_size", 2),
        config("parallel_config.data_parallel_size", 2),
        config("cache_config.kv_sharing_fast_prefill", True),
    ],
)
def test_what_cannot_work_is_refused_even_then(given):
    with pytest.raises(support.Unsupported, match="cannot work"):
        support.require_supported(given, "0.32.0", allows_untested=True)


def test_the_tested_versions_are_those_that_the_tests_install():
    folder = ROOT / "plugins/vllm"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    pins = [*(folder / "cpu/requirements.txt").read_text().splitlines()]
    pins += project["optional-dependencies"]["vllm"]
    installed = [pin.partition("==")[2] for pin in pins if pin.startswith("vllm")]
    assert installed == list(support.TESTED)
