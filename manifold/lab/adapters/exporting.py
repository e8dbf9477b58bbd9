"""Export an adapter for other programs: as a PEFT LoRA, or as its bare matrices."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from manifold import files
from manifold.codecs import safetensors
from manifold.errors import Conflict, Incompatible
from manifold.lab.adapters.storage import AdapterRef, get
from manifold.schemas.adapters import Adapter
from manifold.store import BaseStore

_ADAPTED_MODEL_NAME = re.compile(r".+\+.+-[0-9a-f]{8}")
_IN_A_BLOCK = re.compile(r"model\.(?:language_model\.)?(layers\..+)")
_MODEL_CONFIGS = ("config.json", "params.json")
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "consolidated*")


def export(
    store: BaseStore, adapter: AdapterRef, path: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write an adapter as a PEFT LoRA, or as its bare matrices.

    PEFT, vLLM and `TorchEngine(adapter=...)` load the LoRA. For a multimodal family it has the
    weights under the names of both the text-only and the multimodal class, so PEFT may warn of
    unexpected keys.

    Args:
        store: The store that has the adapter.
        adapter: An adapter, its name, or 8 or more digits of its id.
        path: A folder for the LoRA. A name that ends in .safetensors gets the matrices `down`,
            `up` and `offset` instead.
        overwrite: Replace files that exist. A folder that holds a model is refused even so.

    Returns:
        The files that were written.

    Raises:
        NotFound: The store has no such adapter.
        Incompatible: The adapter has no LoRA, since it acts on the residual stream or was fitted
            on top of another adapter.
        Conflict: A file exists, or the folder holds a model.
        Unavailable: A file cannot be written.
    """
    found, target = get(store, adapter), files.local_path(path)
    as_matrices = target.suffix.lower() == ".safetensors"
    _require_no_model(target.parent if as_matrices else target)
    if as_matrices:
        metadata = {"format": "manifold-adapter-v1", "adapter": found.model_dump_json()}
        contents = {target: safetensors.encode(found.weights.arrays(), metadata)}
    else:
        contents = {target / name: content for name, content in _lora_files(found).items()}
        with files.disk_errors(target):
            target.mkdir(exist_ok=True)
    for file in contents:
        files.require_free(file, overwrite=overwrite)
    for file, content in contents.items():
        with files.disk_errors(file), files.write_new_file(file, overwrite=overwrite) as stream:
            stream.write(content)
    return list(contents)


def _require_no_model(folder: Path) -> None:
    """Refuse a model's folder, whose loaders would take an adapter's files for the model's own."""

    def has_any(patterns: Iterable[str]) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    with files.disk_errors(folder):
        if has_any(_MODEL_CONFIGS) and has_any(_MODEL_WEIGHTS):
            raise Conflict(
                f"{folder} holds a model, which an adapter's files would break. Export to another "
                "folder."
            )


def _names_by_class(module: str) -> list[str]:
    """Return a projection's names in the text-only and the multimodal class of its model.

    A loader passes over the name that its class lacks. vLLM does that in silence even if no name
    is left, and then serves the base model.
    """
    found = _IN_A_BLOCK.fullmatch(module)
    return [f"model.{found[1]}", f"model.language_model.{found[1]}"] if found else [module]


def _lora_files(adapter: Adapter) -> dict[str, bytes]:
    """Return the files of a PEFT LoRA by name, in the order in which to write them."""
    site, advice = adapter.site, "Export its matrices, to a name that ends in .safetensors."
    if site.module is None:
        raise Incompatible(
            f"The adapter {adapter} changes the residual stream between blocks, where there is no "
            f"weight for a LoRA to add to. {advice} For a LoRA, collect pairs at a module."
        )
    if _ADAPTED_MODEL_NAME.fullmatch(site.model):
        raise Incompatible(
            f"The adapter {adapter} was fitted for {site.model}, and PEFT would load it onto the "
            f"base alone. {advice}"
        )
    modules = [site.module] if adapter.multimodal is False else _names_by_class(site.module)
    weights = {
        f"base_model.model.{module}.{part}.weight": matrix
        for module in modules
        for part, matrix in (("lora_A", adapter.weights.down), ("lora_B", adapter.weights.up))
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.loaded_from,
        "target_modules": modules,
        "r": adapter.rank,
        "lora_alpha": adapter.rank,  # PEFT scales by alpha over r.
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": site.transposed,
        "inference_mode": True,
    }
    # PEFT looks for the config, so it comes last, and a folder that was cut short does not load.
    return {
        "adapter_model.safetensors": safetensors.encode(
            weights, {"format": "pt", "manifold.adapter": adapter.id}
        ),
        "adapter_config.json": f"{json.dumps(config, indent=2)}\n".encode(),
    }
