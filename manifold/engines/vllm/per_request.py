"""A server of the per-request protocol, whose requests carry their own captures and mounts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import get_args

from manifold.codecs import wire
from manifold.engines.protocol import Capabilities, Completion, Job, ModelCard, MountCount, Prompt
from manifold.engines.vllm import completions
from manifold.engines.vllm.attachment import Attachment
from manifold.engines.vllm.client import ServedModel, VllmClient
from manifold.errors import ManifoldError
from manifold.schemas.literals import Placement

_REQUESTS_AT_ONCE = 8


class PerRequestServer:
    """Runs jobs with no lock and no folder, several prompts at a time."""

    refusal = "An engine over HTTP cannot {}. Use the in-process engine for that."

    def __init__(self, client: VllmClient, description: wire.Description) -> None:
        self._client = client
        self.description = description
        self.capabilities = Capabilities(
            placements=get_args(Placement),
            chosen_positions=True,
            stacked_mounts=True,
            embedding=True,
            whole_prompt=True,
            memory=True,
            placeholder=description.placeholder,
        )

    def card(self, served: ServedModel) -> ModelCard:
        model = self.description
        return ModelCard(
            served.model,
            f"vllm at {self._client.url}",
            model.width,
            model.blocks,
            model.architecture,
            model.tokenizer,
        )

    def run(self, job: Job, served: ServedModel) -> list[Completion]:
        run_prompt = partial(self._run_prompt, job, served)
        if len(job.prompts) == 1:  # On this thread, where Ctrl-C interrupts it.
            return [run_prompt(job.prompts[0])]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(run_prompt, job.prompts))

    def _run_prompt(self, job: Job, served: ServedModel, prompt: Prompt) -> Completion:
        attachment = Attachment(self.description, self.card(served), job)
        body, warnings = completions.request_body(self._client, served, prompt, job.sampling)
        try:
            document = self._client.complete(completions.route_for(prompt), attachment.add_to(body))
            reply = completions.read_reply(document)
            if not attachment.take_from(document) and (
                held := self._client.held_result(attachment.result_path)
            ):
                attachment.take_result(held)
        except ManifoldError as error:
            if not job.writes:
                raise
            counts = [MountCount(None, f"The request failed. {error}")] * len(job.writes)
            return Completion(None, counts=counts, failure=error)
        done = completions.completion_of(reply, job.sampling, warnings)
        outcome = attachment.outcome(reply)
        outcome.warnings.extend(done.warnings)
        return replace(done, **outcome._asdict())
