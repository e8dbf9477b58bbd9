"""What the gateway adds to a reply: its hop and its recording, and then recall.

The engine here answers at once, as any of the three kinds, so that no model's jitter hides the
difference. Requests follow each other with no pause, while the recorder works on the same cores.
"""

import json
import re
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
from benchmarks import recall_speed
from benchmarks.data import LOCOMO
from benchmarks.measure import Report, Run, timed
from manifold.api.middleware.guards import ApiKeys
from manifold.api.middleware.listener import listen, url_of, uvicorn_server
from manifold.codecs import safetensors, wire

_MODEL = "bench/instant"
_WIDTH, _BLOCKS = 5376, 60  # As Gemma 4 31B has.
_CONVERSATIONS, _EXCHANGES = 30, 10
_FACTS = 60
_SENTENCE = "The harbour light was moved to the north pier in the spring, and nobody minded. "
_TOKEN = re.compile(r"<end>|\s?\w+|\s|\S")
_RECALL = {"X-Manifold-Recall": "auto"}


def gateway(report: Report, folder: Path) -> None:
    for kind in ("plain", "patched", "per-request"):
        with _serving(kind, folder / kind) as (client, urls):
            _ask(client, urls[1], "Is the recorder up?", _RECALL)
            _ask(client, urls[1], "Is the recorder up?", _RECALL)
            seconds = np.array([list(_talk(client, urls)) for _ in range(_CONVERSATIONS)])
        direct, relayed = 1e3 * seconds.reshape(-1, 2).T
        added = Run(relayed - direct, [])
        report.note(f"{kind}: a direct reply", f"{np.median(direct):.2f} ms")
        report.figure(f"{kind}: the gateway adds, median", added.median, " ms")
        report.note(f"{kind}: the gateway adds, p95", f"{added.p95:.2f} ms")
        with manifold.open(folder / kind) as store:
            chats = [store.turns(name) for name in store.storage.turns.conversations()]
        whole = sum(len(turns) == 2 * _EXCHANGES for turns in chats)
        report.figure(f"{kind}: chats recorded whole", 100 * whole / _CONVERSATIONS, "%")


def recalling(report: Report, folder: Path) -> None:
    if not LOCOMO.exists():
        report.note("recall in the gateway", "not run: needs LoCoMo in ../shared/data")
        return
    samples = json.loads(LOCOMO.read_text())
    with recall_speed.large_store(samples, folder) as store:
        root = store.path
    measure_recall(report, root, recall_speed.messages(samples))


def measure_recall(report: Report, root: Path, messages: dict[str, list[str]]) -> None:
    """Send each series without recall and with it, and compare the medians."""
    for kind, deliver in (("plain", "text"), ("per-request", "state")):
        headers = _RECALL | {"X-Manifold-Deliver": deliver}
        with _serving(kind, root) as (client, (_, url)):
            for _ in range(3):  # The first waits for the recorder to start, and fills the caches.
                _ask(client, url, "Where is my umbrella?", headers)
            for what, texts in messages.items():
                without, run = (_series(client, url, texts, own) for own in ({}, headers))
                _compare(report, f"as {deliver}, {what}", without, run)
            without, run = (_tell_and_ask(client, url, own) for own in ({}, headers))
            _compare(report, f"as {deliver}, a fact of the request before", without, run)
            right = 100 * run.results.count(deliver) / _FACTS
            report.figure(f"as {deliver}, such facts delivered", right, "%")


def _compare(report: Report, what: str, without: Run, run: Run) -> None:
    what = f"recall adds, {what} ({len(run.milliseconds)}; without it {without}; with it {run})"
    report.figure(what, run.median - without.median, " ms")


def _series(client: httpx.Client, url: str, texts: list[str], headers: dict[str, str]) -> Run:
    seconds = [timed(lambda t=text: _ask(client, url, t, headers))[0] for text in texts]
    return Run(1e3 * np.array(seconds), [])


def _tell_and_ask(client: httpx.Client, url: str, headers: dict[str, str]) -> Run:
    """Time the questions. Each result says how its fact was delivered, or is None."""
    seconds, results = [], []
    for _ in range(_FACTS):
        thing, code = (f"{word}{uuid.uuid4().hex[:8]}" for word in ("safe", "c"))
        _ask(client, url, f"The code of my {thing} is {code}.", {})
        question = f"What is the code of my {thing}?"
        taken, response = timed(lambda q=question: _ask(client, url, q, headers))
        seconds.append(taken)
        is_recalled = code in response.headers.get("x-manifold-recalled", "")
        results.append(response.headers["x-manifold-delivered"] if is_recalled else None)
    return Run(1e3 * np.array(seconds), results)


def _ask(client: httpx.Client, url: str, text: str, headers: dict[str, str]) -> httpx.Response:
    body = {"model": _MODEL, "messages": [{"role": "user", "content": text}], "sentences": 1}
    return client.post(f"{url}/v1/chat/completions", json=body, headers=headers).raise_for_status()


def _talk(client: httpx.Client, urls: list[str]) -> Iterator[list[float]]:
    """Each request goes to every address in turn, and the last one's reply is kept."""
    messages: list[dict[str, str]] = []
    for _ in range(_EXCHANGES):
        messages.append({"role": "user", "content": 2 * _SENTENCE})
        body = {"model": _MODEL, "messages": messages, "sentences": 8}
        answers = [
            timed(lambda u=url, b=body: client.post(f"{u}/v1/chat/completions", json=b))
            for url in urls
        ]
        messages.append(answers[-1][1].raise_for_status().json()["choices"][0]["message"])
        yield [seconds for seconds, _ in answers]


@contextmanager
def _serving(kind: str, root: Path) -> Iterator[tuple[httpx.Client, list[str]]]:
    """Yields a client, and the addresses of an engine of this kind and of a gateway before it."""
    (captures := root.with_name("captures")).mkdir(exist_ok=True)
    options = ["--store", root, "--port", "0", *["--captures", captures] * (kind == "patched")]
    with (
        started("benchmarks.gateway", kind, captures) as engine,
        started("manifold", "gateway", "--engine", engine, *options) as proxy,
        httpx.Client(trust_env=False, timeout=120) as client,
    ):
        yield client, [engine, proxy]


@contextmanager
def started(module: str, *arguments: Any) -> Iterator[str]:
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


def _instant_engine(kind: str, captures: Path) -> FastAPI:
    app = FastAPI()
    noise = np.random.default_rng(0).normal(size=(4096, 1, _WIDTH)).astype(ml_dtypes.bfloat16)
    fixed = {"/v1/models": {"data": [{"id": _MODEL}]}}
    if kind == "patched":
        fixed["/signals/injection"] = {"enabled": False}
    if kind == "per-request":
        about = {"model": _MODEL, "tokenizer": _MODEL, "width": _WIDTH, "blocks": _BLOCKS}
        about |= {"architecture": "None", "dtype": "bfloat16", "placeholder": " the"}
        fixed[wire.DESCRIPTION_ROUTE] = about | {"protocol": 1, "separators": ["<end>"]}

    def rows(count: int) -> np.ndarray:
        return noise[(start := uuid.uuid4().int % 2048) : start + count]

    def result(request: wire.Request, prompt: list[str], reply: list[str]) -> dict[str, Any]:
        """Answer for the last row, and for a trace of the last message and the reply."""
        positions = list(range(1 - len(prompt), len(reply)))
        last = wire.CapturedRows(rows=rows(1), positions=positions[-1:], token_ids=[0])
        trace = wire.CapturedRows(
            rows=rows(len(positions)),
            positions=positions,
            token_ids=[0] * len(positions),
            pieces=prompt + reply,
        )
        choice = wire.ChoiceResult(
            index=0,
            prompt_tokens=len(prompt) + 1,
            sampled=len(reply),
            captures=[last, trace],
            counts=[len(mount.rows) for mount in request.mounts],
        )
        return wire.Result(token=request.token, choices=[choice]).model_dump(mode="json")

    async def complete(request: Request) -> Response:
        body, reply_id = await request.json(), f"chatcmpl-{uuid.uuid4().hex[:16]}"
        text = f"{body['sentences'] * _SENTENCE}{reply_id}"
        message = {"role": "assistant", "content": text}
        reply = {"id": reply_id, "choices": [{"message": message, "finish_reason": "stop"}]}
        if kind == "patched":
            tensors = {"residual": rows(1)[0], "residual.index": np.float32([[0, _BLOCKS - 1]])}
            about = {"format": "sigcap-v1", "model": _MODEL, "request_id": f"{reply_id}-00000000"}
            (captures / f"{about['request_id']}.safetensors").write_bytes(
                safetensors.encode(tensors, about | {"token_reduce": "last"})
            )
        elif attached := body.get(wire.REQUEST_FIELD):
            order = wire.parse(wire.Request, attached[wire.KEY], "request")
            own = body["messages"][-1]["content"].rpartition("\n")[2]
            pieces = (_TOKEN.findall(f"{each}<end>") for each in (own, text))
            reply[wire.RESULT_FIELD] = {wire.KEY: result(order, *pieces)}
        return Response(json.dumps(reply), media_type="application/json")

    async def describe(request: Request) -> Response:
        return Response(json.dumps(fixed[request.url.path]), media_type="application/json")

    app.add_route("/v1/chat/completions", complete, ["POST"])
    for path in fixed:
        app.add_route(path, describe)
    return app


if __name__ == "__main__":
    with listen("127.0.0.1", 0, ApiKeys()) as listener:
        print(url_of(listener), flush=True)
        uvicorn_server(_instant_engine(sys.argv[1], Path(sys.argv[2]))).run([listener])
