"""Token ids to text, with a tokenizer that is already on this machine. Nothing is downloaded."""

import functools
from typing import Any


def decode(name: str, token_ids: list[int]) -> str | None:
    """None if the tokenizer is not at hand, or if it does not know every one of these ids."""
    try:
        tokenizer = _cached(name)
    except (ImportError, OSError, ValueError):
        return None
    if any(tokenizer.id_to_token(token) is None for token in set(token_ids)):
        return None
    return str(tokenizer.decode(token_ids, skip_special_tokens=False))


@functools.lru_cache(maxsize=4)
def _cached(name: str) -> Any:
    """Only the Hugging Face cache is looked in: a name from a transcript is never a path here."""
    import huggingface_hub
    import tokenizers

    path = huggingface_hub.hf_hub_download(name, "tokenizer.json", local_files_only=True)
    return tokenizers.Tokenizer.from_file(path)
