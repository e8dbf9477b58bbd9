"""A mount plan for a State, or the reason that it gets none."""

from collections.abc import Iterator

from manifold.lineage.ancestry import COMPLETE
from manifold.schemas.mounts import Receipt, last_block_warning
from manifold.schemas.recall import Applications, Evidence, MountPlan, Offer, RecallQuestion, Scores
from manifold.schemas.states import State

_SHORTFALLS = {
    "unknown": "nothing is recorded about where it came from",
    "broken": "an ancestor never arrived or was removed",
    "partial": "some path ends at a State whose origin is unknown",
}
_APPLICATIONS = {
    "first": Applications(
        per_request=1,
        per_sampled_position=0,
        rule="The engine's `applied` counter must rise by exactly 1 for each request.",
    ),
    "all": Applications(
        per_request=0,
        per_sampled_position=1,
        rule="The engine's `applied` counter must rise by exactly 1 for each sampled position: "
        "each generated token, and under speculative decoding each rejected draft too.",
    ),
}


def offer(
    state: State,
    evidence: Evidence,
    question: RecallQuestion,
    blocks: int | None,
    ran_under: list[Receipt],
) -> Offer:
    reason = _obstacle(state, question)
    plan = MountPlan(
        source=state.id,
        url=f"/v1/states/{state.id}/tensor",
        hash=state.hash,
        layer=state.layer,
        row=state.rows - 1,
        mode=question.mode,
        positions=question.positions,
        alpha=question.alpha,
        expected_applications=_APPLICATIONS[question.positions],
        warnings=[
            *_doubts(evidence.scores),
            *_warnings(state, question, blocks),
            *(_unverified(receipt) for receipt in ran_under if not receipt.verified),
        ],
    )
    mount = None if reason else plan
    return Offer(
        state=state, evidence=evidence, ancestry=state.ancestry, mount=mount, reason=reason
    )


def _obstacle(state: State, question: RecallQuestion) -> str | None:
    if state.layer < 0:
        return "It is an embedding, and the engine writes only to the outputs of blocks."
    if state.ancestry not in COMPLETE and not question.allow_incomplete:
        return (
            f"Its ancestry is {state.ancestry}: {_SHORTFALLS[state.ancestry]}. Record its "
            "lineage, or opt in with allow_incomplete."
        )
    return None


def _doubts(scores: Scores) -> Iterator[str]:
    if scores.coverage is not None and scores.text is None:
        yield "The text did not match this State's turns; it is offered for its vector alone."
    elif scores.coverage is not None and scores.coverage <= 0.5:
        yield (
            f"Its turn holds only {scores.coverage:.0%} of the query's words, so it may be about "
            "something else. Read the evidence."
        )


def _unverified(receipt: Receipt) -> str:
    return (
        f"It ran under an unverified mount of {receipt.source[:8]} (receipt {receipt.id[:8]}), "
        "which its ancestry does not show."
    )


def _warnings(state: State, question: RecallQuestion, blocks: int | None) -> Iterator[str]:
    if blocks is not None and state.layer == blocks - 1:
        yield last_block_warning(state.layer)
    if state.ancestry not in COMPLETE:
        yield f"Its ancestry is {state.ancestry}: {_SHORTFALLS[state.ancestry]}."
    if state.rows > 1:
        yield f"It is a trace of {state.rows} rows, and the engine mounts one: `row`, the last."
    if state.truncated:
        yield "The engine cut this capture short, so its last row is not the end of the reply."
    if state.flag:
        yield f"Its float32 vector is flagged: {state.flag}."
    if question.alpha == 0 and question.mode == "add":
        yield "Adding at alpha 0 changes nothing."
