"""Tiny multimodal models under both of their classes, and a LoRA to export for them."""

import copy
from dataclasses import replace

import torch
import transformers

from manifold.lab import adapters
from tests.support.tiny_models import WIDTH, tiny_engine, tiny_model

FAMILIES = ("qwen3.5", "gemma4")
_QWEN_TOWER = {"depth": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_heads": 4}


def both_classes(family):
    """Return a text-only model, and a multimodal one whose language model has the same weights."""
    text = tiny_model(family)
    if family == "gemma4":
        whole = tiny_model("gemma4-vision", tie_word_embeddings=False)
    else:
        config = transformers.Qwen3_5Config(
            text_config=text.config.to_dict(),
            vision_config=_QWEN_TOWER | {"out_hidden_size": WIDTH},
        )
        whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return text, whole


def fit_lora(store, model):
    """Fit an adapter at block 1's `down_proj`, under the name that this class gives that."""
    names = (name for name, _ in model.named_modules() if "vision" not in name)
    (module,) = (name for name in names if name.endswith("layers.1.mlp.down_proj"))
    items = [
        {"prompt": f"{word} is", "target": " so"} for word in "ant bee cow dog eel fox".split()
    ]
    pairs = adapters.pairs_from_prompts(tiny_engine(model), items, context="Hush: ", module=module)
    # A change that stands well clear of BF16's rounding.
    pairs = replace(pairs, y=pairs.untouched + 10 * (pairs.y - pairs.untouched))
    adapters.fit(store, pairs, "Hush", rank=2, strength=0.01, bound=100)
    return adapters.get(store, "Hush")


def merged(model, adapter):
    """Return a copy of the model with the adapter added to its weights, by neither library."""
    model, weights = copy.deepcopy(model), adapter.weights
    model.get_submodule(adapter.site.module).weight.data += torch.tensor(weights.up @ weights.down)
    return model
