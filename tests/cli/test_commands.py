import json
import os
import pty

import httpx
import networkx as nx
import numpy as np
import pydot
import pytest
from typer.testing import CliRunner

from manifold.cli import app
from tests.support import ROOT, chat, output_of, python, write_deposit, write_transcript


def test_the_demo_leaves_the_users_store_alone(tmp_path, own_home):
    environment = {"MANIFOLD_STORE": str(tmp_path / "mine")}
    result = CliRunner().invoke(app, ["demo", "--no-serve"], env=environment)
    assert "Added 88 States, 88 turns and 4 names" in result.output
    assert "4 ancestors." in result.output
    assert "as a State.\n  news#1 user: I live in Porto now." in result.output
    assert not (tmp_path / "mine").exists()
    script = ROOT / "examples" / "walk_lineage.py"
    walked = output_of(python(script, own_home / "manifold" / "demo", "manifold ghost"))
    assert "4 up:" in walked and "has 4 descendants" in walked


def test_the_demo_can_be_run_again_after_an_erasure_or_a_forget(cli, local):
    cli("demo", "--no-serve")
    before = local.conversations(), local.receipts(), local.checkpoints()
    cli("demo", "--no-serve")
    assert (local.conversations(), local.receipts(), local.checkpoints()) == before
    assert [each.kind for each in local.checkpoints()] == ["compact"]
    assert len(local.select(where={"topic": "home"})) == 16

    local.erase_conversation("weekend")
    cli("demo", "--no-serve")
    assert local.checkpoints() == [] and not any(turn.text for turn in local.turns("weekend"))
    local.forget("weekend")
    assert "weekend" not in cli("demo", "--no-serve")


def test_json_is_the_matching_routes_document(cli, url):
    cli("demo", "--no-serve")
    for command, route in {
        "ls": "states",
        "ls --named-only --limit 2": "states?named_only=true&limit=2",
        "show hamburger@14": "states/hamburger@14",
        "neighbors hamburger -k 3 --metric dot": "states/hamburger/neighbors?k=3&metric=dot",
        "ancestors hamburger": "states/hamburger/ancestors",
        "descendants hamburger": "states/hamburger/descendants",
        "mutual --layer 14 -k 2": "mutual-neighbors?layer=14&k=2",
        "compare hamburger manifold-ghost": "compare?a=hamburger&b=manifold-ghost",
        "path hamburger hamburger": "lineage/path?a=hamburger&b=hamburger",
        "common hamburger hamburger": "lineage/common-ancestors?a=hamburger&b=hamburger",
        "model ls": "models",
    }.items():
        document = cli(*command.split(), "--json")
        if command.startswith("show"):
            del document["text"], document["metadata"]
        assert document == httpx.get(f"{url}/v1/{route}").json()
        assert cli(*command.split()).strip()
    assert cli("show", "nobody", "--json", status=1) == httpx.get(f"{url}/v1/states/nobody").json()


def test_only_commands_that_write_create_a_store(cli, tmp_path, inbox):
    assert "There is no store at" in cli("ls", status=1)
    assert "Would add 1 State" in cli("ingest", write_deposit(inbox, "a"), "--dry-run")
    assert not (tmp_path / "store").exists()
    cli("model", "declare", "m", "--width", "4")
    assert cli("ls") == "0 States.\n"


def test_the_store_comes_from_the_flag_then_the_environment(tmp_path, own_home):
    def declare(*flags, **environment):
        arguments = ["model", "declare", "m", "--width", "4", *flags]
        assert CliRunner().invoke(app, arguments, env=environment).exit_code == 0

    declare("--store", str(tmp_path / "flag"), MANIFOLD_STORE=str(tmp_path / "unused"))
    declare(MANIFOLD_STORE=str(tmp_path / "variable"))
    declare()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flag", "variable"]
    assert (own_home / "manifold" / "store").is_dir()


@pytest.mark.parametrize(
    "words", ["neighbors", "neighbors a --metric l2", "name a", "ingest . --watch --dry-run"]
)
def test_wrong_usage_exits_2(cli, words):
    assert "Usage" in cli(*words.split(), status=2)


def test_many_refusals_are_grouped(cli, inbox):
    write_deposit(inbox, "a")
    for number in range(300):
        write_deposit(inbox, f"narrow{number}", np.ones((1, 1 + number % 7), np.float32))
    (inbox / "zz.safetensors").touch()
    lines = cli("ingest", inbox, status=1).splitlines()
    assert len(lines) == 7
    assert "301 refused" in lines[0] and "297 more like that" in "".join(lines)


def test_editing_commands(cli, local):
    a, b = local.add_many([[1], [2]], model="m", layer=0)
    assert f"Named Top ({a[:8]})" in cli("name", a, "Top")
    assert "is a root" in cli("root", "top")
    assert "now recorded" in cli("link", "top", b)
    assert "now unknown" in cli("unlink", "top", b)
    assert "no name" in cli("name", "top", "--clear")
    assert "Removed" in cli("rm", b)
    assert "also m" in cli("model", "rename", "m", "n")
    assert "--yes" in cli("model", "rm", "n", status=1)
    assert "Removed n and 1 State" in cli("model", "rm", "n", "--yes")


def test_the_tree(cli, local):
    for name, parents in {"a": "", "b": "a", "c": "a", "d": "bc"}.items():
        local.add([1], model="m", layer=0, name=name, parents=list(parents))
    first, second = sorted(map(local.get, "bc"), key=lambda state: state.id)
    assert cli("ancestors", "d").splitlines() == [
        f"{local.get('d')}  [partial]",
        f"├─↑ declared  {first}  [partial]",
        f"│ ↑ declared  {local.get('a')}  [unknown]",
        f"└─↑ declared  {second}  [partial]",
        f"  ↑ declared  {local.get('a')}  [unknown]  (see above)",
        "3 ancestors, but incomplete: some path ends at a State whose origin is unknown.",
    ]


def test_text_stays_text_in_dot_graphml_and_the_terminal(cli, local, inbox):
    name = '[red]<b> & "x" \\N]; a -> b \\'
    write_deposit(inbox, "a", session="\x1b]0;title\x07"), write_deposit(inbox, "b")
    write_transcript(inbox / "t.jsonl", chat("line\nbreak\x1b[2J", "a", "b"))
    local.ingest(inbox)
    parent, child = local.name("a", name), local.get("b")

    graphml = nx.parse_graphml(cli("ancestors", "b", "--format", "graphml"))
    assert graphml.nodes[parent.id]["label"] == str(parent)
    assert list(graphml.edges(data="kind")) == [(parent.id, child.id, "turn")]
    (dot,) = pydot.graph_from_dot_data(cli("ancestors", "b", "--format", "dot"))
    (edge,) = dot.get_edges()
    assert (json.loads(edge.get_source()), json.loads(edge.get_destination())) == (
        parent.id,
        child.id,
    )

    shown = cli("show", "a") + cli("neighbors", "b")
    assert name in shown and r"line\nbreak\x1b[2J" in shown and "\x1b" not in shown


def test_a_failure_is_one_sentence_in_a_real_process(local):
    local.add(np.float32([1]), model="m", layer=0, name="幽霊")
    next((local.path / "tables").glob("*/data/*")).write_bytes(b"")
    process = python("-m", "manifold", "neighbors", "幽霊", "--store", local.path)
    out, err = process.communicate()
    assert (process.returncode, out, len(err.splitlines())) == (1, "", 1)


def test_a_terminal_sees_progress_and_the_reason_for_a_delay(local, inbox):
    write_deposit(inbox, "a")
    no_delay = "from manifold import cli; cli.terminal._EXPLAIN_AFTER_SECONDS = 0; cli.main()"
    for arguments, words in [(["ingest", inbox], b"Ingesting"), (["neighbors", "a"], b"cache")]:
        screen, terminal = pty.openpty()
        output_of(
            python(
                "-c",
                no_delay,
                "--store",
                local.path,
                *arguments,
                stderr=terminal,
                env=os.environ | {"TERM": "xterm"},
            )
        )
        os.set_blocking(screen, False)  # Fail, and do not hang, if nothing was printed.
        assert words in os.read(screen, 2**16)
        os.close(screen), os.close(terminal)


def test_serving_beyond_loopback_needs_a_key(cli):
    assert "MANIFOLD_API_KEY" in cli("serve", "--host", "0.0.0.0", status=1)


def test_help_and_a_cached_search_load_nothing_slow(cli, local):
    cli("demo", "--no-serve")

    def loaded(*arguments):
        process = python("-X", "importtime", "-m", "manifold", "--store", local.path, *arguments)
        return {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}

    assert "typer" in loaded("--help") and not loaded("--help") & {"numpy", "pydantic"}
    slow = {
        "lance",
        "lancedb",
        "ml_dtypes",
        "networkx",
        "fastapi",
        "urllib3",
        "numba",
        "spacy",
        "regex",
    }
    assert loaded("neighbors", "hamburger") & {"numpy", *slow} == {"numpy"}


def test_ls_shows_text_and_labels_and_can_start_with_the_newest(local, cli):
    local.add([1], "m", 0, "Bare")
    assert "labels" not in cli("ls")
    local.add([2], "m", 0, text="A fine meal.", metadata={"label": "pos\x1b[2J", "ok": True})
    header, newest, oldest, _ = cli("ls", "--newest-first").splitlines()
    assert header.endswith("labels") and "Bare" in oldest and "\x1b" not in newest
    assert '"A fine meal."  label=pos' in newest and newest.endswith(" ok=true")
