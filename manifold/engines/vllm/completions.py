"""Ask any OpenAI-compatible server for one prompt's reply."""

from manifold.codecs.replies import ReplyAccumulator
from manifold.engines.protocol import Completion, Prompt, SamplingParams, is_prefilled
from manifold.engines.vllm.client import Json, ServedModel
from manifold.errors import Unavailable

NEUTRAL_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""vLLM's own settings, switched off. It would take them from the checkpoint's generation_config."""


def route_for(prompt: Prompt) -> str:
    return "/v1/completions" if isinstance(prompt, str) else "/v1/chat/completions"


def request_body(
    served: ServedModel, prompt: Prompt, sampling: SamplingParams, *, token_ids: bool
) -> Json:
    """Return a request that samples as the torch engine does. `token_ids` asks for those."""
    body: Json = {
        "model": served.name,
        "max_tokens": sampling.max_tokens or 1,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        **NEUTRAL_SAMPLING,
    }
    optional = {
        "min_tokens": sampling.min_tokens,
        "stop": sampling.stop,
        "return_token_ids": token_ids,
    }
    body |= {key: value for key, value in optional.items() if value}
    if sampling.seed is not None:
        body["seed"] = sampling.seed
    if is_prefilled(prompt):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body | {"prompt" if isinstance(prompt, str) else "messages": prompt}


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


def completion_of(reply: ReplyAccumulator, sampling: SamplingParams) -> Completion:
    """Return the reply's one choice. Where the prompt was only to be read, it has no text."""
    choice = reply.choices[0]
    done = Completion(reply.id, sampled=reply.sampled())
    done.prompt_token_ids = reply.prompt_token_ids or choice.prompt_token_ids
    if sampling.max_tokens:
        done.text, done.token_ids = choice.text, choice.token_ids
        done.finish_reason, done.reasoning = choice.finish_reason, choice.reasoning
    return done
