"""The manual's whole Python examples run, and no command has a flag that does not exist."""

import re
import shlex
import shutil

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
    if "samples/captures" not in EXAMPLES[example]:
        manifold.open("lab").ingest(SAMPLES / "captures")
    exec(EXAMPLES[example], {})
    assert bool(capsys.readouterr().out) == ("print(" in EXAMPLES[example])


def test_the_readme_shows_what_is_printed(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    (shown,) = blocks((ROOT / "README.md").read_text(), "console")
    for command, printed in re.findall(r"\$ manifold (.*)\n([^$]*)", shown):
        assert cli(*shlex.split(command)).strip() == printed.strip()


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
