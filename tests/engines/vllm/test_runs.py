"""The patched vLLM's client: what a run gives, and the counts that prove nothing."""

from pathlib import Path

import pytest
import safetensors.numpy

import manifold
from manifold import Mount
from tests.engines.vllm.support import (
    COMPLETE,
    CONTROL,
    INJECT,
    INJECTION,
    PROMPT,
    RESET_CACHE,
    TEN,
    assert_next_run_is_clean,
    assert_unverified,
    is_mounted,
    mount_as_another_client,
    mount_children,
    settings,
)
from tests.engines.vllm.support import engine as engine
from tests.engines.vllm.support import in_process as in_process
from tests.engines.vllm.support import server as server
from tests.engines.vllm.support import source as source
from tests.engines.vllm.support import tap as tap
from tests.support.tiny_models import DEPTH, assert_close, plain_pass, tiny_model, tiny_tokenizer

# What a run gives


def test_a_prefill_is_sent_with_vllms_options(local, engine, tap):
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "It is"}]
    run = local.generate(engine, messages, **TEN)
    (sent,) = tap.posts("/v1/chat/completions")
    assert (sent["continue_final_message"], sent["add_generation_prompt"]) == (True, False)
    assert local.turns(run.conversation)[-1].text == f"It is{run.text}"


@pytest.mark.parametrize(
    ("prompt", "how", "applications"),
    [
        (PROMPT, {"alpha": 2}, 1),
        (PROMPT, {"mode": "replace", "layer": 2}, 1),
        ([{"role": "user", "content": "Héllo"}], {"positions": "all", "layer": 0}, 10),
    ],
)
def test_a_mount_equals_the_in_process_one(
    local, engine, tap, in_process, source, prompt, how, applications
):
    options = {**TEN, "policy": "all"}
    run = local.generate(engine, prompt, Mount(source, **how), **options)
    assert mount_children(local, source) == [run.states[0].id]
    assert (run.receipts[0].counted, run.receipts[0].expected) == (applications, applications)
    assert not is_mounted(tap)

    twin = local.generate(in_process, prompt, Mount(source, **how), **options)
    assert (run.text, run.token_ids, run.warnings) == (twin.text, twin.token_ids, [])
    assert_close(run.states[0].tensor, twin.states[0].tensor)
    plain = local.generate(in_process, prompt, **options)
    assert abs(run.states[0].tensor - plain.states[0].tensor).max() > 0.1
    assert_next_run_is_clean(local, engine, in_process)


def test_a_remote_store_gets_the_same_proof(store, engine, source):
    run = store.generate(engine, PROMPT, source.id, **TEN)
    assert [receipt.verified for receipt in run.receipts] == [True]
    assert mount_children(store, source) == [run.states[0].id]


def test_sampling_settings_reach_the_engine(local, engine, in_process):
    options = {"max_tokens": 30, "temperature": 0.8, "top_p": 0.7, "seed": 0}
    whole = local.generate(in_process, PROMPT, **options).text
    options["stop"] = next(letter for letter in whole[3:] if letter.isascii())
    run, twin = (local.generate(each, PROMPT, **options) for each in (engine, in_process))
    assert (run.text, run.token_ids, run.finish_reason) == (twin.text, twin.token_ids, "stop")


def test_captures_equal_a_plain_pass_and_the_settings_come_back(local, engine, tap):
    prompts = ["One", "And another"]
    for prompt, run in zip(prompts, local.capture(engine, prompts, layers=[0, 2]), strict=True):
        _, residuals = plain_pass(tiny_model(), tiny_tokenizer()(prompt).input_ids)
        assert [state.layer for state in run.states] == [0, 2]
        for state in run.states:
            assert_close(state.tensor[0], residuals[state.layer][-1])
    run = local.generate(engine, PROMPT, layers="all", policy="all", **TEN)
    assert [(state.layer, state.rows) for state in run.states] == [(n, 10) for n in range(DEPTH)]
    assert settings(tap) == ([DEPTH - 1], "last")


@pytest.mark.parametrize("failing", [{"layers": 9}, {"layers": 0, "max_tokens": 9999}])
def test_the_settings_come_back_after_a_refusal(local, engine, tap, failing):
    with pytest.raises(manifold.InvalidInput, match="400"):
        local.generate(engine, "x" * 600, policy="mean", **failing)
    assert settings(tap) == ([DEPTH - 1], "last")


@pytest.mark.parametrize("tier", ["off", "logit"])
def test_a_tier_without_states_is_said(local, engine, tap, tier):
    tap.http.post(CONTROL, json={"tier": tier})
    run = local.generate(engine, PROMPT, **TEN)
    assert (run.states, len(run.token_ids)) == ([], 10)
    assert tier in " ".join(run.warnings)


def test_the_steps_of_a_mount(local, engine, tap, source):
    exported = {}

    def look(body, forward):
        if body:
            exported.update(safetensors.numpy.load_file(body["source"]))
        return forward(body)

    tap.plays[INJECT] = look
    local.generate(engine, PROMPT, Mount(source, layer=2), **TEN)
    paths = [path for _, path, _ in tap.calls if path != "/openapi.json"]
    steps = [INJECT, RESET_CACHE, COMPLETE, INJECTION, INJECT, RESET_CACHE]
    assert paths[paths.index(INJECT) :] == steps
    mounted, unmounted = tap.posts(INJECT)
    assert not Path(mounted.pop("source")).exists()
    # Neither `max_requests`, which would hide another client, nor `at`, which old engines drop.
    assert mounted == {"layer": 2, "mode": "add", "positions": "first", "alpha": 0.5}
    assert unmounted == {}
    assert exported["residual"].tobytes() == source.tensor.tobytes()
    assert exported["residual.index"].tolist() == [[0, 2]]


# Counts that prove nothing


def test_an_engine_that_accepts_a_mount_and_does_nothing(local, engine, tap, source):
    shown = {"enabled": False}

    def under_cuda_graphs(body, forward):
        shown.update(body, enabled=bool(body), applied=0)
        return 200, shown

    tap.plays[INJECT] = under_cuda_graphs
    tap.answer(200, shown, INJECTION)
    assert assert_unverified(local, engine, source, "0 of 1 .*CUDA graphs").counted == 0


@pytest.mark.parametrize(
    ("applied", "reason"),
    [(9, "9 of 10"), (11, "11 of 10"), *[(odd, "no count") for odd in (None, "10", True, -1)]],
)
def test_a_wrong_count(local, engine, tap, source, applied, reason):
    def change(status):
        del status["applied"]
        return status if applied is None else {**status, "applied": applied}

    tap.edit(INJECTION, change)
    assert_unverified(local, engine, source, reason, positions="all")
    assert not is_mounted(tap)


def test_another_clients_request_takes_the_mount_too(local, engine, tap, source):
    def with_company(body, forward):
        forward({"prompt": "Someone else", "max_tokens": 1})
        return forward(body)

    tap.plays[COMPLETE] = with_company
    assert_unverified(local, engine, source, "2 of 1 .*another client")


def test_another_clients_mount_with_the_right_count(local, engine, tap, source):
    replace = mount_as_another_client(tap)
    tap.plays[COMPLETE] = lambda body, forward: replace() and forward(body)
    assert assert_unverified(local, engine, source, "Another client replaced it").counted == 1


def test_a_mount_that_is_gone_by_the_end(local, engine, tap, source):
    tap.edit(COMPLETE, lambda reply: tap.http.post(INJECT) and reply)
    assert_unverified(local, engine, source, "gone by the end")


def test_a_counter_that_cannot_be_read(local, engine, tap, source):
    tap.edit(COMPLETE, lambda reply: tap.answer(500, {}, INJECTION) or reply)
    assert_unverified(local, engine, source, "counter could not be read")
