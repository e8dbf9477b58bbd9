"""What the plugin costs a real vLLM's throughput: `make bench-vllm`, on an idle machine.

Two eager servers take turns, one with the plugin and one without. Each is suspended during the
other's turn. No prompt is repeated on a server, so the prefix cache helps neither.
"""

import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.measure import HEADER, Report, timed
from tests.vllm_plugin.live.servers import SMOL, vllm_server
from tests.vllm_plugin.support import mount, noise, order

_AT_ONCE, _PROMPT, _PREFIX, _REPLY = 8, 64, 16, 64
_WIDTH, _LAST_LAYER = 576, 29
_FLAGS = ("--enforce-eager", "--max-model-len", 2048)
# What the gateway asks for: the usual State, and a memory trace.
_CAPTURES = [
    {"layers": [_LAST_LAYER]},
    {"layers": [0], "policy": "all", "span": "both", "tail": 4096},
]


def main(rounds: int) -> None:
    with vllm_server(SMOL, *_FLAGS, VLLM_PLUGINS="") as stock:
        os.killpg(stock.pid, signal.SIGSTOP)
        with vllm_server(SMOL, *_FLAGS) as patched:
            os.killpg(patched.pid, signal.SIGSTOP)
            contenders = [(stock, False), (patched, False), (patched, True)]
            costs = np.zeros((rounds + 1, len(contenders), 2))
            for number, own in enumerate(costs):
                for at in np.roll(range(len(contenders)), number):
                    own[at] = _round(*contenders[at], seed=(number, at))
    _report(costs[1:])  # The first round warms up.


def _round(server: httpx.Client, is_mounted: bool, seed: tuple[int, int]) -> tuple[float, float]:
    """Return the seconds that some requests at once take: by the clock, and of the server's CPU."""
    prompts = np.random.default_rng(seed).integers(1000, 40000, (_AT_ONCE, _PROMPT)).tolist()
    bodies = [_body(prompt, is_mounted) for prompt in prompts]

    def ask(body: dict[str, Any]) -> Any:
        # A server that wakes up may close an idle connection just as it is used again.
        response = server.post("/v1/completions", json=body, headers={"Connection": "close"})
        return response.raise_for_status().json()

    with _running(server.pid), ThreadPoolExecutor(_AT_ONCE) as pool:
        before = _cpu_seconds(server.pid)
        seconds, replies = timed(lambda: list(pool.map(ask, bodies)))
        cpu = _cpu_seconds(server.pid) - before
    for reply in replies:
        assert reply["usage"]["completion_tokens"] == _REPLY
        if is_mounted:
            assert reply["kv_transfer_params"]["manifold"]["choices"][0]["counts"] == [_PREFIX]
    return seconds, cpu


def _body(prompt: list[int], is_mounted: bool) -> dict[str, Any]:
    body = {"prompt": prompt, "max_tokens": _REPLY, "temperature": 0, "ignore_eos": True}
    if is_mounted:
        prefix = mount(noise(_PREFIX, prompt[0], _WIDTH), 0, mode="replace", positions="prefix")
        body["vllm_xargs"] = {"manifold": order(_CAPTURES, [prefix])}
    return body


@contextmanager
def _running(pid: int) -> Iterator[None]:
    os.killpg(pid, signal.SIGCONT)
    yield
    os.killpg(pid, signal.SIGSTOP)


def _cpu_seconds(pid: int) -> float:
    server = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in [server, *server.children(True)])


def _report(costs: np.ndarray) -> None:
    """`costs` is [rounds, contenders, (seconds, CPU seconds)]."""
    print(HEADER)
    report, ratios = Report(), costs[:, :1] / costs
    report.note(
        "without the plugin", f"{_AT_ONCE * _REPLY / np.median(costs[:, 0, 0]):.0f} tokens/s"
    )
    for at, what in [(1, "plain requests"), (2, "captures and a prefix")]:
        by_clock, by_cpu = ratios[:, at].T
        report.figure(f"{what}, median of the rounds", np.median(by_clock))
        report.note("its range", f"{by_clock.min():.2f}x to {by_clock.max():.2f}x")
        report.note("by the server's CPU time", f"{np.median(by_cpu):.3f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
