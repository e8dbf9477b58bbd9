"""One interface to a loaded model of any architecture: its blocks, hooks and forward pass."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from manifold.engines.protocol import ModelCard
from manifold.engines.torch import chat_template
from manifold.errors import Incompatible
from manifold.schemas.tensors import Array

Hook = Callable[[Tensor], Tensor]
"""Takes a layer's [batch, columns, width] residuals, and returns those to go on with."""

PLAIN_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
"""Those that hold keys and values at most. By name, as not every transformers has each."""

_ENGINE_NAME = "transformers"

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # By release and architecture.
# A hook fires for whoever runs the model, so engines that share one share its lock.
_LOCKS: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()


class Decoder:
    """A decoder-only model with its tokenizer. Hold `lock` around `forward` and `logits_from`.

    `network` is the module that is called, and `model` the transformers model in it. They differ
    under PEFT.
    """

    def __init__(self, network: Any, tokenizer: Any, tokenizer_name: str, name: str) -> None:
        model: Any = unwrap_peft(network)
        if not isinstance(model, PreTrainedModel) or not model.can_generate():
            raise _unsupported(model, "it is not a transformers model that generates text")
        if model.config.is_encoder_decoder:
            raise _unsupported(model, "it has an encoder")
        config: Any = model.config.get_text_config()
        self.tokenizer = tokenizer
        self.width: int = config.hidden_size
        self.depth: int = config.num_hidden_layers
        self.vocabulary: int = config.vocab_size
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self.rope_switch = _rope_switch(config)
        self.bos = chat_template.find_bos(tokenizer)
        self.end_ids = _end_ids(model, tokenizer, self.vocabulary)
        self.card = ModelCard(
            name, _ENGINE_NAME, self.width, self.depth, type(model).__name__, tokenizer_name
        )
        self._network = network
        self.model = model
        self.blocks = find_blocks(model, self.depth)
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next(
            (name for name in _CACHE_ARGUMENTS if name in self._arguments), _CACHE_ARGUMENTS[0]
        )
        self.lock = _LOCKS.setdefault(model, threading.Lock())
        with self.lock:
            self.probed_cache = cache = self._probe()
        self.cache_kinds = {type(part).__name__ for part in getattr(cache, "layers", [cache])}

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, with no special tokens."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def require_in_vocabulary(self, tokens: list[int]) -> None:
        if max(tokens) >= self.vocabulary:
            raise Incompatible(
                f"The tokenizer gave token {max(tokens):,}, and {self.card.model} has only "
                f"{self.vocabulary:,}. Use the model's own tokenizer."
            )

    def versions(self) -> dict[str, str]:
        """Return what the model's numbers depend on.

        Only a sample of each weight is hashed, since hashing all of a large model takes minutes.
        """
        sample = xxhash.xxh3_64()
        for weight in self._network.parameters():
            sample.update(sample_of(weight).double().cpu().numpy().tobytes())
        is_cuda = self.device.type == "cuda"
        return {
            "weights": sample.hexdigest(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(self.device) if is_cuda else self.device.type,
            "threads": str(torch.get_num_threads()),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        }

    def fingerprint(self) -> dict[str, str]:
        """Hash a sample of the blocks' weights, rounded to each 16-bit dtype.

        A model that was loaded in one of the two has lost the bits that the other keeps.
        """
        weights = (weight for block in self.blocks for weight in block.parameters())
        sample = torch.cat([sample_of(weight).float().cpu() for weight in weights])
        halves = (torch.bfloat16, torch.float16)
        return {
            # They are sorted, since the order of a block's parts is the library's choice.
            str(dtype).removeprefix("torch."): xxhash.xxh3_64_hexdigest(
                np.sort(sample.to(dtype).view(torch.int16).numpy()).tobytes()
            )
            for dtype in halves
            if dtype == self.dtype or self.dtype not in halves
        }

    def forward(
        self,
        input_ids: Tensor,
        mask: Tensor,
        last_columns: list[int],
        hooks: Iterable[tuple[int, Hook]],
        *,
        cache: object,
        use_cache: bool,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Run one pass, and return each row's float32 logits at its last column, and the cache.

        `mask` covers the cached columns and the new ones, and by default gives the positions. No
        hook outlives the call.
        """
        if self._network.training:
            self._network.eval()
        inputs = {"use_cache": use_cache, self._cache_argument: cache}
        if "position_ids" in self._arguments:
            counted = (mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
            inputs["position_ids"] = counted if positions is None else positions
        if "logits_to_keep" in self._arguments:
            # A tensor, since for a number Gemma 4 drops the other columns from its last blocks.
            kept = sorted(set(last_columns))
            inputs["logits_to_keep"] = torch.tensor(kept, device=input_ids.device)
            last_columns = [kept.index(column) for column in last_columns]
        with hooked(self.blocks, hooks):
            output = self._network(
                input_ids=input_ids, attention_mask=mask, return_dict=True, **inputs
            )
        logits = output.logits[list(range(len(last_columns))), last_columns]
        return logits.float(), output.get(self._cache_argument)

    def logits_from(self, input_ids: Tensor, first: int) -> Tensor:
        """Return one text's float32 logits, [columns, vocabulary], from the column `first` on."""
        kept = torch.arange(first, input_ids.shape[1], device=input_ids.device)
        extra = {"logits_to_keep": kept} if "logits_to_keep" in self._arguments else {}
        output = self._network.eval()(
            input_ids=input_ids, use_cache=False, return_dict=True, **extra
        )
        logits: Tensor = output.logits[0, -len(kept) :]
        return logits.float()

    @torch.inference_mode()
    def unembed(self, residuals: Array) -> Array:
        """Return the logits of rows that leave the last block.

        The rows replace that block's output in a real pass, so the norm, scale and soft cap that
        follow are the model's own.
        """
        rows = torch.from_numpy(residuals.astype("float64"))[:, None]
        ones = torch.ones((len(rows), 1), dtype=torch.long, device=self.device)
        hooks: list[tuple[int, Hook]] = [(self.depth - 1, rows.to)]
        with self.lock:
            logits, _ = self.forward(
                ones, ones, [0] * len(rows), hooks, cache=None, use_cache=False
            )
        return logits.cpu().numpy()

    @torch.inference_mode()
    def _probe(self) -> Any:
        """Check in one small pass that the blocks carry the residual stream. Return its cache."""
        shapes: list[tuple[int, ...]] = []

        def note(residuals: Tensor) -> Tensor:
            shapes.append(tuple(residuals.shape))
            return residuals

        ones = torch.ones((1, 2), dtype=torch.long, device=self.device)
        hooks = [(layer, note) for layer in range(-1, self.depth)]
        _, cache = self.forward(ones, ones, [1], hooks, cache=None, use_cache=True)
        if shapes != [(1, 2, self.width)] * len(hooks):
            raise _unsupported(
                self.model, f"its blocks do not each pass on one stream of width {self.width}"
            )
        if cache is None:
            raise _unsupported(self.model, "it keeps no cache to decode with")
        return cache


@dataclass(frozen=True, slots=True)
class Step:
    """Where each request's positions lie in the [batch, columns] of one forward pass.

    The maps are by batch row. A request that has finished is in none.
    """

    columns: dict[int, dict[int, int]]
    """Each position's column, in rising order."""
    placeholders: dict[int, range] = field(default_factory=dict)
    """The columns of those before the prompt, which have no position."""
    runs: dict[int, list[range]] = field(default_factory=dict)
    """For each mount, the columns of the placeholders that it writes over."""
    device: torch.device = field(kw_only=True)


class Cells:
    """Some (row, column) pairs of a step, put on the device once for all the layers."""

    def __init__(self, pairs: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.rows = [row for row, _ in pairs]
        self._index = torch.tensor(list(zip(*pairs, strict=True)), device=device).unbind()
        self._device = device
        self._is_first_column = list(pairs) == [(row, 0) for row in range(len(pairs))]

    def copy_of(self, residuals: Tensor) -> Tensor:
        """Copy the cells, as [cells, width]. A decode step is cloned, which beats a gather."""
        if self._is_first_column and residuals.shape[:2] == (len(self.rows), 1):
            return residuals.clone().squeeze_(1)
        return residuals[self.index(residuals)]

    def index(self, residuals: Tensor) -> tuple[Tensor, ...]:
        """Return the index of the cells, on the device of `residuals`."""
        if residuals.device == self._device:
            return self._index
        # A large model's layers can lie on several devices.
        return tuple(part.to(residuals.device) for part in self._index)


@contextmanager
def hooked(blocks: nn.ModuleList, hooks: Iterable[tuple[int, Hook]]) -> Iterator[None]:
    """Hook the given layers' residuals until exit. Hooks on one layer run in order."""
    with ExitStack() as handles:
        for layer, hook in hooks:
            if layer == -1:
                handle = blocks[0].register_forward_pre_hook(
                    partial(_pre_hook, hook), with_kwargs=True
                )
            else:
                handle = blocks[layer].register_forward_hook(partial(_post_hook, hook))
            handles.enter_context(handle)
        yield


def apply_hook(output: Any, hook: Hook) -> Any:
    """Apply a hook to a block's output, which is its residuals or a tuple that starts with them."""
    return hook(output) if isinstance(output, Tensor) else (hook(output[0]), *output[1:])


def _pre_hook(
    hook: Hook, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (hook(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": hook(kwargs["hidden_states"])}


def _post_hook(hook: Hook, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return apply_hook(output, hook)


def unwrap_peft(network: Any) -> Any:
    """Return the transformers model inside a PEFT one, whose blocks hold the adapter."""
    if not hasattr(network, "get_base_model"):
        return network
    config = network.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise Incompatible(
            "This adapter adds tokens of its own or waits for certain ones, which the engine "
            "cannot follow. Use one that only changes weights, such as a plain LoRA."
        )
    return network.get_base_model()


def find_blocks(model: Any, depth: int) -> nn.ModuleList:
    """Find the language model's outermost list of `depth` modules, leaving out any vision tower."""
    level = [model.get_decoder()]
    while level:
        lists = [each for each in level if isinstance(each, nn.ModuleList) and len(each) == depth]
        if len(lists) == 1:
            return lists[0]
        if lists:
            break
        level = [child for module in level for child in module.children()]
    raise _unsupported(model, f"it has no single list of {depth} decoder blocks")


def _unsupported(model: object, reason: str) -> Incompatible:
    return Incompatible(
        f"The engine cannot run a {type(model).__name__}: {reason}. Use a decoder-only language "
        "model, as AutoModelForCausalLM loads it, or capture it yourself and call store.add."
    )


def sample_of(weight: Tensor) -> Tensor:
    """Return a few hundred evenly spaced values."""
    values = weight.detach().flatten()
    return values[:: max(1, len(values) // 256)]


def _rope_switch(config: Any) -> int | None:
    """Return the length beyond which LongRoPE rotates all of a pass's keys differently.

    Dynamic RoPE changes only beyond the model's context, where the engine does not go.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    long = (each for each in kinds if each.get("rope_type") == "longrope")
    return next((each["original_max_position_embeddings"] for each in long), None)


def _end_ids(model: Any, tokenizer: Any, vocabulary: int) -> frozenset[int]:
    stated = model.generation_config.eos_token_id
    ids = [*(stated if isinstance(stated, list | tuple) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None and token < vocabulary)
