"""What the patched vLLM can do. Anything else is refused, never approximated."""

from manifold.engines.protocol import Capabilities, Job
from manifold.errors import Incompatible

CAPABILITIES = Capabilities()
"""The patched vLLM does just what every engine must."""


def require_supported(job: Job) -> None:
    """Raise Incompatible unless the patched vLLM can do the job exactly as asked."""
    if missing := next(CAPABILITIES.missing_for(job), None):
        raise Incompatible(
            f"The patched vLLM cannot {missing}. Use the in-process engine for that."
        )
