"""Which of vLLM's configurations the plugin serves.

Whoever allows a KV connector must check that it honours `cache_salt`, or it may hand a mount's keys
and values to another request.
"""

from typing import Any

ALLOW_VARIABLE = "MANIFOLD_VLLM_ALLOW_UNTESTED"
_ON_BOTH = ("LlamaForCausalLM", "Qwen3ForCausalLM", "Gemma4ForConditionalGeneration")
TESTED = {"0.32.0": (*_ON_BOTH, "Qwen3_5ForConditionalGeneration"), "0.36.0": _ON_BOTH}
"""By vLLM's version, the architectures that are compared with transformers."""


class Unsupported(RuntimeError):
    """The server must not start, since captures or mounts would be wrong or might be."""


def require_supported(config: Any, version: str, *, allows_untested: bool) -> list[str]:
    """Raise Unsupported unless vLLM's configuration may be served. Return what is untested."""
    if impossible := _impossible(config):
        raise Unsupported(
            f"The manifold plugin cannot work with {', '.join(impossible)}. Serve the model "
            "without that."
        )
    untested = _untested(config, version)
    if untested and not allows_untested:
        raise Unsupported(
            f"The manifold plugin is not tested with {', '.join(untested)}. To serve all the same "
            f"if its start-up check passes, set {ALLOW_VARIABLE}=1."
        )
    return untested


def _impossible(config: Any) -> list[str]:
    """Name what keeps one worker's hooks from seeing every token of a request at every layer."""
    parallel, speculative = config.parallel_config, config.speculative_config
    found = {
        "compilation or CUDA graphs": not config.model_config.enforce_eager,
        "an encoder-decoder model": config.model_config.is_encoder_decoder,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "micro-batches": parallel.use_ubatching,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "adaptive verification": speculative and speculative.enable_adaptive_verification,
    }
    return [name for name, is_on in found.items() if is_on]


def _untested(config: Any, version: str) -> list[str]:
    model, release = config.model_config, version.partition("+")[0]
    tested = TESTED.get(release, ())
    found = {
        f"{model.architecture} on vLLM {release}": model.architecture not in tested,
        "quantization": model.quantization,
        "tensor parallelism": config.parallel_config.tensor_parallel_size > 1,
        "speculative decoding": config.speculative_config,
        "a KV connector": config.kv_transfer_config,
    }
    return [name for name, is_on in found.items() if is_on]
