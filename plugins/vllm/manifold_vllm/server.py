"""The plugin's part in vLLM's API process: start-up, its routes, and the completion routes."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import asdict
from typing import Any

import vllm
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from manifold_vllm import NAME, support, wire
from manifold_vllm.check import check_hooks
from manifold_vllm.engine import Engine
from manifold_vllm.exchange import BUDGET_VARIABLE, Budget, Exchange
from manifold_vllm.hooks import logger
from manifold_vllm.patches import plan_in, wrap
from manifold_vllm.prompts import Order, ServedModel
from manifold_vllm.token_text import TokenText
from manifold_vllm.wire import BadRequest, Json

_DEFAULT_BUDGET_MIB = 8192
_HEADER = b"x-manifold-protocol", b"%d" % wire.VERSION
_MARKER = "zqxj"


class Endpoints:
    """The endpoint plugin. vLLM calls `attach_router`, and `init_state` before it serves."""

    name = NAME
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(_announcing)

        # vLLM's API key guards only some paths, such as those under /v1.
        @app.get("/v1/manifold")
        async def describe() -> Json:
            """Describe the model, for a client that sends captures and mounts in its requests."""
            return asdict(self._model.description)

        @app.get("/v1/manifold/status")
        async def status() -> Json:
            """Tell what the plugin holds now. Both counts are 0 on an idle server."""
            return {
                "sequences": max(await self._engine.call("held")),
                "reserved_bytes": self._budget.size - self._budget.free,
                "untested": self._untested,
            }

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        allows = os.environ.get(support.ALLOW_VARIABLE) == "1"
        self._untested = support.require_supported(
            engine_client.vllm_config, vllm.__version__, allows_untested=allows
        )
        self._budget = Budget(_budget_bytes())
        self._engine = Engine(engine_client)
        self._model = await _served_model(engine_client, state.openai_serving_chat, args)
        await self._engine.call("held")  # The first call puts the hooks in.
        await check_hooks(self._engine, self._model, vllm.SamplingParams(max_tokens=1))
        wrap(engine_client, "generate", _generate)
        wrap(state.openai_serving_completion, "create_completion", self._create)
        wrap(state.openai_serving_chat, "create_chat_completion", self._create)
        wrap(state.openai_serving_responses, "create_responses", self._create)
        wrap(state.openai_serving_responses, "_generate_with_builtin_tools", _planned_early)
        logger.info("The manifold plugin has passed its start-up check.")
        if self._untested:
            logger.warning("It is not tested with %s.", ", ".join(self._untested))

    async def _create(
        self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Serve a request, with any captures and mounts that it carries."""
        if NAME not in (request.vllm_xargs or {}):
            return await original(request, *args, **kwargs)
        for option in ("use_beam_search", "background"):
            if option in type(request).model_fields and getattr(request, option):
                raise BadRequest(
                    f"With {option}, nothing can be captured or mounted. Leave it out."
                )
        order = Order(wire.parse(request.vllm_xargs[NAME]), self._model)
        exchange = request.vllm_xargs[NAME] = Exchange(order, self._engine, self._budget)
        try:
            reply = await original(request, *args, **kwargs)
            is_stream = isinstance(reply, AsyncGenerator)
            return exchange.stream(reply) if is_stream else exchange.with_result(reply)
        finally:
            exchange.give_back()  # A stream takes its share only once it is read.


def _generate(
    original: Callable[..., Any], prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Route a prompt to its exchange. Nothing that a client wrote reaches a worker as a plan."""
    exchange = plan_in(sampling_params)
    if exchange is None:
        return original(prompt, sampling_params, *args, **kwargs)
    if not isinstance(exchange, Exchange):
        raise BadRequest("This route can neither capture nor mount. Use /v1/chat/completions.")
    return exchange.generate(prompt, sampling_params, *args, **kwargs)


def _planned_early(original: Callable[..., Any], **kwargs: Any) -> Any:
    """Refuse a bad order now. The Responses route calls `generate` only after its stream's head."""
    if isinstance(exchange := plan_in(kwargs["sampling_params"]), Exchange):
        exchange.plan(kwargs["engine_input"], kwargs["sampling_params"])
    return original(**kwargs)


def _announcing(app: ASGIApp) -> ASGIApp:
    """Name the protocol in each reply, by which a gateway notices a restart with the plugin."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        def announce(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), _HEADER]
            return send(message)

        await app(scope, receive, announce)

    return serve


def _budget_bytes() -> int:
    given = os.environ.get(BUDGET_VARIABLE, str(_DEFAULT_BUDGET_MIB))
    if not given.isdecimal():
        raise ValueError(f"{BUDGET_VARIABLE} is {given!r}. Give a whole number of MiB.")
    return int(given) * 2**20


async def _served_model(engine_client: Any, chat: Any, args: Any) -> ServedModel:
    config, tokenizer = engine_client.model_config, engine_client.renderer.tokenizer
    if tokenizer is None:
        raise support.Unsupported("The manifold plugin needs a tokenizer. Serve with one.")
    text = TokenText(tokenizer)
    description = wire.Description(
        model=args.model,
        tokenizer=args.tokenizer or args.model,
        width=config.get_hidden_size(),
        blocks=config.get_total_num_hidden_layers(),
        architecture=config.architectures[0],
        dtype=str(config.dtype).removeprefix("torch."),
        placeholder=text.placeholder,
        separators=await _separators(chat, text),
    )
    return ServedModel(description, text, config.max_model_len)


async def _separators(chat: Any, text: TokenText) -> list[str]:
    """Return what the server's chat template puts after each message."""
    messages = [{"role": role, "content": _MARKER} for role in ("user", "assistant", "user")]
    try:
        _, [prompt] = await chat.render_chat_request(ChatCompletionRequest(messages=messages))
        rendered = "".join(text.pieces(prompt["prompt_token_ids"]))
    except Exception:  # A base model has no template, and a template can raise anything.
        return []
    return list(dict.fromkeys(rendered.split(_MARKER)[1:]))
