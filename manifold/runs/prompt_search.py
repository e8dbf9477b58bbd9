"""Make a search's query from a prompt, in the way that the States to be searched were captured."""

from manifold.codecs import sigcap
from manifold.engines.protocol import (
    CaptureParams,
    Completion,
    Engine,
    Job,
    Prompt,
    SamplingParams,
    capabilities_of,
)
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas import tensors
from manifold.schemas.search import CapturedPrompt, CaptureSettings
from manifold.schemas.tensors import Array

_SPECIAL_TOKENS = 2
"""The most tokens that a tokenizer puts around raw text. A chat template adds more."""


def query_vector(
    engine: Engine, prompt: Prompt, stored: CaptureSettings, chat: bool | None
) -> Array:
    """Have the engine read a prompt, and return the vector that its State would be searched by."""
    if len(stored.policies) > 1:
        raise InvalidInput(
            f"Those States were captured with the policies {' and '.join(stored.policies)}, which "
            "do not compare. Choose one with `policy`."
        )
    capture = CaptureParams((stored.layer,), next(iter(stored.policies), "last"), "prompt")
    if isinstance(prompt, str) and (_were_chats(engine, stored, capture) if chat is None else chat):
        prompt = [*_system_messages(stored.prompts), {"role": "user", "content": prompt}]
    done = _read(engine, prompt, capture)
    deposit = done.deposit and sigcap.decode(done.deposit)
    drafts = sigcap.drafts(deposit, model=stored.model, layer=None, source=None) if deposit else []
    for draft in drafts:
        if (draft.layer, draft.site) == (stored.layer, "residual"):
            return tensors.search_vector(draft.payload.tensor)[0]
    raise Incompatible(
        f"The engine gave no State at layer {stored.layer} to search by. {' '.join(done.warnings)}"
    )


def _read(engine: Engine, prompt: Prompt, capture: CaptureParams) -> Completion:
    (done,) = engine.run(Job([prompt], SamplingParams(max_tokens=0), capture))
    return done


def _were_chats(engine: Engine, stored: CaptureSettings, capture: CaptureParams) -> bool:
    """Tell by their numbers of tokens whether the stored prompts went through a chat template."""
    tokenizer = capabilities_of(engine).tokenizer

    def tokenize(text: str) -> list[int] | None:
        if tokenizer:
            return tokenizer.tokenize(text)
        return _read(engine, text, capture).prompt_token_ids

    def is_chat(prompt: CapturedPrompt) -> bool:
        if not prompt.is_one_message:
            return True
        if prompt.tokens is not None and (raw := tokenize(prompt.text)) is not None:
            return prompt.tokens > len(raw) + _SPECIAL_TOKENS
        raise InvalidInput(
            "The store does not show whether those States were read through a chat template. Say "
            "so with `chat`, or with --chat or --no-chat."
        )

    if len(found := set(map(is_chat, stored.prompts))) > 1:
        raise InvalidInput(
            "Some of those States were read through a chat template, and some as raw text. Choose "
            "with `chat`, or with --chat or --no-chat."
        )
    return any(found)


def _system_messages(prompts: list[CapturedPrompt]) -> list[dict[str, str]]:
    """Return the system message that all the stored prompts have, if there is one."""
    first, *others = {prompt.system for prompt in prompts} or {None}
    return [{"role": "system", "content": first}] if first and not others else []
