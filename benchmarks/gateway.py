"""What the gateway adds to a reply: its hop and its recording together.

The engine here answers at once and leaves a deposit as wide as Gemma 4 31B's, so that no model's
jitter hides the difference.
"""

import json
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import ml_dtypes
import numpy as np
from fastapi import FastAPI, Request, Response

import manifold
from benchmarks.measure import Report, timed
from manifold.api.middleware.guards import ApiKeys
from manifold.api.middleware.listener import listen, url_of, uvicorn_server
from manifold.codecs import safetensors

_MODEL = "bench/instant"
_WIDTH = 5376
_CONVERSATIONS, _EXCHANGES = 30, 10
_SENTENCE = "The harbour light was moved to the north pier in the spring, and nobody minded. "


def gateway(report: Report, folder: Path) -> None:
    captures, store = folder / "captures", folder / "store"
    captures.mkdir()
    options = ["--captures", captures, "--store", store, "--port", "0"]
    with (
        _started("benchmarks.gateway", captures) as engine,
        _started("manifold", "gateway", "--engine", engine, *options) as proxy,
        httpx.Client(trust_env=False) as client,
    ):
        seconds = np.array([list(_talk(client, [engine, proxy])) for _ in range(_CONVERSATIONS)])
    direct, relayed = 1e3 * seconds.reshape(-1, 2).T
    report.note("a reply", f"{np.median(direct):.2f} ms direct, {np.median(relayed):.2f} relayed")
    report.at_most("the gateway adds, median", np.median(relayed - direct), 5, " ms")
    report.note("the gateway adds, p95", f"{np.percentile(relayed - direct, 95):.2f} ms")
    states = manifold.open(store).states()
    placed = sum(state.ancestry in ("root", "recorded") for state in states)
    report.at_least("exchanges recorded with their lineage", 100 * placed / len(direct), 100, "%")


def _talk(client: httpx.Client, urls: list[str]) -> Iterator[list[float]]:
    """Each request goes to every address in turn, and the last one's reply is kept."""
    messages: list[dict[str, str]] = []
    for _ in range(_EXCHANGES):
        messages.append({"role": "user", "content": 2 * _SENTENCE})
        body = {"model": _MODEL, "messages": messages}
        answers = [
            timed(lambda u=url, b=body: client.post(f"{u}/v1/chat/completions", json=b))
            for url in urls
        ]
        messages.append(answers[-1][1].raise_for_status().json()["choices"][0]["message"])
        yield [seconds for seconds, _ in answers]


@contextmanager
def _started(module: str, *arguments: Any) -> Iterator[str]:
    """Yields the last address on the process's first line."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            words = process.stdout.readline().split()
            yield next(w for w in reversed(words) if w.startswith("http")).removesuffix("/v1")
        finally:
            process.terminate()


def _instant_engine(captures: Path) -> FastAPI:
    app, random = FastAPI(), np.random.default_rng(0)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"data": [{"id": _MODEL}]}

    @app.get("/signals/injection")
    async def injection() -> dict[str, Any]:
        return {"enabled": False}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        await request.body()
        reply_id = f"chatcmpl-{uuid.uuid4().hex[:16]}"
        tensors = {
            "residual": random.normal(size=(1, _WIDTH)).astype(ml_dtypes.bfloat16),
            "residual.index": np.float32([[0, 59]]),
        }
        about = {"format": "sigcap-v1", "model": _MODEL, "request_id": f"{reply_id}-00000000"}
        (captures / f"{about['request_id']}.safetensors").write_bytes(
            safetensors.encode(tensors, about | {"token_reduce": "last"})
        )
        message = {"role": "assistant", "content": f"{8 * _SENTENCE}{reply_id}"}
        reply = {"id": reply_id, "choices": [{"index": 0, "message": message}]}
        return Response(json.dumps(reply), media_type="application/json")

    return app


if __name__ == "__main__":
    with listen("127.0.0.1", 0, ApiKeys()) as listener:
        print(url_of(listener), flush=True)
        uvicorn_server(_instant_engine(Path(sys.argv[1]))).run([listener])
