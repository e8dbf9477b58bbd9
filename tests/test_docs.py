"""The manual's Python examples run, against a `lab` store that holds the demo's captures."""

import re
import shutil

import pytest

import manifold
from manifold.cli.demo import SAMPLES
from tests.support import ROOT

EXAMPLES = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    manifold.open("lab").ingest(shutil.copytree(SAMPLES / "captures", tmp_path / "signals"))
    exec(EXAMPLES[example], {})
    assert bool(capsys.readouterr().out) == ("print(" in EXAMPLES[example])
