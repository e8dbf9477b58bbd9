"""Run a plan on vLLM's engine, and bring back the workers' reports."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from manifold_vllm import NAME
from manifold_vllm.plan import RPC, Plan, Report

Outputs = AsyncGenerator[Any, None]
Finished = Callable[[Sequence[list[int]], Sequence[Report]], None]


class HookFailure(RuntimeError):
    """A plan was not carried out as a whole. vLLM answers 500."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The manifold plugin failed on this request: {reason}. See the log.")
        self.reason = reason


class Engine:
    """Wraps vLLM's engine client, as it was before the plugin took over its `generate`."""

    def __init__(self, client: Any) -> None:
        self._client, self._generate = client, client.generate
        self._releases: set[asyncio.Task[Any]] = set()

    async def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of each worker's `Hooks`."""
        answers: list[Any] = await self._client.collective_rpc(RPC, args=(method, *args))
        return answers

    async def generate(
        self, plan: Plan, finished: Finished, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Outputs:
        """Yield vLLM's outputs. Before the last, give `finished` each reply and its report."""
        prompt, params = dict(prompt), copy.copy(params)
        params.extra_args = (params.extra_args or {}) | {NAME: plan.model_dump()}
        if plan.writes:
            # A block's hash covers only its tokens. With this salt no other request can hit these.
            prompt["cache_salt"] = plan.key
        is_delta, is_held = params.output_kind.name == "DELTA", True
        replies: defaultdict[int, list[int]] = defaultdict(list)
        try:
            async with aclosing(self._generate(prompt, params, *args, **kwargs)) as outputs:
                async for output in outputs:
                    for choice in output.outputs:
                        start = len(replies[choice.index]) if is_delta else 0
                        replies[choice.index][start:] = choice.token_ids
                    in_order = [replies[number] for number in range(plan.sequences)]
                    if output.finished and all(in_order):
                        # The model never reads a reply's last token.
                        read = [len(prompt["prompt_token_ids"]) + len(r) - 1 for r in in_order]
                        answers, is_held = await self.call("finish", plan.key, read), False
                        finished(in_order, list(map(_agreed, zip(*answers, strict=True))))
                    yield output
        finally:
            if is_held and not self._client.errored:
                # In a task of its own, since this one may have been cancelled.
                task = asyncio.create_task(self.call("release", plan.key))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)


def _agreed(answers: Sequence[object]) -> Report:
    """Return the first worker's report on a sequence, if all workers did the same."""
    first, *_ = reports = list(map(Report.model_validate, answers))
    failure = next((report.failure for report in reports if report.failure), None)
    if not failure and any(report.counts != first.counts for report in reports):
        failure = "the workers wrote at different positions"
    if failure:
        raise HookFailure(failure)
    return first
