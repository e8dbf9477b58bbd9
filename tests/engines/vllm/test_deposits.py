"""Finding deposits by name, and naming those that cannot be read."""

import json
import subprocess
import sys

import pytest

import manifold
from manifold.engines.vllm import deposits
from tests.api.gateway.support import scripted
from tests.support import write_deposit
from tests.support.permissions import UNPRIVILEGED, shut


@pytest.mark.parametrize("others", [0, 100], ids=["a few requests", "many"])
def test_each_request_gets_its_own_deposits(inbox, others):
    long = "chatcmpl-" + "x" * 200
    expected = {
        "chatcmpl-a1": [write_deposit(inbox, "chatcmpl-a1")],
        "chatcmpl-a10": [write_deposit(inbox, "chatcmpl-a10")],
        "chatcmpl-a1-b": [write_deposit(inbox, "chatcmpl-a1-b")],
        "cmpl-c": [write_deposit(inbox, "0_cmpl-c"), write_deposit(inbox, "1_cmpl-c")],
        "cmpl-d/e": [write_deposit(inbox, "cmpl-d/e", file_name="cmpl-d_e-0123abcd.safetensors")],
        long: [write_deposit(inbox, long, file_name=f"{long[:180]}.safetensors")],
    }
    asked = [*expected, *(f"chatcmpl-absent{number}" for number in range(others))]
    found, unreadable = deposits.wait_for(inbox, asked, timeout=0)
    assert unreadable == {}
    assert {request: [each.data for each in files] for request, files in found.items()} == {
        request: [path.read_bytes() for path in paths] for request, paths in expected.items()
    }


GENERATE = """
import json, sys, manifold
url, folder = sys.argv[1:]
def engine(captures):
    return manifold.VllmEngine(url, f"{folder}/{captures}", exports=f"{folder}/exports",
                               deposit_timeout=10**6)
with manifold.open(f"{folder}/store") as store:
    runs = [store.generate(engine(name), [{"role": "user", "content": "Hi."}])
            for name in ("captures", "shut")]
try:
    engine("shut/inner")
except manifold.Unavailable as error:
    print(json.dumps([[run.request_id, *run.warnings] for run in runs] + [str(error)]))
"""


@pytest.mark.slow
def test_a_run_names_what_it_cannot_read_and_does_not_wait_for_it(tmp_path):
    (folder := tmp_path / "shut").mkdir()
    with scripted(tmp_path) as engine:
        engine.script = {"shut": True}
        shut(folder)
        try:
            command = [*UNPRIVILEGED, sys.executable, "-c", GENERATE, engine.url, tmp_path]
            done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
        finally:
            folder.chmod(0o755)
    (request, of_file), (_, of_folder), of_parent = json.loads(done.stdout)
    (deposit,) = engine.captures.glob(f"{request}*")
    denied = "cannot be read (Permission denied)."
    assert of_file.startswith(f"The deposit {deposit} {denied} It has mode 0000")
    assert of_folder.startswith(f"The capture folder {folder} {denied} It has mode 0000")
    assert f"{folder}/inner {denied} The folder {folder} has mode 0000" in of_parent

    deposit.chmod(0o644)
    with manifold.open(tmp_path / "store") as store:
        store.ingest(deposit)
        assert store.get(request).ancestry == "root"
        assert [turn.text for turn in store.turns(request)] == ["Hi.", "Yes."]
