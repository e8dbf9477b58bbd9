"""The guides that are written for a shell run in one, as a reader would type them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import manifold
from manifold.cli.demo import SAMPLES
from tests.docs import manual

pytestmark = pytest.mark.slow


def scripts(guide):
    return manual.blocks(manual.guide(guide).read_text(), "sh")


@pytest.fixture
def shell(tmp_path):
    """Run a script in a folder that has a clone's samples, and return its standard output."""
    shutil.copytree(SAMPLES, tmp_path / "manifold" / "samples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(script):
        with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
            process = subprocess.Popen(
                ["bash", "-e", "-c", script],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            process.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        said = (tmp_path / "out").read_text()
        assert process.returncode == 0, said + (tmp_path / "err").read_text()
        return said

    return run


def test_the_neighbours_guide_finds_states_and_words(shell):
    said = shell("".join(scripts("neighbors")))
    assert "From a pool of 40 States." in said and "amburger is our code word" in said
    assert "Hamburger is our code word" in said.split(" layer 29  [")[1]  # Recall's first offer.


def test_the_experiments_guide_shows_that_a_mount_carried_its_word(shell, tmp_path):
    shell("".join(scripts("experiments")))
    with manifold.open(tmp_path / "lab") as store:
        (receipt,) = store.receipts("Code word")
        assert receipt.verified
        assert "hamburger" in store.turns(store.get(receipt.children[0]).conversation)[-1].text
        assert manifold.experiments.report(store, "trial").verdicts.specific
    assert (tmp_path / "trial.html").exists()


def test_the_safety_guide_restores_merges_and_erases(shell, tmp_path, s3, bucket):
    script = "".join(scripts("safety")).replace("s3://bucket/scratch", bucket)
    shell(script.replace("https://ACCOUNT.r2.cloudflarestorage.com", s3.meta.endpoint_url))
    with manifold.open(tmp_path / "restored") as restored:
        restored.pull(bucket)
        assert {turn.text for turn in restored.turns("ghost")} == {""}
    for kept in ("copy", "shared"):
        with manifold.open(tmp_path / kept) as store:
            assert all(turn.text for turn in store.turns("ghost"))


def test_the_serving_guide_gets_one_answer_from_curl_and_the_shell(shell):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = scripts("serving")[0].replace(":8750", f":{port}")
    said = shell(script.replace("manifold serve", f"manifold serve --port {port}"))
    answer, end = json.JSONDecoder().raw_decode(said, said.index("{"))
    scores = [f"{hit['score']:.6f}" for hit in answer["neighbors"]]
    assert len(scores) == 3 and all(score in said[end:] for score in scores)
