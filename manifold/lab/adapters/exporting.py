"""An adapter for other programs: a PEFT LoRA, or its bare matrices."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from manifold import files
from manifold.codecs import safetensors
from manifold.errors import Conflict, Incompatible
from manifold.lab.adapters import keeping
from manifold.schemas.adapters import Adapter
from manifold.store import Store

_UNDER_AN_ADAPTER = re.compile(r".+\+.+-[0-9a-f]{8}")
_MODEL_CONFIGS = ("config.json", "params.json")
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "consolidated*")


def export(
    store: Store, adapter: keeping.Which, path: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write a LoRA's folder, or the matrices if `path` ends in .safetensors. Gives the files."""
    found, target = keeping.get(store, adapter), files.local_path(path)
    is_plain = target.suffix.lower() == ".safetensors"
    _require_no_model(target.parent if is_plain else target)
    if is_plain:
        metadata = {"format": "manifold-adapter-v1", "adapter": found.model_dump_json()}
        contents = {target: safetensors.encode(asdict(found.weights), metadata)}
    else:
        contents = {target / name: content for name, content in _lora(found).items()}
        with files.disk_errors(target):
            target.mkdir(exist_ok=True)
    for file in contents:
        files.require_free(file, overwrite=overwrite)
    for file, content in contents.items():
        with files.disk_errors(file), files.write_new_file(file, overwrite=overwrite) as stream:
            stream.write(content)
    return list(contents)


def _require_no_model(folder: Path) -> None:
    """Loaders would take a LoRA's config for the folder's own, and matrices for its weights."""
    with files.disk_errors(folder):
        if all(any(any(folder.glob(p)) for p in each) for each in (_MODEL_CONFIGS, _MODEL_WEIGHTS)):
            raise Conflict(
                f"{folder} holds a model, which an adapter's files would break. Export to another "
                "folder."
            )


def _lora(adapter: Adapter) -> dict[str, bytes]:
    site, plainly = adapter.site, "Export its matrices, to a name that ends in .safetensors."
    if site.module is None:
        raise Incompatible(
            f"The adapter {adapter} changes the residual stream between blocks, where there is no "
            f"weight for a LoRA to add to. {plainly} For a LoRA, collect pairs at a module."
        )
    if _UNDER_AN_ADAPTER.fullmatch(site.model):
        raise Incompatible(
            f"The adapter {adapter} was fitted for {site.model}, and PEFT would load it onto the "
            f"base alone. {plainly}"
        )
    key = f"base_model.model.{site.module}"
    weights = {
        f"{key}.lora_A.weight": adapter.weights.down,
        f"{key}.lora_B.weight": adapter.weights.up,
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.loaded_from,
        "target_modules": [site.module],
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
