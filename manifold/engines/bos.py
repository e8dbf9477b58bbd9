"""The one rule by which every engine begins raw text with a BOS token.

A model that was trained with a BOS breaks down without one, but not every tokenizer adds it: those
of Gemma 4 leave it to the chat template. The rule needs only a way to tokenize, which a server has.
"""

from collections.abc import Callable
from itertools import dropwhile

_GEMMA = "<bos>"
"""Gemma needs it even where neither the tokenizer nor a template writes it."""
_OTHERS = (
    "<s>",
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "<BOS_TOKEN>",
)
"""A tokenizer's `bos_token` will not do, as it may only open each message, like `<|im_start|>`."""

PROBE_CHAT = [{"role": "user", "content": "a"}]


def find(encode: Callable[[str, bool], list[int]], chat: list[int]) -> int | None:
    """Return the model's BOS, or None if its texts have none.

    Args:
        encode: Tokenizes a text, with or without the special tokens that the tokenizer adds.
        chat: The tokens of `PROBE_CHAT`, or none if the model has no chat template.
    """
    if (added := encode("a", True)[:1]) and added != encode("a", False)[:1]:
        return added[0]
    for text in (_GEMMA, *(_OTHERS if chat else ())):
        if len(tokens := encode(text, False)) == 1 and (text == _GEMMA or tokens == chat[:1]):
            return tokens[0]
    return None


def begin_with(bos: int | None, tokens: list[int]) -> list[int]:
    """Return a text's tokens with one BOS in front, whether it had none, or also spelled one."""
    return tokens if bos is None else [bos, *dropwhile(lambda token: token == bos, tokens)]
