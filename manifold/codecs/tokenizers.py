"""Token ids to text, with a tokenizer that is already on this machine. Nothing is downloaded."""

import functools
from typing import Any


def decode(name: str, token_ids: list[int]) -> str | None:
    """Decode token ids, or return None if the tokenizer is not cached or lacks one of them."""
    try:
        tokenizer = _cached(name)
    except (ImportError, OSError, ValueError):
        return None
    if any(tokenizer.id_to_token(token) is None for token in set(token_ids)):
        return None
    return str(tokenizer.decode(token_ids, skip_special_tokens=False))


@functools.lru_cache(maxsize=4)
def _cached(name: str) -> Any:
    """Load a tokenizer from the Hugging Face cache. A transcript's `name` is never a path."""
    import huggingface_hub
    import tokenizers

    path = huggingface_hub.hf_hub_download(name, "tokenizer.json", local_files_only=True)
    return tokenizers.Tokenizer.from_file(path)
