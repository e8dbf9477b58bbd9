"""What of a job the patched vLLM can do. The rest is refused, never approximated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from manifold.engines.protocol import Capabilities, CaptureParams, Job, Write
from manifold.errors import Incompatible

PLACEMENTS = ("first", "all")
PROMPT_POLICIES = (None, "last")
"""What it can capture of a prompt that it only reads."""


CAPABILITIES = Capabilities()


def require_supported(job: Job) -> None:
    if missing := next(CAPABILITIES.missing_for(job), None):
        raise Incompatible(
            f"The patched vLLM cannot {missing}. Use the in-process engine for that."
        )


def require_mountable(writes: Sequence[Write]) -> None:
    require_supported(Job([], writes=writes))


def needed(job: Job, status: dict[str, Any]) -> CaptureParams | None:
    """A prompt that is only read has one sampled position, the same row under any policy."""
    if job.capture and job.sampling.max_tokens == 0 and not status.get("enabled"):
        return replace(job.capture, policy=None)
    return job.capture


def capture_change(
    capture: CaptureParams | None, status: dict[str, Any]
) -> tuple[dict[str, str], dict[str, str]]:
    """The control settings that must change for this capture, and what they are now."""
    if capture is None or (capture.layers is None and capture.policy is None):
        return {}, {}
    if not status.get("enabled"):
        raise Incompatible(
            "The engine does not let its capture be set. Start it with capture on and "
            "VLLM_SERVER_DEV_MODE=1, or leave out the layers and the policy."
        )
    layers = range(status.get("num_layers", 0)) if capture.layers == "all" else capture.layers
    wanted = {"layers": layers and _listed(layers), "tokens": capture.policy}
    current = {"layers": _listed(status.get("layers", ())), "tokens": str(status.get("tokens"))}
    changed = {key: str(value) for key, value in wanted.items() if value and value != current[key]}
    return changed, {key: current[key] for key in changed}


def is_capturing(status: dict[str, Any]) -> bool:
    return status.get("enabled") is not False and status.get("tier") != "off"


def _listed(layers: Sequence[int]) -> str:
    return ",".join(map(str, layers))
