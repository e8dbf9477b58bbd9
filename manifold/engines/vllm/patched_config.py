"""How the patched vLLM was started, as far as that decides whether a mount is the one asked for.

Its counter cannot tell: each write that is ruled out here counts just as a right one does.
"""

from dataclasses import dataclass
from typing import Any, Self

from manifold.engines.protocol import Write
from manifold.engines.vllm.client import VllmClient
from manifold.errors import Incompatible

_WHOLE_STREAM_BLOCK = "Gemma4DecoderLayer("
"""It returns the stream in one tensor. Most blocks return two, and the engine overwrites one."""
_PLUGIN = "stock vLLM with the manifold-vllm plugin"


@dataclass(frozen=True, slots=True)
class PatchedConfig:
    """The defaults are those of Manifold's own engine server, whose mounts are all exact."""

    is_vllm: bool = False
    ranks: int = 1
    token_step: int = 1
    chunk_tokens: int | None = None
    """The longest prompt that is read in one step when it is alone, or None if every one is."""

    @classmethod
    def of(cls, client: VllmClient) -> Self:
        """Ask the engine. Raises Incompatible if it does not tell."""
        if client.models()[0].is_manifold:
            return cls()
        config = client.vllm_config()
        try:
            return cls(
                is_vllm=True,
                ranks=int(config["parallel_config"]["tensor_parallel_size"]),
                token_step=int(config["observability_config"].get("signal_capture_token_step", 1)),
                chunk_tokens=_chunk_tokens(config),
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Incompatible(
                f"{client.url} does not tell how it was started, so a mount could go wrong with "
                "the right count. Start it with VLLM_SERVER_DEV_MODE=1, and let any proxy pass "
                "/server_info and /metrics."
            ) from None

    def require_exact(self, write: Write, client: VllmClient) -> None:
        """Raise Incompatible if the engine would make some other write than this one."""
        if self.ranks > 1:
            raise Incompatible(
                f"With tensor parallelism, the patched vLLM writes on only one of its {self.ranks} "
                f"GPUs. Serve the model on one, or use {_PLUGIN}."
            )
        is_risky = self.is_vllm and write.mode == "replace"
        if is_risky and _WHOLE_STREAM_BLOCK not in client.model_outline():
            raise Incompatible(
                "On most models the patched vLLM replaces only half of the stream. Gemma 4 is the "
                "exception, and the engine's /collective_rpc does not show that one. Use the mode "
                f"add, or {_PLUGIN}."
            )
        if write.positions == "all" and self.token_step > 1:
            raise Incompatible(
                f"The patched vLLM mounts only where it captures, which is one token in "
                f"{self.token_step}. Start it without --signal-capture-token-step."
            )

    def chunk_doubt(self, prompt_tokens: int | None) -> str | None:
        """Return why a mount on a prompt of this length may have missed its place, if it may."""
        if self.chunk_tokens is None:
            return None
        if prompt_tokens is None:
            return (
                "The engine did not tell the prompt's length, so it may have read it in chunks and "
                "written at the end of the first. Start it without --disable-log-stats."
            )
        if prompt_tokens <= self.chunk_tokens:
            return None
        return (
            f"The engine may read a prompt of over {self.chunk_tokens:,} tokens in chunks, and "
            f"write at the end of the first. This one has {prompt_tokens:,}. Raise "
            "--max-num-batched-tokens, and give --no-enable-prefix-caching for a hybrid model."
        )


def _chunk_tokens(config: dict[str, Any]) -> int | None:
    scheduler, cache = config["scheduler_config"], config["cache_config"]
    if not scheduler["enable_chunked_prefill"]:
        return None
    drafts = (config["speculative_config"] or {}).get("num_speculative_tokens") or 0
    limits = [
        scheduler["max_num_batched_tokens"] - drafts,
        scheduler.get("max_num_scheduled_tokens"),
        scheduler.get("long_prefill_token_threshold"),
    ]
    if cache.get("mamba_cache_mode") == "align":  # A step then ends where a state is to be cached.
        limits += [cache["block_size"], cache.get("prefix_match_unit")]
    limit = min(map(int, filter(None, limits)))
    return None if config["model_config"]["max_model_len"] <= limit else limit
