"""Tiny random models and a byte tokenizer, built offline, and a plain pass to check against."""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from manifold.engines.torch import TorchEngine

WIDTH, DEPTH, CONTEXT = 32, 4, 512
PAD, BOS, EOS = 0, 1, 2
VOCABULARY = 3 + 256
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_TEXT = {
    **_TOKENS,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
    # At the usual 0.02, a model this small repeats one token whatever came before.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
_SLIDING = {
    **_TEXT,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * (DEPTH // 2),
}
# As deep and as wide as the language model, so that only its place tells the two apart.
_TOWER = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
}
_GEMMA4 = {
    **_SLIDING,
    "global_head_dim": 8,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GPT = {**_TOKENS, "n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "n_positions": CONTEXT}
_CONFIGS = {
    "llama": ("llama", _TEXT),
    "gpt2": ("gpt2", {**_GPT, "initializer_range": 0.2}),
    "gptj": ("gptj", {**_GPT, "initializer_range": 0.2, "rotary_dim": 4}),  # Blocks give tuples.
    "qwen2": ("qwen2", _TEXT),
    "qwen3": ("qwen3", _TEXT),
    "qwen3.5": (
        "qwen3_5_text",
        {
            **_TEXT,
            "layer_types": ["linear_attention", "full_attention"] * (DEPTH // 2),
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    "gemma2": ("gemma2", _SLIDING),
    "gemma3": ("gemma3_text", _SLIDING),
    "gemma3-vision": (
        "gemma3",
        {
            "text_config": _SLIDING,
            "vision_config": {**_TOWER, "image_size": 8, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-vision": (
        "gemma4",
        {
            "text_config": _GEMMA4,
            "vision_config": {
                **_TOWER,
                "num_key_value_heads": 4,
                "head_dim": 8,
                "position_embedding_size": 8,
            },
        },
    ),
}
FAMILIES = tuple(_CONFIGS)


def tiny_tokenizer(chat_template=None, padding_side="right"):
    """A token for each UTF-8 byte, after a BOS."""
    alphabet = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
        padding_side=padding_side,
    )


def tiny_model(family="llama", *, seed=0, dtype=torch.float32, **changes):
    model_type, settings = _CONFIGS[family]
    config = transformers.AutoConfig.for_model(model_type, **{**settings, **changes})
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tiny_engine(model="llama", **options):
    """An engine on a family's tiny model, or on one that is already built."""
    defaults = {"name": f"tiny/{model if isinstance(model, str) else 'model'}"}
    network = tiny_model(model) if isinstance(model, str) else model
    return TorchEngine(network, **{**defaults, "tokenizer": tiny_tokenizer(), **options})


def save_tiny_model(folder, family="llama", *, chat_template=None, **options) -> Path:
    """A folder that `TorchEngine` and the command line load like any checkpoint."""
    tiny_model(family, **options).save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return Path(folder)


def save_tiny_lora(folder, family="llama", *, seed=0, **changes) -> Path:
    """A LoRA for `tiny_model(family)`. Its weights are random, so it changes the model."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = tiny_model(family, **changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        peft.get_peft_model(model, config).save_pretrained(folder)
    return Path(folder)


def plain_pass(model, token_ids, edits=()):
    """(logits, residuals by layer) of one unpadded pass without a cache or any of the engine.

    Each edit is (layer, column, function), and maps that column's residual to a new one.
    """
    last_block = f".{model.config.get_text_config().num_hidden_layers - 1}"
    [blocks] = [
        model.get_submodule(name.removesuffix(last_block))
        for name, _ in model.named_modules()
        if name.endswith((f".layers{last_block}", f".h{last_block}")) and "vision" not in name
    ]
    residuals = {}

    def visit(layer, hidden):
        for at, column, edit in edits:
            if at == layer:
                hidden[0, column] = edit(hidden[0, column])
        residuals[layer] = hidden[0].cpu().clone()

    handles = [blocks[0].register_forward_pre_hook(lambda _, args: visit(-1, args[0]))]
    for layer, block in enumerate(blocks):
        handles.append(
            block.register_forward_hook(
                lambda _, __, out, at=layer: visit(at, out[0] if isinstance(out, tuple) else out)
            )
        )
    with torch.no_grad():
        logits = model(torch.tensor([token_ids], device=model.device), use_cache=False).logits
    for handle in handles:
        handle.remove()
    return logits[0].float().cpu(), residuals


def fed_tokens(completion):
    """What the model read: the prompt, and the reply without its last token."""
    return completion.prompt_token_ids + completion.token_ids[:-1]


def captured(completion, layer=None):
    """The deposit's rows, or those of one layer."""
    content = safetensors.torch.load(completion.deposit)
    rows = content["residual"]
    return rows if layer is None else rows[content["residual.index"][:, 1] == layer]


def assert_close(actual, expected, tolerance=1e-4):
    """Equal but for the order of float sums, which padding and caching change."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )
