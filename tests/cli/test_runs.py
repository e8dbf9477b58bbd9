"""`manifold capture`, `generate` and `receipts`, on a tiny model."""

import httpx
import pytest

from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def model_option(tmp_path_factory):
    return ["--model", save_tiny_model(tmp_path_factory.mktemp("org") / "tiny")]


def test_capture_mount_and_list_the_receipts(cli, model_option, local, url, tmp_path):
    (tmp_path / "prompts.txt").write_text("First one.\r\n\r\nCafé two.\r\n", encoding="utf-16")
    names = ["--name", "One", "--name", "Two"]
    output = cli(
        "capture", "--file", tmp_path / "prompts.txt", "--layers", "0,2", *names, *model_option
    )
    assert "Captured 4 States from 2 prompts." in output
    assert local.search_text("café")[0].turn.text == "Café two."

    mount = [
        "--mount",
        "One",
        "--mount",
        "Two",
        "--alpha",
        "-1.5",
        "--mount-layer",
        "1",
        "--positions",
        "0,2",
    ]
    run = cli(
        "generate", "Go", *mount, "--min-tokens", "3", "--max-tokens", "3", "--json", *model_option
    )
    assert [(r["layer"], r["alpha"], r["counted"]) for r in run["receipts"]] == [(1, -1.5, 2)] * 2

    output = cli("generate", "Go", *mount[2:], "--max-tokens", "1", *model_option, status=1)
    assert "at least 3" in output
    shown = cli("show", run["states"][0]["id"])
    assert "temperature 0.0, top_p 1.0, max_tokens 3, min_tokens 3" in shown and "length" in shown
    assert shown.count("alpha -1.5: verified (2 of 2)") == 2
    assert "1 receipt, 1 verified." in cli("receipts", "Two")
    assert cli("receipts", "--json") == httpx.get(f"{url}/v1/receipts").json()


def test_the_same_commands_drive_an_engine_over_http(cli, local, inbox):
    with engine_server(inbox) as address:
        there = [
            "--engine",
            address,
            "--captures",
            inbox,
            "--timeout",
            "60",
            "--deposit-timeout",
            "9",
        ]
        cli("capture", "A source.", "--name", "Source", "--layers", "1", *there)
        for flag in ("--timeout", "--deposit-timeout"):
            assert f"{flag[2:].replace('-', '_')} is 0" in cli(
                "capture", "A", *there, flag, "0", status=1
            )
        output = cli("generate", "Hi", "--conversation", "talk", "--mount", "Source", *there)
    assert "verified (1 of 1)" in output
    [child] = local.lineage.descendants("Source").states
    assert (child.model, local.turns("talk")[0].text) == (MODEL, "Hi")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "Go"], "Give --model"),
        (["generate", "Go", "--model", "m", "--alpha", "1"], "need a --mount"),
        (["generate", "Go", "--captures", "signals"], "--engine"),
        (["generate", "Go", "--model", "m", "--timeout", "1"], "--timeout"),
        (["capture", "--model", "m"], "some TEXTS or --file"),
        (["capture", "x", "--model", "m", "--layers", "1-3"], "such as 0,15,29"),
    ],
)
def test_wrong_usage_is_explained_and_makes_no_store(cli, tmp_path, words, message):
    assert message in cli(*words, status=2)
    assert not (tmp_path / "store").exists()


def test_what_a_mount_or_a_score_leaves_out_of_a_trace_is_said(cli, local, tmp_path):
    model_option = ["--model", save_tiny_model(tmp_path / "org" / "tiny")]
    cli("capture", "A trace.", "--name", "Trace", "--layers", 1, "--policy", "all", *model_option)
    mount = ["generate", "Go", "--mount", "Trace", "--max-tokens", 1, *model_option]
    output = cli(*mount, "--layers", 2)
    assert "at layer 1, add first, alpha 0.5" in output and "last of the source's 9 rows" in output
    assert "rows" not in cli(*mount, "--rows", 3) + cli(*mount, "--positions", "prefix")
    assert "--mount-layer" in cli(*mount, "--layer", 2, status=2)

    local.derive.slice("Trace", range(8, -1, -1), name="Reversed")
    assert "Their tensors differ" in cli("compare", "Trace", "Reversed")
    assert cli("ls").count('"A trace."') == 1 and "A trace." in cli("show", "Trace")
