"""A URL that is given for a folder or a file is refused, and makes nothing."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import manifold
from manifold.cli import app


@pytest.fixture(autouse=True)
def nothing_is_made(inbox, monkeypatch):
    monkeypatch.chdir(inbox)
    yield
    assert list(inbox.iterdir()) == []


@pytest.mark.parametrize(
    "given",
    ["http://host:8750", "HTTPS://host/lab", "gs://b/lab", "file:///lab", "localhost:8750"],
)
def test_a_url_is_not_opened_as_a_store(given, cli):
    for path in (given, Path(given)):
        with pytest.raises(manifold.InvalidInput, match=r"manifold\.connect"):
            manifold.open(path)
    if given.lower().startswith("http"):  # The commands take these for a server.
        return
    assert "manifold.connect" in cli("ingest", ".", "--store", given, status=1)
    result = CliRunner().invoke(app, ["demo", "--no-serve", "--store", given])
    assert result.exit_code == 1
    result = CliRunner().invoke(app, ["ingest", "."], env={"MANIFOLD_STORE": given})
    assert result.exit_code == 1 and "manifold.connect" in result.output


def test_a_url_is_not_written_to_as_a_folder(local, cli):
    state = local.add([1.0, 2.0], "m", 0)
    with pytest.raises(manifold.InvalidInput, match="not a path on this machine"):
        local.export(state, Path("s3://bucket/out"), format="safetensors")
    refusal = cli("engine", "serve", "org/m", "--captures", "s3://bucket/captures", status=1)
    assert "not a path on this machine" in refusal


def test_a_folder_with_a_colon_is_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with manifold.open("run:2026") as store:
        assert store.path == tmp_path / "run:2026"
