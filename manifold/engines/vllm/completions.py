"""Ask any OpenAI-compatible server for one prompt's reply."""

from manifold.codecs.replies import ReplyAccumulator
from manifold.engines import bos
from manifold.engines.protocol import Completion, Prompt, SamplingParams, is_prefilled
from manifold.engines.vllm.client import Json, ServedModel, VllmClient
from manifold.errors import Unavailable

NEUTRAL_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""vLLM's own settings, switched off. It would take them from the checkpoint's generation_config."""
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
"""OpenAI's, which it would take from there too."""

_BOS_WARNING = (
    "The engine's /tokenize does not answer, so raw text may lack a BOS that the model needs. Let "
    "any proxy pass that route, or send a chat."
)


def route_for(prompt: Prompt) -> str:
    return "/v1/completions" if isinstance(prompt, str) else "/v1/chat/completions"


def request_body(
    client: VllmClient, served: ServedModel, prompt: Prompt, sampling: SamplingParams
) -> tuple[Json, list[str]]:
    """Return a request that is read and sampled as on the torch engine, and any warnings."""
    body: Json = {
        "model": served.name,
        "max_tokens": sampling.max_tokens or 1,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        **NO_PENALTIES,
        **NEUTRAL_SAMPLING,
    }
    optional = {
        "min_tokens": sampling.min_tokens,
        "stop": sampling.stop,
        "return_token_ids": client.returns_token_ids(),
    }
    body |= {key: value for key, value in optional.items() if value}
    if sampling.seed is not None:
        body["seed"] = sampling.seed
    if is_prefilled(prompt):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if not isinstance(prompt, str):
        return body | {"messages": prompt}, []
    tokens = _tokens_with_bos(client, served, prompt)
    return body | {"prompt": tokens or prompt}, [_BOS_WARNING] if tokens is None else []


def _tokens_with_bos(client: VllmClient, served: ServedModel, text: str) -> list[int] | None:
    """Return the tokens to send for a text: none if the text will do, or None if vLLM won't say."""
    if served.is_manifold:
        return []

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        return client.tokenize(served, {"prompt": text, "add_special_tokens": add_special_tokens})

    if served not in client.bos_ids:
        if not encode("a", False):
            return None if served.owner == "vllm" else []
        chat = client.tokenize(served, {"messages": bos.PROBE_CHAT})
        client.bos_ids[served] = bos.find(encode, chat)
    if (bos_id := client.bos_ids[served]) is None or not text:
        return []
    return bos.begin_with(bos_id, tokens) if (tokens := encode(text, True)) else None


def read_reply(document: Json) -> ReplyAccumulator:
    """Read a whole reply. Raises Unavailable unless it has an id and a choice."""
    reply = ReplyAccumulator()
    try:
        reply.feed(document)
        if not (reply.id and 0 in reply.choices):
            raise ValueError("it has no id or no choice")
    except ValueError as error:
        raise Unavailable(f"The engine's reply is of no use ({error}). Check the URL.") from None
    return reply


def completion_of(
    reply: ReplyAccumulator, sampling: SamplingParams, warnings: list[str]
) -> Completion:
    """Return the reply's one choice. Where the prompt was only to be read, it has no text."""
    choice = reply.choices[0]
    done = Completion(reply.id, sampled=reply.sampled(), warnings=[*warnings])
    done.extra_sampling = NO_PENALTIES | NEUTRAL_SAMPLING
    done.prompt_token_ids = reply.prompt_token_ids or choice.prompt_token_ids
    if sampling.max_tokens:
        done.text, done.token_ids = choice.text, choice.token_ids
        done.finish_reason, done.reasoning = choice.finish_reason, choice.reasoning
    if done.finish_reason == "length" and done.sampled and done.sampled < sampling.max_tokens:
        done.warnings.append(
            f"The engine cut the reply at {done.sampled:,} of {sampling.max_tokens:,} tokens. Its "
            "context is full, or it was started with a generation config that sets a lower limit."
        )
    return done
