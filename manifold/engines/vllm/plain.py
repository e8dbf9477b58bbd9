"""Any OpenAI-compatible server. It generates, and neither captures nor mounts."""

from manifold.engines.protocol import Capabilities, Completion, Job, ModelCard, Prompt
from manifold.engines.vllm import completions
from manifold.engines.vllm.client import ServedModel, VllmClient
from manifold.errors import InvalidInput
from manifold.schemas import names

CURE = (
    "Install the manifold-vllm plugin in vLLM, or serve the model with `manifold engine serve`. If "
    "this is the patched vLLM, give its capture folder with --captures."
)
NO_STATES_WARNING = f"This server only generates, so turns are recorded but no States. {CURE}"
_OWN_SAMPLING_WARNING = (
    f"This server refuses {', '.join(completions.NEUTRAL_SAMPLING)}, so its own defaults hold for "
    "them, and its replies may differ from another engine's."
)


class PlainServer:
    """Runs jobs that need only replies, one prompt at a time."""

    capabilities = Capabilities(states=False, placements=())
    refusal = f"This server only generates, so it cannot {{}}. {CURE}"

    def __init__(self, client: VllmClient) -> None:
        self._client = client
        self._has_warned = False
        self._is_strict = False
        """It refuses the fields that OpenAI's API lacks."""

    def card(self, served: ServedModel) -> ModelCard:
        tokenizer = names.short_model_name(served.base)
        return ModelCard(served.model, f"server at {self._client.url}", tokenizer=tokenizer)

    def run(self, job: Job, served: ServedModel) -> list[Completion]:
        done = [self._run_prompt(job, served, prompt) for prompt in job.prompts]
        if done and job.capture is not None and not self._has_warned:
            done[0].warnings.append(NO_STATES_WARNING)
            self._has_warned = True
        return done

    def _run_prompt(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        route = completions.route_for(prompt)
        body, warnings = completions.request_body(self._client, served, prompt, job.sampling)
        # What the caller asked for, such as min_tokens, stays even in this one.
        standard = {key: body[key] for key in body if key not in completions.NEUTRAL_SAMPLING}
        try:
            document = self._client.complete(route, standard if self._is_strict else body)
        except InvalidInput:
            if self._is_strict:
                raise
            document = self._client.complete(route, standard)
            self._is_strict = True
            warnings.append(_OWN_SAMPLING_WARNING)
        done = completions.completion_of(completions.read_reply(document), job.sampling, warnings)
        if self._is_strict:
            done.extra_sampling = completions.NO_PENALTIES
        return done
