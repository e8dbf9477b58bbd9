"""What is uncertain about a State's rows, going by the metadata that came with it.

The patched vLLM keeps a row for each position at which its sampler runs. That is more than a row
for each token: it also runs on drafts, at the end of each chunk of a prompt, again after a
preemption, and once past the end of a reply. It numbers the rows by counting them.
"""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np

from manifold.schemas.literals import Uncertainty
from manifold.schemas.tensors import Array

KEY = "manifold.uncertainty"
"""In metadata: the verdict of whoever knew more than the deposit tells, or `none`."""

MEANINGS: dict[Uncertainty, str] = {
    "thinned": "The engine skipped tokens, so a trace has gaps, and `last` may not be the end.",
    "drafts": "The engine decoded speculatively, so a row may be that of a rejected draft.",
    "extra_rows": (
        "The engine captured more rows than the reply has tokens, so a row may be a draft, a "
        "repeat, the end of a chunk of the prompt, or past the reply's end."
    ),
    "unchecked": (
        "The deposit was not compared with its reply, so a row may be a draft, a repeat, or the "
        "end of a chunk of the prompt."
    ),
}
"""The gravest comes first."""

NOT_CONSECUTIVE: tuple[Uncertainty, ...] = ("thinned", "drafts", "extra_rows")
"""A trace with one of these does not have one row for each token, in order."""

CURE = "Capture again on the torch engine, or on stock vLLM with the manifold-vllm plugin."


def of_state(
    policy: str, metadata: Mapping[str, object], positions: Array | None
) -> Uncertainty | None:
    """Return what is uncertain about a State, or None if nothing is known to be."""
    if (stated := metadata.get(KEY)) in (*MEANINGS, "none"):
        return None if stated == "none" else cast("Uncertainty", stated)
    # Only Manifold's own engines write a span, and their positions are true.
    if "span" in metadata or policy not in ("first", "last", "mean", "all"):
        return None
    if (_number(metadata.get("token_step")) or 1) > 1:
        return "unchecked" if policy == "first" else "thinned"
    if metadata.get("engine") != "vllm":
        return None
    seen = rows_seen(metadata)
    if positions is not None:
        # All the rows of one step have the number of its first.
        if policy == "all" and len(np.unique(positions)) < len(positions):
            return "drafts"
        if policy == "last" and seen is not None and seen > positions[-1] + 1:
            return "drafts"
    return None if policy == "last" or seen == 1 else "unchecked"


def beside_reply(
    policy: str,
    metadata: Mapping[str, object],
    positions: Array | None,
    tokens: int,
    *,
    is_cut: bool,
) -> Uncertainty | None:
    """Like `of_state`, for a deposit whose reply has so many `tokens`.

    A reply that `is_cut` at its limit has no step past its end, so its last row is sure.
    """
    own, seen = of_state(policy, metadata, positions), rows_seen(metadata)
    if own in NOT_CONSECUTIVE or seen is None or (_number(metadata.get("token_step")) or 1) > 1:
        return own
    if seen < tokens:
        return "thinned"
    return None if seen == tokens or (policy == "last" and is_cut) else "extra_rows"


def inherited(sources: Iterable[Uncertainty | None]) -> dict[str, str]:
    """Return the metadata that gives a new State the gravest uncertainty of its sources."""
    found = set(sources)
    return next(({KEY: each} for each in MEANINGS if each in found), {})


def rows_seen(metadata: Mapping[str, object]) -> int | None:
    """Return how many rows the engine saw at each layer, of which it may have kept only one."""
    return _number(metadata.get("num_captured_positions", metadata.get("num_tokens")))


def _number(text: object) -> int | None:
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 16 else None
