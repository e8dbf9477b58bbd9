"""Load a model, its tokenizer and any PEFT adapter, and give the result its name.

A model with an adapter is another model, and is named for the adapter's content.
"""

import hashlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors
import torch
import transformers
from huggingface_hub.errors import HFValidationError
from transformers.utils.peft_utils import find_adapter_config_file

from manifold import extras, validation
from manifold.engines.torch import decoder
from manifold.engines.torch.decoder import Decoder, unwrap_peft
from manifold.errors import Incompatible, InvalidInput, ManifoldError, NotFound, TooLarge
from manifold.schemas import names, tensors

_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in tensors.DTYPES}
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def load(
    model: object,
    *,
    adapter: object,
    adapter_off: Iterable[int] | None,
    device: Any,
    dtype: Any,
    name: str | None,
    tokenizer: Any,
) -> Decoder:
    """Load and check a model. `TorchEngine` documents the arguments."""
    if adapter_off is not None and (adapter is None or not isinstance(adapter_off, Iterable)):
        raise InvalidInput("adapter_off is a list of layers, and needs adapter=.")
    device = None if device is None else _parse_device(device)
    dtype = None if dtype is None else _parse_dtype(dtype)
    name = None if name is None else names.model_string(name)
    with _quiet():
        if isinstance(model, torch.nn.Module):
            if name is None or tokenizer is None:
                raise InvalidInput(
                    "A loaded model does not say which weights it holds. Give name=, by which a "
                    "store will know it, and tokenizer=."
                )
            if adapter is not None:
                raise InvalidInput(
                    "adapter= would change your loaded model. Wrap it in a peft.PeftModel "
                    "yourself, or give its hub id or folder."
                )
            if device is not None or dtype is not None:
                model.to(device=device, dtype=dtype)
            return Decoder(model, *_load_tokenizer(tokenizer, name), name)

        source = _resolve_source(model, "model")
        name = name or source
        if adapter is not None:
            extras.require("torch", "A PEFT adapter", "peft")
            adapter_source = _resolve_source(adapter, "adapter")
            with _loading_errors("adapter", adapter_source):
                found = PeftAdapter.fetch(adapter_source)
        network = _load_network(source, device, dtype)
        if adapter is not None:
            network, name = found.apply_to(network, name), found.model_name(name)
        if adapter_off is not None:
            name += _disable_adapter_layers(network, adapter_off)
        return Decoder(
            network, *_load_tokenizer(source if tokenizer is None else tokenizer, name), name
        )


@dataclass(frozen=True, slots=True)
class PeftAdapter:
    """A PEFT adapter's files."""

    source: str
    folder: Path

    @classmethod
    def fetch(cls, source: str) -> Self:
        """Find the adapter in a folder, or download it from the hub."""
        folder = Path(source)
        if not folder.is_absolute():
            folder = Path(
                huggingface_hub.snapshot_download(source, allow_patterns=list(_ADAPTER_FILES))
            )
        for file in _ADAPTER_FILES:
            if not (folder / file).is_file():
                raise NotFound(
                    f"The adapter {source} has no {file}. Give what PEFT's save_pretrained wrote."
                )
        return cls(source, folder)

    def model_name(self, base: str) -> str:
        """Name the adapted model: the base, the adapter, and a hash of the adapter's files."""
        digest = hashlib.sha256()
        for file in _ADAPTER_FILES:
            with (self.folder / file).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return f"{names.short_model_name(base)}+{Path(self.source).name}-{digest.hexdigest()[:8]}"

    def apply_to(self, network: Any, base: str) -> Any:
        """Wrap `network`, which is called `base`, in the adapter."""
        import peft

        try:
            with warnings.catch_warnings():
                if self._is_own_export():  # It also has its weights under another class's names.
                    warnings.filterwarnings("ignore", message=".*unexpected adapter keys")
                # PEFT only warns of weights that it did not find, and runs without them.
                warnings.filterwarnings("error", message=".*missing adapter keys")
                return peft.PeftModel.from_pretrained(network, self.folder)
        except Exception as error:
            reason = " ".join(str(error).split())[:240]
            raise Incompatible(
                f"The adapter {self.source} does not load onto {base} ({reason}). Give the model "
                "that it was trained on, and check its files."
            ) from error

    def _is_own_export(self) -> bool:
        with safetensors.safe_open(self.folder / _ADAPTER_FILES[1], "pt") as weights:
            return "manifold.adapter" in (weights.metadata() or {})


def _disable_adapter_layers(network: Any, layers: Iterable[int]) -> str:
    """Turn the adapter off in these blocks, and return the suffix for the model's name."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    config, model = network.active_peft_config, unwrap_peft(network)
    depth = model.config.get_text_config().num_hidden_layers
    off = sorted(
        {validation.whole_number(n, "A layer of the adapter", 0, depth - 1) for n in layers}
    )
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
    found = decoder.find_blocks(model, depth)
    parts = [part for n in off for part in found[n].modules() if isinstance(part, BaseTunerLayer)]
    if not parts:
        raise InvalidInput(
            f"The adapter has no weights in the layers {validation.quoted(off)}. Give some that "
            "it has."
        )
    for part in parts:
        part.enable_adapters(False)
    return "-off-" + validation.format_ranges(off).replace(" ", "")


def _parse_device(asked: Any) -> torch.device:
    try:
        device = torch.device(asked)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidInput(
            f"torch cannot use the device {validation.quoted(asked)}: {_first_line(error)} Give "
            "one that this machine has, such as 'cpu' or 'cuda:0'."
        ) from None
    return device


def _parse_dtype(asked: object) -> torch.dtype:
    name = str(asked).removeprefix("torch.")
    if name not in _DTYPES:
        raise InvalidInput(
            f"A model cannot run in {validation.quoted(asked)}. Use one of: {', '.join(_DTYPES)}."
        )
    return _DTYPES[name]


def _resolve_source(given: object, what: str) -> str:
    """Return a folder's absolute path, or a hub id as it is."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    text = validation.label(text, f"The {what}")
    folder = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on a bad ~user)
    if os.path.isdir(folder):  # noqa: PTH112 (and its is_dir, on a name that is too long)
        return str(folder.resolve())
    if isinstance(given, os.PathLike) or names.is_host_path(text):
        raise NotFound(f"There is no folder at {text}. Give the {what}'s folder or its hub id.")
    return text


def _load_network(source: str, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Most CPUs emulate 16-bit products, several times slower than they do float32.
    default_dtype = torch.float32 if device.type == "cpu" else "auto"
    with _loading_errors("model", source):
        if find_adapter_config_file(source):
            raise InvalidInput(
                f"{source} is an adapter. Give its base model, and this as the adapter."
            )
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype or default_dtype, trust_remote_code=False, output_loading_info=True
        )
        network, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InvalidInput(
                f"{source} lacks {validation.counted(len(missing), 'weight')}, such as "
                f"{missing[0]}, which would be random. Give a whole checkpoint of a causal "
                "language model."
            )
        return network.to(device)


def _load_tokenizer(given: Any, model_name: str) -> tuple[Any, str]:
    """Return the tokenizer, and the string by which a store knows it."""
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return given, given.name_or_path or model_name
    source = _resolve_source(given, "tokenizer")
    with _loading_errors("tokenizer", source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # For a folder without its files, transformers makes up a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NotFound(f"{source} holds no tokenizer. Save one there, or give tokenizer=.")
    return tokenizer, source


@contextmanager
def _loading_errors(what: str, source: str) -> Iterator[None]:
    """Turn the exceptions of the libraries under a loader into Manifold's."""
    try:
        yield
    except ManifoldError:
        raise
    except torch.OutOfMemoryError as error:
        raise TooLarge(
            f"The {what} {source} does not fit on the device. Free it, or use a 16-bit dtype."
        ) from error
    except Exception as error:
        kind = NotFound if isinstance(error, OSError | HFValidationError) else InvalidInput
        raise kind(
            f"The {what} {source} cannot be loaded: {_first_line(error)} Check the hub id or "
            "folder, your access to it, and that it needs no code of its own."
        ) from error


def _first_line(error: Exception) -> str:
    first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"{first_line.rstrip('.: ')}."


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' progress bars and advice, unless stderr is a terminal."""
    if sys.stderr.isatty():
        yield
        return
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
