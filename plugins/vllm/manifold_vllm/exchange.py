"""One HTTP request's way through the plugin, from its order to the result in its reply."""

import asyncio
import copy
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic import BaseModel

from manifold_vllm import NAME
from manifold_vllm.engine import Engine, Outputs
from manifold_vllm.plan import Report
from manifold_vllm.prompts import Order, PlannedPrompt
from manifold_vllm.wire import BadRequest, Json

BUDGET_VARIABLE = "MANIFOLD_VLLM_CAPTURE_MIB"
_RESULT_FIELD = "kv_transfer_params"
_DONE = "data: [DONE]\n\n"


class Budget:
    """The memory that all captured rows may take. Requests wait for their share in turn."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def take(self, size: int) -> None:
        if not size:
            return
        async with self._turn:
            while self.free < size:
                self._freed.clear()
                await self._freed.wait()
            self.free -= size

    def give_back(self, size: int) -> None:
        self.free += size
        self._freed.set()


class Exchange:
    """Stands in the request's `vllm_xargs`, by which it reaches each prompt's `generate`."""

    def __init__(self, order: Order, engine: Engine, budget: Budget) -> None:
        self._order, self._engine, self._budget = order, engine, budget
        self._choices: list[Json] = []
        self._due = 0
        """How many choices the reply has."""
        self._needed = 0
        self._taken: int | None = None
        """Bytes of the budget. None until the first prompt runs."""
        self._admission = asyncio.Lock()

    def plan(self, prompt: Any, params: Any) -> PlannedPrompt:
        """Fit the order to one of vLLM's rendered prompts, or raise BadRequest."""
        if prompt.get("type") not in ("token", "multimodal"):
            raise BadRequest("Captures and mounts need the prompt's tokens. Send no embeddings.")
        limit = params.max_tokens or self._order.model.context
        planned = PlannedPrompt(self._order, prompt["prompt_token_ids"], limit, params.n)
        if planned.added and prompt["type"] != "token":
            raise BadRequest(
                "A prefix cannot go before a prompt with images or audio. Put its placeholders in "
                "a message, and say what text it follows."
            )
        if (needed := self._needed + planned.most_bytes) > self._budget.size:
            raise BadRequest(
                f"The captures could take {needed:,} bytes, and this server allows "
                f"{self._budget.size:,}. Capture fewer layers, lower max_tokens, or raise "
                f"{BUDGET_VARIABLE}."
            )
        return planned

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Outputs:
        """Plan a prompt, and return its outputs.

        vLLM calls this for all prompts before it answers or runs any, so even a stream gets a 400.
        """
        if self._taken is not None:
            raise BadRequest("Captures and mounts cannot span the server's own tool calls.")
        planned, tokens = self.plan(prompt, params), prompt["prompt_token_ids"]
        prompt, params = prompt | {"prompt_token_ids": planned.input_ids}, copy.copy(params)
        params.max_tokens = planned.max_tokens
        params.min_tokens = min(params.min_tokens, planned.max_tokens)
        finished = partial(self._keep, planned, self._due)
        self._due += params.n
        self._needed += planned.most_bytes
        outputs = self._engine.generate(planned.plan, finished, prompt, params, *args, **kwargs)
        return self._run(outputs, planned.added, tokens)

    def with_result(self, reply: Any) -> Any:
        """Return a reply or a stream's last event with the result in it, unless it is an error."""
        if not self._is_complete():
            return reply
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        result = {NAME: {"token": self._order.request.token, "choices": choices}}
        if not isinstance(reply, str):
            others = getattr(reply, _RESULT_FIELD, None) or {}
            is_error = isinstance(getattr(reply, "error", None), BaseModel)
            return reply if is_error else reply.model_copy(update={_RESULT_FIELD: others | result})
        event = json.loads(reply.removeprefix("data: "))
        if "error" not in event:
            event[_RESULT_FIELD] = (event.get(_RESULT_FIELD) or {}) | result
        return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"

    async def stream(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Relay a stream, with the result in its last event. So the server holds no results."""
        held: list[Any] = []
        try:
            async with aclosing(events):
                async for event in events:
                    if self._is_complete():  # The engine is done, so the rest follows at once.
                        held.append(event)
                    else:
                        yield event
            last = len(held) - 1 - held.count(_DONE)
            for number, event in enumerate(held):
                yield self.with_result(event) if number == last else event
        finally:
            self.give_back()

    def give_back(self) -> None:
        """Return what the exchange has taken of the budget."""
        if self._taken:
            self._budget.give_back(self._taken)
            self._taken = 0

    async def _run(self, outputs: Outputs, added: range, tokens: list[int]) -> Outputs:
        # All prompts' share is taken at once, or two requests could each wait for the other.
        async with self._admission:
            if self._taken is None:
                await self._budget.take(self._needed)
                self._taken = self._needed
        async with aclosing(outputs):
            async for output in outputs:
                if added:  # The client never sees the placeholders.
                    output.prompt_token_ids = tokens
                    if scores := output.prompt_logprobs:
                        output.prompt_logprobs = scores[: added.start] + scores[added.stop :]
                yield output

    def _keep(
        self,
        planned: PlannedPrompt,
        first: int,
        replies: Sequence[list[int]],
        reports: Sequence[Report],
    ) -> None:
        for index, (reply, report) in enumerate(zip(replies, reports, strict=True), first):
            self._choices.append(planned.result(index, reply, report))

    def _is_complete(self) -> bool:
        return len(self._choices) == self._due > 0
