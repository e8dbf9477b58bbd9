"""The README's tour and the manual's Python run, and no command has a flag that does not exist."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import typer.main

import manifold
from manifold.cli import SECTIONS, app
from manifold.cli.demo import SAMPLES
from tests.docs.manual import PAGES, blocks, commands
from tests.support import ROOT

EXAMPLES = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page.read_text(), "python"))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_python_example_runs_on_the_demos_captures(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES, tmp_path / "manifold" / "samples")
    if not example.startswith("README"):  # A newcomer has no store yet.
        manifold.open("lab").ingest(shutil.copytree(SAMPLES / "captures", tmp_path / "signals"))
    exec(EXAMPLES[example], {})
    assert bool(capsys.readouterr().out) == ("print(" in EXAMPLES[example])


def test_the_readmes_first_screen_shows_what_is_printed(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    (shown,) = blocks((ROOT / "README.md").read_text(), "console")
    for command, printed in re.findall(r"\$ manifold (.*)\n([^$]*)", shown):
        assert cli(*shlex.split(command)).strip() == printed.strip()


def test_the_readmes_tour_runs_in_a_shell(tmp_path, s3, bucket):
    tour = (ROOT / "README.md").read_text().split("## The first five minutes")[1].split("\n## ")[0]
    install, *steps = blocks(tour, "sh")
    assert install.startswith("pip install")
    script = "".join(steps).replace("s3://bucket/lab", bucket)
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        for command, usual, free in (("engine serve", 9000, a), ("gateway", 8751, b)):
            port = free.getsockname()[1]
            script = script.replace(command, f"{command} --port {port}")
            script = script.replace(f":{usual}", f":{port}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (tmp_path / "said.txt").open("w+") as log:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            shell.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    said = (tmp_path / "said.txt").read_text()
    assert shell.returncode == 0, said
    assert "The key is under the blue pot." in said
    assert "mount: replace, alpha 1, positions prefix" in said and "warning" not in said

    copy = manifold.open(tmp_path / "copy")
    (receipt,) = copy.receipts("Hamburger")
    assert receipt.verified
    assert "hamburger" in copy.turns(copy.get(receipt.children[0]).conversation)[-1].text
    assert manifold.experiments.report(copy, "trial").verdicts.specific
    assert manifold.open(tmp_path / "another-lab").states()[0].id == copy.get("Key").id


def test_every_command_in_the_manual_has_the_flags_that_it_is_given():
    unknown, examples = [], [words for page in PAGES for words in commands(page)]
    for words in examples:
        command, rest = typer.main.get_command(app), list(words)
        while hasattr(command, "commands") and not rest[0].startswith("-"):
            command = command.commands[rest.pop(0)]
        flags = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        given = {word.split("=")[0] for word in rest if re.match("--?[a-z]", word)}
        unknown += [(words, flag) for flag in given - flags]
    assert examples and unknown == []


def test_the_help_lists_every_command_once_and_whole(cli):
    listed = [name for names in SECTIONS.values() for name in names]
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    groups = [
        [n] for n, c in typer.main.get_command(app).commands.items() if hasattr(c, "commands")
    ]
    for group in ([], *groups):
        assert "...\n" not in cli(*group, "--help").split("Options")[1]
