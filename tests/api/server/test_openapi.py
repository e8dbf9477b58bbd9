"""Schemathesis sends what the OpenAPI document allows, and what it does not, to a real server."""

import os
import re
import subprocess
import sys

import httpx

from manifold.cli.demo import SAMPLES

# For a longer hunt: SCHEMATHESIS="--seed 2 --max-examples 200" pytest, on this file.
OPTIONS = os.environ.get("SCHEMATHESIS", "--seed 1 --max-examples 10").split()


def schemathesis(url, folder, known, *options):
    """`known` lists real values for parameters, without which most requests would end in a 404."""
    lines = []
    for number, values in enumerate(known.values()):
        lines += [f"[dictionaries.known{number}]", f"values = {list(values)!r}"]
    lines.append("[parameters]")
    for number, name in enumerate(known):
        binding = f'{{ dictionary = "known{number}", probability = 0.7 }}'
        lines += [f'"{name}" = {binding}', f'"body.{name}" = {binding}']
    (folder / "schemathesis.toml").write_text("\n".join(lines))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *OPTIONS]
    command += ["--checks=not_a_server_error,response_schema_conformance", "--no-color"]
    command += ["--max-redirects=0", "--continue-on-failure", "--no-shrink", *options]
    # These judge the generator and not the server, and a study's body is large.
    command += ["--suppress-health-check=too_slow,data_too_large"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3600)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


def test_no_request_makes_the_store_fail(local, url, tmp_path):
    local.ingest(SAMPLES / "captures")
    states = local.states()
    refs = ["Manifold Ghost", *(state.id for state in states[::4])]
    known = dict.fromkeys(["ref", "a", "b", "parent", "child", "within", "source"], refs)
    known["model"] = [states[0].model]
    known["layer"] = sorted({state.layer for state in states})
    known["conversation"] = sorted({each.conversation for each in local.propositions()})
    known["position"] = [1, 2]
    # Removals go last, or the rest would be tried on an empty store.
    for way in ("exclude", "include"):
        removals = [f"--{way}-method=DELETE", f"--{way}-path-regex=/(erase|remove|until)$"]
        schemathesis(url, tmp_path, known, "--phases=coverage,fuzzing", *removals)
    metrics = httpx.get(f"{url}/metrics").text
    assert re.search(r'method="GET",route="/v1/states/\{ref\}[^"]*",status="200"', metrics)
    assert 'route="/v1/states/{ref}/erase"' in metrics and 'method="DELETE"' in metrics
