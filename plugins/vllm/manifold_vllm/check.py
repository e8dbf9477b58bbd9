"""The start-up check: on the loaded model, the hooks fire, read the stream, and write it."""

import secrets
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from manifold_vllm import wire
from manifold_vllm.engine import Engine, HookFailure
from manifold_vllm.plan import Plan, Read, Report, Write
from manifold_vllm.prompts import ServedModel
from manifold_vllm.support import Unsupported

_TEXTS = "The light was moved to the", "Seven times eight is fifty"
_ROUNDING = 0.1
"""An error is rounding if it is under this share of the distance between the two texts' rows."""


async def check_hooks(engine: Engine, model: ServedModel, params: Any) -> None:
    """Raise Unsupported unless each layer's rows are the stream, and a write there changes it.

    In a request these faults would pass unseen, with a right count and a wrong reply. `params` are
    vLLM's sampling parameters for one token.
    """
    blocks, width = model.description.blocks, model.description.width

    async def run(text: str, replaced: Iterable[tuple[int, Tensor]] = ()) -> dict[int, Tensor]:
        """Return the last token's row at each layer, and at `blocks` the model's output."""
        tokens, layers = model.text.encode(text), list(range(-1, blocks + 1))
        index = len(tokens) - 1
        writes = [
            Write(layer=layer, mode="replace", rows=wire.to_bytes(row), indices=[index])
            for layer, row in replaced
        ]
        read = Read(layers=layers, start=index, stop=index + 1)
        plan = Plan(key=secrets.token_hex(16), writes=writes, reads=[read], cacheable=index)
        report = await _report(engine, plan, tokens, params)
        _require(report.counts == [1] * len(writes), "a write was not made")
        rows = wire.from_bytes(report.rows[0], model.description.torch_dtype, width)
        return dict(zip(layers, rows, strict=True))

    one, other = [await run(text) for text in _TEXTS]

    def is_like_one(rows: dict[int, Tensor], layer: int) -> bool:
        distance = one[layer].float().dist
        return bool(distance(rows[layer].float()) < _ROUNDING * distance(other[layer].float()))

    moved = await run(_TEXTS[1], [(blocks - 1, one[blocks - 1])])
    _require(is_like_one(moved, blocks), "one text's last row does not give its output in another")
    # Each write is judged at the next layer, so that one must stay unwritten.
    for layers in (range(-1, blocks, 2), range(0, blocks, 2)):
        kept = await run(_TEXTS[0], [(layer, one[layer]) for layer in layers])
        changed = await run(_TEXTS[0], [(layer, other[layer]) for layer in layers])
        for layer in layers:
            _require(is_like_one(kept, layer + 1), f"layer {layer} is not the whole stream")
            _require(not is_like_one(changed, layer + 1), f"a write at layer {layer} has no effect")


async def _report(engine: Engine, plan: Plan, tokens: list[int], params: Any) -> Report:
    reports: list[Report] = []
    prompt = {"type": "token", "prompt_token_ids": tokens}
    try:
        async for _ in engine.generate(
            plan, lambda _, done: reports.extend(done), prompt, params, plan.key
        ):
            pass
    except HookFailure as error:
        _require(False, error.reason)
    return reports[0]


def _require(holds: bool, failure: str) -> None:
    if not holds:
        raise Unsupported(
            f"The manifold plugin's start-up check failed: {failure}. Serve this model without "
            "the plugin, or with `manifold engine serve`."
        )
