"""Every change to vLLM's engine and workers. They use private names, hence the tested versions."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase

from manifold_vllm import NAME
from manifold_vllm.hooks import Hooks, Scheduled, find_blocks, logger
from manifold_vllm.plan import RPC


def apply() -> None:
    wrap(EngineArgs, "create_engine_config", _in_eager_mode)
    # The tokens that a plan touches must be computed, while those before them may be cached.
    if hasattr(Request, "get_prefix_cache_hit_limit"):
        wrap(Request, "get_prefix_cache_hit_limit", _lower_hit_limit)
    else:
        wrap(KVCacheManager, "get_computed_blocks", _look_up_shortened)
    # This leaves the one slot for --worker-extension-cls to others.
    setattr(WorkerBase, RPC, _call)


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Replace a method with `around`, which gets the original before its arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def plan_in(sampling_params: Any) -> Any:
    """Return what a request carries for the plugin, if anything."""
    return (getattr(sampling_params, "extra_args", None) or {}).get(NAME)


def _in_eager_mode(original: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    if not arguments.enforce_eager:
        logger.warning("The manifold plugin sets --enforce-eager, as a graph runs no hooks.")
        arguments.enforce_eager = True
    return original(arguments, *args, **kwargs)


def _lower_hit_limit(original: Callable[..., Any], request: Any) -> Any:
    limit = original(request)
    if isinstance(plan := plan_in(request.sampling_params), dict):
        return plan["cacheable"] if limit is None else min(limit, plan["cacheable"])
    return limit


def _look_up_shortened(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if isinstance(plan := plan_in(request.sampling_params), dict):
        request = _ShortenedRequest(request, plan["cacheable"] + 1)
    return original(manager, request)


class _ShortenedRequest:
    """A request that seems to end early. A cache hit never includes a request's last token."""

    def __init__(self, request: Any, tokens: int) -> None:
        self._request, self.num_tokens = request, min(tokens, request.num_tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _call(worker: Any, method: str, *args: Any) -> Any:
    """Call a method of the worker's hooks. The first call puts them in."""
    if not hasattr(worker, "manifold_hooks"):
        worker.manifold_hooks = _RunnerPatch(worker).hooks
    return getattr(worker.manifold_hooks, method)(*args)


class _RunnerPatch:
    """Tells `Hooks` of each step of a model runner, V1 or V2."""

    def __init__(self, worker: Any) -> None:
        config, runner = worker.vllm_config.model_config, worker.model_runner
        self._runner = runner
        self._has_drafts = worker.vllm_config.speculative_config is not None
        self.hooks = Hooks(
            runner.get_model(),
            find_blocks(runner.get_model(), config.get_total_num_hidden_layers()),
            config.dtype,
            config.get_hidden_size(),
            captures=get_tensor_model_parallel_rank() == 0,
            upload=async_tensor_h2d,
        )
        wrap(runner, "execute_model", self._execute)
        if hasattr(runner, "prepare_inputs"):
            wrap(runner, "prepare_inputs", self._prepare_v2)
        else:
            wrap(runner, "_prepare_inputs", self._prepare_v1)

    def _execute(self, original: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
        for request in step.scheduled_new_reqs:
            if (plan := plan_in(request.sampling_params)) is not None:
                self.hooks.admit(request.req_id, plan)
        try:
            return original(step, *args, **kwargs)
        finally:
            self.hooks.end_step()

    def _prepare_v1(self, original: Callable[..., Any], step: Any, counts: Any) -> Any:
        prepared = original(step, counts)
        if self.hooks.sequences:
            batch = self._runner.input_batch
            self._begin(
                batch.req_ids, counts, batch.num_computed_tokens_cpu, self._runner.positions
            )
        return prepared

    def _prepare_v2(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        if self.hooks.sequences:
            counts, computed = batch.num_scheduled_tokens, batch.num_computed_tokens_np
            self._begin(batch.req_ids, counts, computed, batch.positions)
        return batch

    def _begin(self, ids: Sequence[str], counts: Any, computed: Any, positions: Any) -> None:
        """Begin a step in which each request has `counts` rows, after its `computed` tokens."""
        counts = counts[: len(ids)].tolist()
        rows = [0, *accumulate(counts)][:-1]
        # The host's count may assume that drafts were accepted, and only the device knows.
        starts = (positions[rows] if self._has_drafts else computed[: len(ids)]).tolist()
        self.hooks.begin_step(
            Scheduled(request_id, row, range(start, start + count))
            for request_id, row, start, count in zip(ids, rows, starts, counts, strict=True)
        )
