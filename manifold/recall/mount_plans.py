"""Plan how to mount a recalled State, with warnings, or say why it gets no plan.

The defaults and warnings follow the studies in docs/, all of which ran on one small model.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from manifold.codecs import tokenizers
from manifold.errors import InvalidInput
from manifold.lineage.ancestry import COMPLETE
from manifold.schemas import uncertainty
from manifold.schemas.mounts import Mount, MountSettings, Receipt, last_block_warning
from manifold.schemas.recall import (
    Evidence,
    ExpectedApplications,
    MountPlan,
    Offer,
    RecallQuery,
)
from manifold.schemas.states import State

_SINK_ROW = 0
"""The row that later tokens rest their attention on. A prefix needs one, and more do harm."""
_MEASURED = "On SmolLM2-135M, the one model measured,"
_REPLACE_WARNING = (
    "Except on Gemma 4, the patched vLLM's `replace` may overwrite only half of the stream, and "
    "still count right. Use `add` there."
)
_MAPPED_WARNING = f"It is a map's prediction. {_MEASURED} mapped mounts did no better than none."
_CONTROL_WARNING = "An experiment made it up as a control, or it ran under one, so it may be noise."
_PREFIX_DEPTH = 1 / 3
"""Past this share of the blocks, a prefix brought few facts back."""
_ANCESTRY_GAPS = {
    "unknown": "nothing is recorded about where it came from",
    "broken": "an ancestor never arrived or was removed",
    "partial": "some path ends at a State whose origin is unknown",
}
_APPLICATIONS = {
    "first": ExpectedApplications(
        per_request=1,
        per_sampled_position=0,
        rule="The engine's `applied` counter must rise by exactly 1 for each request.",
    ),
    "all": ExpectedApplications(
        per_request=0,
        per_sampled_position=1,
        rule="The engine's `applied` counter must rise by exactly 1 for each sampled position: "
        "each generated token, and under speculative decoding each rejected draft too.",
    ),
}


def check_options(query: RecallQuery) -> None:
    """Raise `InvalidInput` if the query asks for a plan that its engine cannot mount."""
    needs_prefix = query.positions == "prefix" or query.max_rows is not None
    if needs_prefix and query.engine_kind != "torch":
        raise InvalidInput(
            "`prefix` and `max_rows` plan a mount that vLLM cannot make. If the torch engine will "
            "mount it, set `engine_kind` to torch."
        )
    if query.max_rows is not None and (query.text is None or not _wants_prefix(query)):
        raise InvalidInput(
            "`max_rows` plans a prefix of the sentences that match. Give text, and leave "
            "`positions` out."
        )


def preferred_states(states: list[State], query: RecallQuery) -> list[State]:
    """Narrow a turn's States to the shallowest mountable traces if the query wants a prefix.

    In the studies, earlier layers did better. Without such a trace, all the States stay.
    """
    if not _wants_prefix(query):
        return states
    traces = [state for state in states if state.rows > 1 and state.layer >= 0]
    return [s for s in traces if s.layer == min(each.layer for each in traces)] or states


def make_offer(
    state: State,
    evidence: Evidence,
    query: RecallQuery,
    blocks: int | None,
    *,
    ran_under: list[Receipt],
    rows: list[int] | None,
    is_control: bool,
    is_mapped: bool,
) -> Offer:
    """Build the offer of one State: its mount plan, or the reason that it has none.

    Args:
        state: The State to offer.
        evidence: Why it was recalled.
        query: The recall query, whose options shape the plan.
        blocks: The model's block count, if it is known.
        ran_under: The receipts of the mounts that the State was captured under.
        rows: The State's share of `max_rows`, from `allocate_rows`.
        is_control: Whether it is an experiment's control, or ran under one.
        is_mapped: Whether it is a map's prediction.
    """
    reason, plan = refusal_reason(state, query), None
    if reason is None and query.max_rows is not None and rows is None:
        reason = _why_no_rows(state, evidence, query.max_rows)
    if reason is None:
        as_prefix = _wants_prefix(query) and state.rows > 1
        positions = query.positions or ("prefix" if as_prefix else "first")
        mount = Mount(state, mode=query.mode, positions=positions, alpha=query.alpha)
        settings = mount.resolve(state)
        plan = MountPlan(
            source=state.id,
            url=f"/v1/states/{state.id}/tensor",
            hash=state.hash,
            layer=state.layer,
            row=None if positions == "prefix" else state.rows - 1,
            rows=rows,
            mode=settings.mode,
            positions=positions,
            alpha=settings.alpha,
            expected_applications=_APPLICATIONS.get(positions)
            or _prefix_applications(len(rows) if rows else state.rows),
            warnings=[
                *_evidence_warnings(evidence),
                *_mount_warnings(state, settings, blocks),
                *(
                    [_REPLACE_WARNING]
                    if (query.engine_kind, query.mode) == ("vllm", "replace")
                    else ()
                ),
                *_study_warnings(state, settings, blocks),
                *(_prefix_warnings(state, evidence, query) if as_prefix else ()),
                *([_CONTROL_WARNING] if is_control else ()),
                *([_MAPPED_WARNING] if is_mapped else ()),
                *(_unverified_warning(receipt) for receipt in ran_under if not receipt.verified),
            ],
        )
    return Offer(state=state, evidence=evidence, ancestry=state.ancestry, mount=plan, reason=reason)


def stateless_offer(evidence: Evidence, *, needs_model: bool) -> Offer:
    """Build the offer of a turn that has no State to mount, or none until a model is given."""
    reason = (
        "The store has States of several models. To be offered one, give the caller's model."
        if needs_model
        else "Its turn has no State in the caller's space, so it can be given only as text."
    )
    return Offer(state=None, evidence=evidence, ancestry=None, mount=None, reason=reason)


def refusal_reason(state: State, query: RecallQuery) -> str | None:
    """Return why this State gets no mount plan, or None if it may have one."""
    if state.layer < 0 and query.engine_kind == "vllm":
        return "It is an embedding, and vLLM writes only to the outputs of blocks."
    if _wants_prefix(query) and state.rows > 1 and state.uncertainty in uncertainty.NOT_CONSECUTIVE:
        return f"It makes no prefix. {uncertainty.MEANINGS[state.uncertainty]} {uncertainty.CURE}"
    if state.ancestry not in COMPLETE and not query.allow_incomplete:
        return (
            f"Its ancestry is {state.ancestry}: {_ANCESTRY_GAPS[state.ancestry]}. Record its "
            "lineage, or opt in with allow_incomplete."
        )
    return None


def allocate_rows(found: Sequence[tuple[State, Evidence]], budget: int) -> dict[str, list[int]]:
    """Share a budget of rows among States that will be mounted together, in the returned order.

    Only the first State gets a sink. Sentences are taken best first, up to one that does not fit: a
    weaker one never takes its place.
    """
    taken: dict[str, set[int]] = {}
    used = 0
    for state, rows in _sentences_best_first(found):
        own = taken.get(state.id, set())
        new = (set(rows) - {_SINK_ROW} if taken else {_SINK_ROW, *rows}) - own
        if (used := used + len(new)) > budget:
            break
        if new:
            taken[state.id] = own | new
    return {state_id: sorted(rows) for state_id, rows in taken.items()}


def _evidence_warnings(evidence: Evidence) -> Iterator[str]:
    scores = evidence.scores
    if evidence.superseded_by:
        yield f"A later statement, in the turn {evidence.superseded_by.turn.id}, replaced this one."
    if scores.coverage is not None and scores.text is None:
        yield "The text did not match this State's turns; it is offered for its vector alone."
    elif scores.coverage is not None and scores.coverage <= 0.5:
        yield (
            f"Its turn holds only {scores.coverage:.0%} of the query's words, so it may be about "
            "something else. Read the evidence."
        )


def _unverified_warning(receipt: Receipt) -> str:
    return (
        f"It ran under an unverified mount of {receipt.source[:8]} (receipt {receipt.id[:8]}), "
        "which its ancestry does not show."
    )


def _wants_prefix(query: RecallQuery) -> bool:
    return query.engine_kind == "torch" and query.positions in (None, "prefix")


def _is_too_deep(state: State, blocks: int | None) -> bool:
    return blocks is not None and state.layer > _PREFIX_DEPTH * blocks


def _prefix_applications(rows: int) -> ExpectedApplications:
    rule = f"The engine must count exactly {rows:,} writes for each request, one for each row."
    return ExpectedApplications(per_request=rows, per_sampled_position=0, rule=rule)


def _lacks_sentence(state: State, evidence: Evidence) -> bool:
    """Return whether the trace is known to cover none of the matching sentences."""
    found = (_sentence_rows(state, evidence, each.text) for each in evidence.propositions)
    return bool(evidence.propositions) and all(rows == range(0) for rows in found)


def _why_no_rows(state: State, evidence: Evidence, max_rows: int) -> str:
    if evidence.superseded_by:
        return "A later statement replaced it, and that one has no rows to mount."
    if state.rows == 1 or _lacks_sentence(state, evidence):
        return (
            "It has no rows that stand on the matching sentence. Capture with policy `all` and "
            "span `both`, or leave `max_rows` out."
        )
    return (
        f"Its best sentence does not fit in {max_rows:,} rows; without its tokenizer at hand, all "
        f"its {state.rows:,} rows count. Raise `max_rows`."
    )


def _mount_warnings(state: State, settings: MountSettings, blocks: int | None) -> Iterator[str]:
    if blocks is not None and state.layer == blocks - 1 and settings.positions != "prefix":
        yield last_block_warning(state.layer)
    if state.ancestry not in COMPLETE:
        yield f"Its ancestry is {state.ancestry}: {_ANCESTRY_GAPS[state.ancestry]}."
    if state.truncated:
        yield "The engine cut this capture short, so its last row is not the end of the reply."
    if state.uncertainty:
        yield uncertainty.MEANINGS[state.uncertainty]
    if state.flag:
        yield f"Its float32 vector is flagged: {state.flag}."
    if settings.alpha == 0 and settings.mode == "add":
        yield "Adding at alpha 0 changes nothing."


def _study_warnings(state: State, settings: MountSettings, blocks: int | None) -> Iterator[str]:
    """Warn where the studies found that a mount of this sort brings no fact back."""
    if state.rows == 1:
        yield (
            f"A reduced State is not known to carry a fact. {_MEASURED} it did not bring one "
            "back, and a trace mounted as a prefix did."
        )
    elif settings.positions != "prefix":
        yield (
            f"It is a trace of {state.rows} rows, and this plan mounts one: `row`, the last. "
            f"{_MEASURED} a fact came back only from a prefix, which needs the torch engine."
        )
    elif blocks is None:
        yield (
            f"{_MEASURED} a prefix failed at deep layers. Declare this model's block count, to "
            f"be told whether layer {state.layer} is one."
        )
    elif _is_too_deep(state, blocks):
        yield (
            f"Layer {state.layer} of {blocks} is deep for a prefix. {_MEASURED} few facts came "
            "back from past the first third of the blocks. Capture at an early layer."
        )


def _prefix_warnings(state: State, evidence: Evidence, query: RecallQuery) -> Iterator[str]:
    if _lacks_sentence(state, evidence):
        yield "Its rows do not run over the matching sentence. Capture with span `both`."
    elif query.max_rows is not None and not any(
        _sentence_rows(state, evidence, each.text) for each in evidence.propositions
    ):
        yield (
            "The whole trace is planned: no sentence of it matches, or its tokens or their "
            "tokenizer are not at hand."
        )


def _sentence_rows(state: State, evidence: Evidence, sentence: str) -> range | None:
    """Find the rows of a trace whose tokens spell a sentence.

    The range is empty if the trace does not cover the sentence. The result is None if the token ids
    or their tokenizer are not available.
    """
    name = evidence.turn.tokenizer if evidence.turn else None
    if name is None or state.token_ids is None or state.token_ids.min() < 0:
        return None
    token_ids: list[int] = state.token_ids.tolist()
    if (text := tokenizers.decode(name, token_ids)) is None:
        return None
    # A chat's trace begins with the earlier turns, so the last occurrence is this turn's.
    if (start := text.rfind(sentence)) < 0:
        return range(0)

    def rows_until(end: int) -> int:
        """Count the fewest rows that spell `text[:end]`. A character may take several tokens."""
        return bisect_left(
            range(len(token_ids)),
            True,
            key=lambda rows: str(tokenizers.decode(name, token_ids[:rows])).startswith(text[:end]),
        )

    first = rows_until(start)
    # The token that ends the text before the sentence may begin the sentence too, as " The" does.
    shared = tokenizers.decode(name, token_ids[:first]) != text[:start]
    return range(first - shared, rows_until(start + len(sentence)))


def _sentences_best_first(found: Sequence[tuple[State, Evidence]]) -> Iterator[tuple[State, range]]:
    """Yield each sentence's State and rows. A trace counts whole where those rows are unknown."""
    sentences = [
        (evidence.weights[number].weight if evidence.weights else 0, state, evidence, each)
        for state, evidence in found
        for number, each in enumerate(evidence.propositions or [None])
    ]
    for _, state, evidence, each in sorted(sentences, key=lambda entry: -entry[0]):
        rows = _sentence_rows(state, evidence, each.text) if each else None
        if state.rows > 1 and rows != range(0):
            yield state, rows or range(state.rows)
