"""From a hub id, a folder or a loaded model to a decoder with a name."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from transformers.utils.peft_utils import find_adapter_config_file

from manifold.engines.local import adapters
from manifold.engines.local.decoder import Decoder
from manifold.schemas import checks, extras, names, tensors
from manifold.schemas.errors import InvalidInput, ManifoldError, NotFound, TooLarge

_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in tensors.DTYPES}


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
    if adapter_off is not None and (adapter is None or not isinstance(adapter_off, Iterable)):
        raise InvalidInput("adapter_off is a list of layers, and needs adapter=.")
    device = None if device is None else _device(device)
    dtype = None if dtype is None else _dtype(dtype)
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
            return Decoder(model, *_tokenizer(tokenizer, name), name)

        source = _source(model, "model")
        name = name or source
        if adapter is not None:
            extras.require("torch", "A PEFT adapter", "peft")
            adapter_source = _source(adapter, "adapter")
            with _explained("adapter", adapter_source):
                found = adapters.Adapter.fetch(adapter_source)
        network = _network(source, device, dtype)
        if adapter is not None:
            network, name = found.applied_to(network, name), found.model_name(name)
        if adapter_off is not None:
            name += adapters.turn_off(network, adapter_off)
        return Decoder(network, *_tokenizer(source if tokenizer is None else tokenizer, name), name)


def _device(asked: Any) -> torch.device:
    try:
        device = torch.device(asked)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidInput(
            f"torch cannot use the device {checks.quoted(asked)}: {_gist(error)} Give one that "
            "this machine has, such as 'cpu' or 'cuda:0'."
        ) from None
    return device


def _dtype(asked: object) -> torch.dtype:
    name = str(asked).removeprefix("torch.")
    if name not in _DTYPES:
        raise InvalidInput(
            f"A model cannot run in {checks.quoted(asked)}. Use one of: {', '.join(_DTYPES)}."
        )
    return _DTYPES[name]


def _source(given: object, what: str) -> str:
    """A folder's absolute path, or a hub id as it is."""
    spelt = os.fspath(given) if isinstance(given, os.PathLike) else given
    spelt = checks.label(spelt, f"The {what}")
    folder = Path(os.path.expanduser(spelt))  # noqa: PTH111 (Path's own raises on a bad ~user)
    if os.path.isdir(folder):  # noqa: PTH112 (and its is_dir, on a name that is too long)
        return str(folder.resolve())
    if isinstance(given, os.PathLike) or names.is_host_path(spelt):
        raise NotFound(f"There is no folder at {spelt}. Give the {what}'s folder or its hub id.")
    return spelt


def _network(source: str, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Most CPUs emulate 16-bit products, several times slower than they do float32.
    default_dtype = torch.float32 if device.type == "cpu" else "auto"
    with _explained("model", source):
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
                f"{source} lacks {checks.counted(len(missing), 'weight')}, such as {missing[0]}, "
                "which would be random. Give a whole checkpoint of a causal language model."
            )
        return network.to(device)


def _tokenizer(given: Any, model_name: str) -> tuple[Any, str]:
    """The tokenizer, and the string by which a store knows it."""
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return given, given.name_or_path or model_name
    source = _source(given, "tokenizer")
    with _explained("tokenizer", source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # For a folder without its files, transformers makes up a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NotFound(f"{source} holds no tokenizer. Save one there, or give tokenizer=.")
    return tokenizer, source


@contextmanager
def _explained(what: str, source: str) -> Iterator[None]:
    """Each library under a loader fails with exceptions of its own."""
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
            f"The {what} {source} cannot be loaded: {_gist(error)} Check the hub id or folder, "
            "your access to it, and that it needs no code of its own."
        ) from error


def _gist(error: Exception) -> str:
    first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"{first_line.rstrip('.: ')}."


@contextmanager
def _quiet() -> Iterator[None]:
    """Progress bars and advice are for a terminal, not for a log."""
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
