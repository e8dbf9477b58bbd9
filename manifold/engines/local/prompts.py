"""From text or chat messages to tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from manifold.schemas import checks, limits
from manifold.schemas.errors import InvalidInput

_PLAIN_CHAT_STOP = "\nUser:"
# The blocks up to a prefix's layer still read the placeholders. In a small trial on SmolLM2 and
# distilgpt2, newlines there kept the next token closest to what the prefix's own text gives;
# on SmolLM2, EOS was the worst.
_PLACEHOLDER = "\n"


def encode(prompt: object, tokenizer: Any) -> tuple[list[int], tuple[str, ...]]:
    """The prompt's tokens, and any stop strings that its template needs."""
    if isinstance(prompt, str):
        if not prompt:
            raise InvalidInput("The prompt is empty. Give some text.")
        return _tokens(prompt, tokenizer, add_special_tokens=True), ()
    messages = _messages(prompt)
    if tokenizer.chat_template is None:
        lines = [f"{each['role'].capitalize()}: {each['content'].strip()}" for each in messages]
        text = "\n".join([*lines, "Assistant:"])
        return _tokens(text, tokenizer, add_special_tokens=True), (_PLAIN_CHAT_STOP,)
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidInput(
            f"The model's chat template refuses these messages ({error}). Change their roles or "
            "order, or give the prompt as text."
        ) from None
    # The template has written the special tokens, BOS included.
    return _tokens(text, tokenizer, add_special_tokens=False), ()


def with_placeholders(tokens: list[int], count: int, tokenizer: Any) -> tuple[list[int], range]:
    """`tokens` with room for a prefix's rows, and where that room is."""
    if not count:
        return tokens, range(0)
    start = int(len(tokens) > 1 and tokens[0] == tokenizer.bos_token_id)
    placeholder = _tokens(_PLACEHOLDER, tokenizer, add_special_tokens=False)[-1]
    return [*tokens[:start], *[placeholder] * count, *tokens[start:]], range(start, start + count)


def _tokens(text: str, tokenizer: Any, *, add_special_tokens: bool) -> list[int]:
    checks.text(text, "The prompt", limits.TEXT_LENGTH)
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    if not tokens:
        raise InvalidInput(
            f"The tokenizer makes no tokens of {checks.quoted(text)}. Give other text."
        )
    return tokens


def _messages(chat: object) -> list[dict[str, Any]]:
    if not isinstance(chat, Sequence) or not chat:
        raise InvalidInput(
            f"A prompt is text or a list of chat messages, not {checks.quoted(chat)}."
        )
    messages = []
    for number, message in enumerate(chat, 1):
        if not isinstance(message, Mapping):
            raise InvalidInput(
                f"Message {number} is {checks.quoted(message)}. Give a role and a content, as in "
                "{'role': 'user', 'content': 'Hello'}."
            )
        checks.label(message.get("role"), f"Message {number}'s role")
        messages.append({**message, "content": _content(message.get("content"), number)})
    return messages


def _content(content: object, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidInput(
                    f"Message {number} holds {checks.quoted(part)}, and this engine reads only "
                    "text. Give a string, or parts like {'type': 'text', 'text': 'Hello'}."
                )
    return "\n".join(texts)
