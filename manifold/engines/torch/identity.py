"""Hash what a cache depends on beside its tokens: the weights, their settings and the mounts."""

import json
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

from manifold.codecs.segments import Identity
from manifold.engines.torch.decoder import Decoder, sample_of
from manifold.engines.torch.requests import JobPlan

_IDLE_SETTINGS = ("_", "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")
_PEFT_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")
_ROW_BYTES = 8192


class Identifier:
    """Identifies a model. It reads every weight once, and again only if it sees a change."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._known: tuple[object, str] = (None, "")

    def of(self, plan: JobPlan | None = None, tokens: int = 0) -> Identity:
        """Return the identity of the cache of a prompt of so many tokens, under a job's mounts."""
        switch = self._decoder.rope_switch
        return Identity(
            weights=self._weights(),
            dtype=str(self._decoder.dtype).removeprefix("torch."),
            mounts=_hash_mounts(plan) if plan else "",
            long_rope=switch is not None and tokens > switch,
        )

    def _weights(self) -> str:
        model = self._decoder.model
        named = {name: each for name, each in model.state_dict().items() if torch.is_tensor(each)}
        switches = [
            repr([own.get(name) for name in _PEFT_SWITCHES])
            for own in map(vars, model.modules())
            if "_active_adapter" in own
        ]
        # A write through `.data` leaves a tensor's version as it was, hence the sample.
        sample = torch.cat([sample_of(each).to(model.device) for each in named.values()])
        versions = [(w.data_ptr(), w.is_inference() or w._version) for w in named.values()]
        signs = (versions, switches, _hash("", [sample]))
        if signs != self._known[0]:
            settings = model.config.get_text_config().to_dict()
            used = {key: each for key, each in settings.items() if not _is_idle(key)}
            text = json.dumps([used, switches, sorted(named)], sort_keys=True, default=str)
            self._known = (signs, _hash(text, (_sums(named[name]) for name in sorted(named))))
        return self._known[1]


def _is_idle(setting: str) -> bool:
    return setting.startswith(_IDLE_SETTINGS) or setting.endswith("_token_id")


def _hash_mounts(plan: JobPlan) -> str:
    """Hash the mounts that act on a prompt's start, whatever its length."""
    prefixes = [mount for mount in plan.mounts if mount.added_tokens]
    adapters = [adapter for adapter in plan.adapters if adapter.point.projection is not None]
    if not prefixes and not adapters:
        return ""
    places = [(each.layer, each.mode, len(each.rows)) for each in prefixes]
    weights = [part for each in adapters for part in (each.down, each.up, each.offset)]
    text = repr([places, [adapter.module for adapter in adapters]])
    return _hash(text, [*(mount.rows for mount in prefixes), *weights])


def _sums(weight: Tensor) -> Tensor:
    """Reduce a tensor's bits, on its own device, to the sums of their rows and of their columns.

    Integer sums are exact, so every device gives the same ones.
    """
    data = _bytes(weight)
    whole = len(data) - len(data) % _ROW_BYTES
    if not whole:
        return data
    rows = data[:whole] if data.storage_offset() % 8 == 0 else data[:whole].clone()
    rows = rows.view(torch.int64).view(-1, _ROW_BYTES // 8)
    return torch.cat([_bytes(rows.sum(0)), _bytes(rows.sum(1)), data[whole:]])


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def _hash(text: str, tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for tensor in tensors:
        digest.update(_bytes(tensor).cpu().numpy().tobytes())
    return digest.hexdigest()
