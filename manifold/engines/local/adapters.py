"""PEFT adapters. A model with an adapter is another model, and is named for its content."""

import hashlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub

from manifold.engines.local import blocks
from manifold.schemas import checks, names
from manifold.schemas.errors import Incompatible, InvalidInput, NotFound

_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True, slots=True)
class Adapter:
    source: str
    folder: Path

    @classmethod
    def fetch(cls, source: str) -> Self:
        folder = Path(source)
        if not folder.is_absolute():
            folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=list(_FILES)))
        for file in _FILES:
            if not (folder / file).is_file():
                raise NotFound(
                    f"The adapter {source} has no {file}. Give what PEFT's save_pretrained wrote."
                )
        return cls(source, folder)

    def model_name(self, base: str) -> str:
        digest = hashlib.sha256()
        for file in _FILES:
            with (self.folder / file).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return f"{names.short_model_name(base)}+{Path(self.source).name}-{digest.hexdigest()[:8]}"

    def applied_to(self, network: Any, base: str) -> Any:
        import peft

        try:
            with warnings.catch_warnings():
                # PEFT only warns of weights that it did not find, and runs without them.
                warnings.filterwarnings("error", message=".*missing adapter keys")
                return peft.PeftModel.from_pretrained(network, self.folder)
        except Exception as error:
            reason = " ".join(str(error).split())[:240]
            raise Incompatible(
                f"The adapter {self.source} does not load onto {base} ({reason}). Give the model "
                "that it was trained on, and check its files."
            ) from error


def turn_off(network: Any, layers: Iterable[int]) -> str:
    """Have these blocks run as the base model's do. Returns what that adds to the model's name."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    config, model = network.active_peft_config, unwrapped(network)
    depth = model.config.get_text_config().num_hidden_layers
    off = sorted({checks.whole_number(n, "A layer of the adapter", 0, depth - 1) for n in layers})
    if (
        config.peft_type != "LORA"
        or config.bias != "none"
        or config.modules_to_save
        or config.init_lora_weights not in (True, False, "gaussian")
    ):
        raise Incompatible(
            "Only a plain LoRA can be turned off by layer. This adapter is of another kind, or "
            "replaces some of the model's own weights or biases."
        )
    found = blocks.find(model, depth)
    parts = [part for n in off for part in found[n].modules() if isinstance(part, BaseTunerLayer)]
    if not parts:
        raise InvalidInput(
            f"The adapter has no weights in the layers {checks.quoted(off)}. Give some that it has."
        )
    for part in parts:
        part.enable_adapters(False)
    return "-off-" + checks.spans(off).replace(" ", "")


def unwrapped(network: Any) -> Any:
    """The transformers model inside a PEFT one, whose blocks hold the adapter."""
    if not hasattr(network, "get_base_model"):
        return network
    config = network.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise Incompatible(
            "This adapter adds tokens of its own or waits for certain ones, which the engine "
            "cannot follow. Use one that only changes weights, such as a plain LoRA."
        )
    return network.get_base_model()
