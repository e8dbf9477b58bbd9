"""A few lines in the place of vLLM's runner and client, around a model whose rows are plain to see.

What vLLM itself does is tested in `live`.
"""

from types import SimpleNamespace

import torch
from torch import nn

from manifold_vllm.hooks import Hooks, Scheduled, find_blocks
from manifold_vllm.prompts import ServedModel
from manifold_vllm.token_text import TokenText
from manifold_vllm.wire import Description
from tests.support.tiny_models import CONTEXT, DEPTH, WIDTH, tiny_tokenizer


class Block(nn.Module):
    """Adds 1 to the stream, which it hands on in two parts, as vLLM's Llama does."""

    def forward(self, positions, hidden_states, residual):
        stream = hidden_states if residual is None else hidden_states + residual
        return torch.ones_like(stream), stream.clone()


class Model(nn.Module):
    """Layer L holds token + L + 1 in each column."""

    def __init__(self, block=Block):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(DEPTH))

    def forward(self, tokens):
        hidden, residual = tokens[:, None].repeat(1, WIDTH), None
        for layer in self.layers:
            hidden, residual = self.call(layer, hidden, residual)
        return hidden + residual

    def call(self, layer, hidden, residual):
        return layer(None, hidden, residual=residual)


class Compiled(Model):
    """Runs no hook of a block."""

    def call(self, layer, hidden, residual):
        return layer.forward(None, hidden, residual)


class Worker:
    def __init__(self, model=None, captures=True):
        self.model = model or Model()
        blocks = find_blocks(self.model, DEPTH)
        self.hooks = Hooks(
            self.model, blocks, torch.float32, WIDTH, captures=captures, upload=torch.Tensor.to
        )

    def step(self, *requests, padding=0):
        """Run (id, first index, tokens) of each request as one batch. Return the first column."""
        batch, tokens = [], []
        for request_id, start, own in requests:
            batch.append(Scheduled(request_id, len(tokens), range(start, start + len(own))))
            tokens += own
        self.hooks.begin_step(batch)
        output = self.model(torch.tensor(tokens + [0] * padding, dtype=torch.float32))
        self.hooks.end_step()
        return output[:, 0].tolist()


class Client:
    """Reads a prompt in one step on each worker, and answers with one token."""

    errored = False

    def __init__(self, *workers):
        self.workers = workers

    async def generate(self, prompt, params, request_id):
        for worker in self.workers:
            worker.hooks.admit(request_id, params.extra_args["manifold"])
            worker.step((request_id, 0, prompt["prompt_token_ids"]))
        yield SimpleNamespace(finished=True, outputs=[SimpleNamespace(index=0, token_ids=[5])])

    async def collective_rpc(self, _, args):
        return [getattr(worker.hooks, args[0])(*args[1:]) for worker in self.workers]


PARAMS = SimpleNamespace(extra_args=None, output_kind=SimpleNamespace(name="FINAL_ONLY"))


def served_model(dtype="float32"):
    text = TokenText(tiny_tokenizer())
    description = Description("m", "m", WIDTH, DEPTH, "Toy", dtype, text.placeholder, [])
    return ServedModel(description, text, CONTEXT)
