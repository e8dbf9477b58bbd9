"""Real vLLM servers on the CPU. Each takes half a minute or more to start."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx

from tests.support import ROOT, until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
"""The smallest block of the KV cache on a CPU."""
SMALL_STEPS = ("--block-size", BLOCK, "--max-num-batched-tokens", 48, "--max-num-seqs", 8)
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
LATEST = V2 | {"PYTHONPATH": str(ROOT / ".venv-vllm/latest")}


class DidNotStart(Exception):
    """Its message is the end of the server's log."""


@contextmanager
def vllm_server(model, *flags, dtype="float32", **variables):
    """Yield an HTTP client of a new server, with the process's id as its `pid`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [ROOT / "plugins/vllm/cpu/serve", model, "--port", port, "--dtype", dtype, *flags]
    environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"} | variables
    with (
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
        subprocess.Popen(
            list(map(str, command)), env=environment, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            while not _is_up(client):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                    log.seek(0)
                    raise DidNotStart(log.read()[-3000:])
            client.pid = process.pid
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            print(*(line for line in log if " ERROR " in line), sep="")


def _is_up(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success


def counter(server, name):
    """Return the sum of one of vLLM's own metrics."""
    lines = server.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def status(server):
    return server.get("/v1/manifold/status").json()


def wait_until_nothing_is_held(server):
    until(lambda: counter(server, "num_requests_running") == 0)
    until(lambda: status(server)["sequences"] == status(server)["reserved_bytes"] == 0)
