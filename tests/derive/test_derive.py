import json

import numpy as np
import pytest

import manifold
from manifold import Incompatible, InvalidInput
from manifold.derive.separation import cross_validate
from tests.support import BF16, chat, ids, write_deposit, write_transcript

WIDTH = 48


def noise(seed, rows=1, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype(dtype)


def parents(store, state):
    edges = store.lineage.graph().in_edges(state.id, data="kind")
    assert {kind for *_, kind in edges} == {"derived"}
    return sorted(parent for parent, *_ in edges)


def assert_is(state, expected):
    np.testing.assert_allclose(state.tensor, np.atleast_2d(expected), rtol=1e-6, atol=1e-6)


def test_copied_rows_keep_their_bits_and_their_positions(store, inbox):
    rows = noise(0, 5, BF16)
    [trace] = store.ingest(write_deposit(inbox, "t", rows, [3] * 5, token_reduce="all")).added
    last, part = store.derive.reduce(trace, "last"), store.derive.slice(trace, [-1, 0], name="Ends")
    assert (last.policy, last.tensor.tobytes()) == ("last", rows[-1].tobytes())
    assert (part.policy, part.tensor.tobytes()) == ("all", rows[[4, 0]].tobytes())
    assert (len(part.positions), part.recipe.rows, parents(store, part)) == (2, [4, 0], [trace])
    assert store.derive.slice(trace, slice(None, None, -4)).id == store.get("Ends").id
    assert store.get("t").id == trace  # A derived State does not join its input's request.


def test_sinks_are_flagged_and_can_be_left_out_on_record(store, cli):
    rows = noise(0, 9)
    rows[0] *= 300
    trace = store.add(rows, "m", 0, name="Trace")
    assert trace.sinks == [0] and "row 0: left out of search" in cli("show", "Trace")

    swamped, clean = (store.derive.reduce(trace, skip_sinks=skip) for skip in (False, True))
    assert_is(swamped, rows.astype(float).mean(axis=0))
    assert_is(clean, rows[1:].astype(float).mean(axis=0))
    assert "--skip-sinks" in swamped.warnings[0] and clean.warnings == []
    assert (swamped.policy, clean.policy, clean.rows_left_out) == ("mean", "derived", 1)
    recorded = store.get(clean.id).metadata
    assert json.loads(recorded["recipe"])["skip_sinks"] and recorded["rows_left_out"] == "1"
    assert_is(store.derive.reduce(trace, "first", skip_sinks=True), rows[1])
    singles = store.add_many(rows, "m", 0)
    assert_is(store.derive.mean(singles, skip_sinks=True), clean.tensor)


def test_means_leave_out_each_traces_sinks_by_default(local, cli):
    long, short = noise(0, 9), noise(1, 2)
    long[0] *= 300
    short[0] *= 6
    a, b = (local.add(rows, "m", 0) for rows in (long, short))
    mean_a, mean_b = long[1:].astype(float).mean(axis=0), short[1]
    assert_is(local.derive.reduce(a), mean_a)
    assert_is(local.derive.reduce(a, "first"), long[0])
    assert_is(local.derive.difference(a, b), mean_a - mean_b)
    assert_is(local.derive.mean([a, b], skip_sinks=True), (mean_a + mean_b) / 2)
    assert_is(both := local.derive.mean([a, b]), (mean_a + mean_b) / 2)
    assert (both.rows_left_out, both.warnings) == (2, [])
    assert cli("derive", "mean", a.id, b.id, "--json")["id"] == both.id
    assert_is(
        local.get(cli("derive", "reduce", b.id, "--keep-sinks", "--json")["id"]), short.mean(0)
    )

    large = local.add(
        noise(2) * 300, "m", 0
    )  # A State that was asked for is never dropped unasked.
    with_large = local.derive.mean([a, large])
    assert_is(with_large, (mean_a + large.tensor[0]) / 2)
    assert "includes 1 row" in with_large.warnings[0]
    plain = local.add(noise(3, 4), "m", 0)
    assert local.derive.reduce(plain).id == local.derive.reduce(plain, skip_sinks=False).id


def test_a_mean_counts_each_state_once_whatever_the_order(store):
    tensors = [noise(0, 1, BF16), noise(1, 7, np.float16), noise(2)]
    states = [store.lineage.declare_root(store.add(tensor, "m", 0)) for tensor in tensors]
    mean = store.derive.mean(states)
    assert_is(mean, np.mean([tensor.astype(float).mean(axis=0) for tensor in tensors], axis=0))
    assert (mean.dtype, mean.ancestry, mean.policy) == ("float32", "recorded", "derived")
    assert parents(store, mean) == mean.recipe.sources == sorted(ids(states))

    store.lineage.unlink(states[0], mean)
    assert store.derive.mean([*states[::-1], states[0]]).id == mean.id
    assert (len(store), len(parents(store, mean))) == (4, 2)


def test_sum_normalize_and_project_out(store):
    a, b, c = noise(0, 3).astype(float), noise(1, 3).astype(float), noise(2).astype(float)
    first, second, third = (store.add(x.astype(np.float32), "m", 0) for x in (a, b, c))
    assert_is(store.derive.sum({first: 2, second.id: -0.5}), 2 * a - 0.5 * b)
    assert_is(store.derive.normalize(first, 3), 3 * a / np.sqrt((a * a).sum(axis=1))[:, None])

    doubled = store.derive.sum([(third, 1 / 3)])
    left = store.derive.project_out(first, [second, third, doubled])
    spanning = np.concatenate([b, c]).T
    assert_is(left, a - (spanning @ np.linalg.lstsq(spanning, a.T)[0]).T)
    assert "only rounding" in store.derive.project_out(doubled, third).warnings[0]


def test_wide_values_survive_and_an_overflow_is_refused(local):
    large = local.add(np.full(WIDTH, 60_000, np.float16), "m", 0)
    assert_is(local.derive.normalize(large), np.full(WIDTH, WIDTH**-0.5))
    assert local.derive.sum({large: 10}).tensor[0, 0] == 600_000
    tiny = local.add(np.full(WIDTH, 1e-200), "m", 0)
    assert local.derive.normalize(tiny).dtype == "float64"
    with pytest.raises(InvalidInput, match="overflows float32"):
        local.derive.sum({large: 1e38})


def test_a_refusal_stores_nothing(store):
    a, trace = store.add(noise(0), "m", 0, name="Taken"), store.add(noise(1, 2), "m", 0)
    deeper, zero = store.add(noise(2), "m", 1), store.add(np.zeros(WIDTH), "m", 0)
    derive = store.derive
    for error, message, call in [
        (Incompatible, "as with @", lambda: derive.mean([a, deeper])),
        (Incompatible, "Reduce or slice", lambda: derive.sum({a: 1, trace: 1})),
        (InvalidInput, "on both sides", lambda: derive.difference(a, [a, trace])),
        (InvalidInput, "is zero", lambda: derive.normalize(zero)),
        (InvalidInput, "is zero", lambda: derive.project_out(a, zero)),
        (InvalidInput, "from -2 to 1", lambda: derive.slice(trace, 2)),
        (InvalidInput, "picks no row", lambda: derive.slice(trace, slice(5, 9))),
        (InvalidInput, "finite", lambda: derive.sum({a: float("nan")})),
        (InvalidInput, "ref: weight", lambda: derive.sum([a.id])),
        (InvalidInput, "sources cannot be", lambda: derive.mean([])),
        (manifold.NotFound, "No State fits", lambda: derive.mean("name/Other*")),
        (manifold.Conflict, "belongs to", lambda: derive.normalize(a, name="taken")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(store) == 4


def test_patterns_select_by_each_field(store, inbox):
    for request in "ab":
        write_deposit(inbox, request, layers=(1, 2), file_name=f"[{request}]?.safetensors")
    write_deposit(inbox, "c", layers=(2,), session="it's 100%", model="/host/org/n")
    write_transcript(inbox / "t.jsonl", chat("happy one", "a") + chat("happy two", "b"))
    store.ingest(inbox)
    store.name("b@1", "Big_Joy")

    def found(*terms):
        return [f"{state.request_id[0]}{state.layer}" for state in store.select(terms)]

    assert found("conversation/happy*@2") == ["a2", "b2"]
    assert found("source/[a]?.safetensors") == ["a1", "a2"]
    assert found("name/big j*", "b@1", "session/it's 100%") == ["b1", "c2"]
    assert found("model//host/org/n") == found("model/org/n") == ["c2"]
    assert len(found("model/*")) == 5


def test_a_planted_direction_is_found_and_noise_is_called_noise(store, cli):
    planted = np.eye(WIDTH, dtype=np.float32)[0] * 5
    plus, minus, null = noise(0, 20) + planted, noise(1, 30), noise(2, 20)
    for label, rows in {"plus": plus, "minus": minus, "null": null}.items():
        store.add_many(rows, "m", 0, session=label)
    real = store.derive.difference("session/plus", "session/minus")
    assert_is(real, plus.astype(float).mean(axis=0) - minus.astype(float).mean(axis=0))
    assert real.separation.auc > 0.95 and real.separation.p_value == 0.001
    assert (real.separation.held_out, real.warnings, len(parents(store, real))) == (
        (20, 30),
        [],
        50,
    )
    assert "20 against 30 States" in cli(
        "derive", "difference", "--plus", "session/plus", "--minus", "session/minus"
    )
    few = store.derive.difference(store.select("session/plus")[:2], "session/null")
    assert few.separation is None and "cannot be tested" in few.warnings[0]


@pytest.mark.parametrize(("skip_sinks", "passes"), [(None, 1), (False, 1), (True, 2)])
def test_a_difference_reads_its_inputs_again_only_to_skip_sinks(
    local, monkeypatch, skip_sinks, passes
):
    plus, minus = (local.add_many(noise(seed, 8), "m", 0) for seed in (0, 1))
    read, tensors = [], local.storage.tensors
    monkeypatch.setattr(local.storage, "tensors", lambda ids: read.extend(ids) or tensors(ids))
    assert local.derive.difference(plus, minus, skip_sinks=skip_sinks).separation.held_out == (8, 8)
    assert sorted(read) == sorted((plus + minus) * passes)


def test_conversations_are_held_out_whole(local, inbox):
    """Each has its own offset, and the sides do not differ. State by State, they would seem to."""
    for number in range(12):
        requests = [f"r{number}x{turn}" for turn in range(6)]
        for turn, request in enumerate(requests):
            write_deposit(inbox, request, noise(number) + noise([number, turn, 1]) / 10)
        write_transcript(inbox / f"{number}.jsonl", chat(f"{'ab'[number % 2]}{number}", *requests))
    local.ingest(inbox)
    found = local.derive.difference("conversation/a*", "conversation/b*")
    assert (found.separation.unit, found.separation.held_out) == ("conversation", (6, 6))
    assert found.separation.p_value > 0.05 and found.warnings[0].startswith("Not shown")
    two = local.derive.difference("conversation/a0", "conversation/b1")
    assert two.separation.auc == 1 and "these conversations" in two.warnings[0]


def test_readings_of_one_sample_are_held_out_together(local, inbox):
    """The files are noise, and a sample's last row says much of its mean."""
    for seed, name in enumerate("ab"):
        np.save(inbox / name, np.random.default_rng(seed).normal(size=(20, 2, 512)).astype("f4"))
    for policy in ("last", "mean"):
        local.ingest(inbox, "m", 0, axes="sample,position,width", policy=policy)
    found = local.derive.difference("source/a.npy", "source/b.npy")
    assert (found.separation.unit, found.separation.held_out) == ("sample", (20, 20))
    assert found.separation.p_value > 0.05 and "policies last and mean" in found.warnings[0]
    last = local.derive.difference("source/a.npy@last", "source/b.npy@0,last")
    assert (last.separation.unit, len(last.recipe.plus)) == ("State", 20)
    local.ingest(inbox, "m", 0, axes="sample,sample,width")
    assert local.derive.difference("source/a.npy", "source/b.npy").separation.held_out == (20, 20)


def test_what_was_derived_from_one_state_is_one_unit(local):
    traces = [local.add(noise(seed) + noise([seed, 1], 3) / 10, "m", 0) for seed in range(8)]
    rows = [local.derive.slice(trace, row) for trace in traces for row in range(3)]
    rows[0] = local.derive.normalize(rows[0], 7)
    local.lineage.unlink(traces[0], rows[1])
    local.remove(traces[1])
    assert local.derive.difference(rows[:12], rows[12:]).separation.held_out == (4, 4)
    few = local.derive.difference(rows[:3], rows[12:])
    assert few.separation is None and "under 3 independent" in few.warnings[0]


def test_the_advice_on_two_sites_works(store):
    raw, normed = (store.add(noise(0), "m", 5, site=site) for site in ("residual", "final_norm"))
    with pytest.raises(Incompatible, match=r"@5,(residual|final_norm) after"):
        store.derive.mean("model/*@5")
    assert store.select(["model/*@5,final_norm", "model/*@residual"]) == [normed, raw]
    with pytest.raises(InvalidInput, match="one layer"):
        store.select("model/*@4,5")


def test_deriving_again_changes_nothing(store):
    store.add_many(noise(0, 3), "m", 7)
    first = store.derive.mean("model/m@7", name="Usual")
    assert store.derive.mean("model/m@7", name="usual") == first
    with pytest.raises(manifold.Conflict, match="derived before, as Usual"):
        store.derive.mean("model/m@7", name="Other")
    with pytest.raises(manifold.NotFound, match="Only derived States"):
        store.derive.mean("model/m@derived")
    assert store.derive.mean("name/U*").recipe.sources == [first.id]
    assert len(store.select("model/m@7")) == 5


def test_normalizing_rounding_noise_warns(local):
    large, small = (
        local.add(noise(0).astype(float) * 1e9, "m", 0),
        local.add(noise(1) / 1e6, "m", 0),
    )
    for state in (local.derive.project_out(large, large), local.add(noise(2) / 1e15, "m", 0)):
        assert "only rounding" in local.derive.normalize(state).warnings[0]
    assert local.derive.normalize(small).warnings == []


def test_cross_validation_equals_a_plain_loop_and_keeps_its_level():
    is_plus, folds = np.arange(25) < 10, np.arange(25) % 5
    vectors = noise(0, 25).astype(float) + 0.3 * is_plus[:, None] + 100
    scores = []
    for vector, fold in zip(vectors, folds, strict=True):
        a, b = (vectors[(folds != fold) & side].mean(axis=0) for side in (is_plus, ~is_plus))
        scores.append((vector - (a + b) / 2) @ (a - b))
    ours, theirs = np.array(scores[:10]), np.array(scores[10:])
    expected = ((ours > 0).mean() + (theirs < 0).mean()) / 2, (ours[:, None] > theirs).mean()
    assert cross_validate(vectors, is_plus, folds)[:2] == pytest.approx(expected)

    nulls = [cross_validate(noise(s, 25).astype(float), is_plus, folds)[2] for s in range(100)]
    assert sum(p <= 0.05 for p in nulls) <= 10  # 11 or more has a chance of 1%.


def test_each_command(cli, local):
    local.add(noise(0, 4), "m", 0, name="a=b")
    cli("derive", "slice", "a=b", "--rows", "-2:", "--name", "Tail")
    cli("derive", "reduce", "Tail", "--to", "last", "--name", "Last")
    cli("derive", "mean", "Tail", "Last", "--name", "Mean")
    cli("derive", "sum", "Mean=2", "Last=-1", "--name", "Sum")
    cli("derive", "project-out", "a=b", "Sum", "--name", "Rest")
    made = cli("derive", "normalize", "Rest", "--norm", "2", "--json")
    assert made["recipe"] == {"operation": "normalize", "source": local.get("Rest").id, "norm": 2}
    assert_is(local.get("Sum"), noise(0, 4)[2:].mean(axis=0))
    assert '"operation":"sum"' in cli("show", "Sum")
    assert "REF=WEIGHT" in cli("derive", "sum", "Mean", status=2)


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_positions_are_ranked_as_a_brute_force_ranks_them(store, metric):
    tensors = [noise(0, 6, BF16), noise(1, 9, np.float16) * 300, noise(0, 6, BF16)]
    tensors[1][4] = 0
    traces = [store.add(tensor, "m", 0) for tensor in tensors]
    store.add(noise(0, 6), "m", 1), store.add(noise(0), "m", 0)
    query, expected = tensors[0][2].astype(float), []
    for trace, tensor in zip(traces, tensors, strict=True):
        for number, row in enumerate(tensor.astype(float)):
            scale = np.linalg.norm(row) * np.linalg.norm(query) if metric == "cosine" else 1
            if scale and (trace, number) != (traces[0], 2):
                expected.append((-(row * query).sum() / scale, trace.id, number))
    found = store.search_positions(traces[0], 2, k=8, metric=metric)
    assert [(h.state.id, h.row) for h in found.hits] == [e[1:] for e in sorted(expected)[:8]]
    assert [h.score for h in found.hits] == pytest.approx([-e[0] for e in sorted(expected)[:8]])
    assert found.pool == len(expected)


@pytest.mark.slow
def test_a_token_finds_the_same_token_on_a_real_model(local, cli):
    engine = manifold.TorchEngine("distilbert/distilgpt2")
    texts = ["I saw a small dog today", "Yesterday the neighbour's dog barked at the postman"]
    first, second = (run.states[0] for run in local.capture(engine, texts, 2, "all"))
    best = local.search_positions(first, -2, k=1).hits[0]
    assert (best.state, best.token, best.before) == (second, " dog", "Yesterday the neighbour's")
    assert "neighbour's[ dog]" in cli("positions", first.id, "--row", "-2")
    assert first.sinks == second.sinks == [0]
