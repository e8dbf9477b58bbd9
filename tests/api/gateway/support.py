"""A gateway with the official client in front of it, and a scripted engine to put behind it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import openai
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

import manifold
from manifold.api.gateway.app import create_gateway
from manifold.api.gateway.outbox import Outbox
from manifold.api.middleware.guards import ApiKeys
from tests.support import serving_app, until, write_deposit
from tests.support.permissions import shut

VLLM_CONFIG = {
    "parallel_config": {"tensor_parallel_size": 1},
    "scheduler_config": {"enable_chunked_prefill": False},
    "observability_config": {},
    "cache_config": {},
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def fresh():
    """A text that no other test says, so that tests can share a store."""
    return f"text-{uuid.uuid4().hex}"


def spooled(root, pattern="*.json"):
    return sorted(root.glob(f"spool/*/{pattern}"))


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@dataclass
class Gateway:
    url: str
    store: manifold.Store
    client: openai.OpenAI
    model: str
    outbox: Outbox | None = None

    def send(self, messages, script=None, options=None, **headers):
        """The raw response. `headers` become X-Manifold headers."""
        return self.client.chat.completions.with_raw_response.create(
            messages=[user(messages)] if isinstance(messages, str) else messages,
            extra_headers={f"X-Manifold-{k.replace('_', '-')}": str(v) for k, v in headers.items()},
            extra_body=script and {"script": script},
            **{"model": self.model, **(options or {})},
        )

    def ask(self, messages, say="Yes.", **headers):
        """The State of an exchange with the scripted engine."""
        return self.state(self.send(messages, {"say": say}, **headers).parse().id)

    def wait_until_recorded(self):
        # Twice, since one listing can miss an entry that moves to the other folder meanwhile.
        until(lambda: not (spooled(self.store.path) or spooled(self.store.path)))

    def state(self, ref):
        self.wait_until_recorded()
        return self.store.get(ref)

    def said(self, state):
        return [(turn.speaker, turn.text) for turn in self.store.turns(state.conversation)]

    def parents(self, state):
        edges = self.store.lineage.graph().in_edges(state.id, data="kind")
        return {parent: kind for parent, _, kind in edges}

    def receipt(self, response):
        self.wait_until_recorded()
        return self.store.receipts(response.headers["x-manifold-receipt"])[0]


@contextmanager
def gateway_to(url, captures, root, *, model="m", keys=None, **options):
    keys = keys or ApiKeys()
    with (
        manifold.open(root) as store,
        manifold.VllmEngine(url, captures, **options) as engine,
        serving_app(app := create_gateway(store, engine, keys)) as address,
        client_of(address, keys.write or "unused") as client,
    ):
        yield Gateway(address, store, client, model, app.state.outbox)


@contextmanager
def command(engine, root, *options, under=(), program=("-m", "manifold"), stderr=subprocess.PIPE):
    """`manifold gateway` as a process, with a client. `under` is a command that runs it."""
    words = [*under, sys.executable, *program, "--store", root, "gateway", "--port", "0"]
    words += ["--engine", engine.url, "--captures", engine.captures, *options]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(words, text=True, start_new_session=True, **pipes) as process:
        try:
            url = re.search(r"Use (\S+)/v1 ", process.stdout.readline())[1]
            with manifold.open(root) as store, client_of(url) as client:
                yield process, Gateway(url, store, client, "m")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def verbatim(reply):
    if isinstance(reply, dict):
        return JSONResponse(reply)
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in reply]
    events = [f"{n}data: {json.dumps(event)}\n\n" for n, event in zip(names, reply, strict=True)]
    return StreamingResponse(events, media_type="text/event-stream")


class ScriptedEngine:
    """The patched vLLM's routes. A request's field `script` says how it is to be answered.

    `say`, `reasoning` and `calls` make the reply, and `status` refuses. `late` withholds the
    deposit, `hold` waits for `release` part of the way through, and `dies` goes down there.
    `applied` is what the counter then shows, and `shut` makes the deposit unreadable. `send` is
    the very reply, or a list of its events, with `{id}` for its id, and `raw` its content type and
    its text. A `proxy` changes the reply's id, and if "faithful" hands on the request's own.
    """

    def __init__(self, captures):
        self.captures = Path(captures)
        self.captures.mkdir(exist_ok=True)
        self.mount, self.applied, self.is_down, self.key = None, 0, False, None
        self.received, self.mounts = [], []
        self.script = {}  # For requests that bring none.
        self.sent = None  # The last reply, as it is without token ids.
        self.release = threading.Event()
        self._app = app = FastAPI(openapi_url=None)
        models = [{"id": "m", "root": "org/m"}, {"id": "other", "root": "org/other"}]
        app.get("/v1/models")(lambda: {"object": "list", "data": models})
        app.get("/openapi.json")(lambda: {"fields": ["return_token_ids"]})
        app.get("/signals/status")(lambda: {"enabled": True, "num_layers": 8})
        app.get("/server_info")(lambda: {"vllm_config": VLLM_CONFIG})
        app.post("/collective_rpc")(lambda: {"results": ["Gemma4DecoderLayer("]})
        app.get("/signals/injection")(self._injection)
        app.post("/signals/inject")(self._inject)
        app.post("/reset_prefix_cache")(lambda: {"success": True})
        app.post("/v1/chat/completions")(self._chat)
        app.post("/v1/completions")(self._chat)
        app.post("/v1/responses")(self._chat)

    async def __call__(self, scope, receive, send):
        app = self._app
        if scope["type"] == "http":
            given = dict(scope["headers"]).get(b"authorization", b"").decode()
            if self.is_down:
                app = JSONResponse({"detail": "down"}, 502)
            elif self.key and given != f"Bearer {self.key}":
                app = JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)

    def _injection(self):
        count = {} if self.applied is None else {"applied": self.applied}
        return {"enabled": bool(self.mount), **count, **(self.mount or {})}

    async def _inject(self, request: Request):
        self.mount, self.applied = await request.json() or None, 0
        if self.mount:
            self.mounts.append(self.mount | {"data": Path(self.mount["source"]).read_bytes()})
        return self._injection()

    async def _chat(self, request: Request):
        body = await request.json()
        script = body.get("script", self.script)
        reply_id = f"chatcmpl-{body.get('request_id') or uuid.uuid4().hex[:16]}"
        if request.url.path == "/v1/responses":
            reply_id = body.get("request_id") or f"resp_{uuid.uuid4().hex[:16]}"
        if script.get("proxy") == "faithful":
            reply_id = f"chatcmpl-{request.headers['x-request-id']}"
        heard = {"body": body, "headers": request.headers, "mount": self.mount}
        self.received.append(heard | {"id": reply_id})
        if "status" in script:
            return JSONResponse({"error": {"message": "Refused."}}, script["status"])
        if self.mount and not self.mount.get("exhausted"):
            self.applied = script.get("applied", 1)
        if script.get("shut"):
            draft = write_deposit(self.captures, reply_id, file_name="deposit.partial")
            shut(draft).rename(self.captures / f"{reply_id}-0123abcd.safetensors")
        elif not script.get("late"):
            write_deposit(self.captures, reply_id, model=f"org/{body['model']}")
        if "proxy" in script:
            reply_id = f"chatcmpl-governor-{uuid.uuid4().hex[:6]}"
        if "raw" in script:
            return Response(script["raw"][1], media_type=script["raw"][0])
        if "send" in script:
            return verbatim(json.loads(json.dumps(script["send"]).replace("{id}", reply_id)))
        head = {"id": reply_id, "model": body["model"], "novel": {"é": [1.5, None]}}
        tokens = {"token_ids": [7, 8, 2**24 - 1] if body.get("return_token_ids") else None}
        if body.get("stream"):
            events = self._events(request, script, head, tokens)
            return StreamingResponse(events, media_type="text/event-stream")
        await self._hold_or_die(request, script)
        message = {"role": "assistant", "content": script.get("say", "Yes.")}
        message |= {"reasoning": script.get("reasoning"), "tool_calls": script.get("calls")}
        choice = {"index": 0, "message": message, "finish_reason": "stop", "token_ids": None}
        self.sent = head | {"choices": [choice]}
        return JSONResponse(head | {"choices": [choice | tokens]}, headers={"x-engine": "yes"})

    async def _events(self, request, script, head, tokens):
        deltas = [{"content": letter} for letter in script.get("say", "Yes.") or ""]
        for index, call in enumerate(script.get("calls", [])):
            opening = call | {"index": index, "function": {"name": call["function"]["name"]}}
            pieces = call["function"]["arguments"]
            rest = [{"index": index, "function": {"arguments": piece}} for piece in pieces]
            deltas += [{"tool_calls": [part]} for part in (opening, *rest)]
        choices = [{"index": 0, "delta": delta} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop", "token_ids": None})
        self.sent = [head | {"choices": [choice]} for choice in choices]
        choices[-1] = choices[-1] | tokens
        for number, choice in enumerate(choices):
            if number == 1:
                await self._hold_or_die(request, script)
            event = f"data: {json.dumps(head | {'choices': [choice]}, ensure_ascii=False)}\n\n"
            yield event.encode()[:-9]  # An event need not come in one piece.
            yield event.encode()[-9:]
        yield b"data: [DONE]\n\n"

    async def _hold_or_die(self, request, script):
        while script.get("hold") and not self.release.is_set():
            if await request.is_disconnected():
                return
            await anyio.sleep(0.005)
        if script.get("dies"):
            self.is_down = True
            raise RuntimeError("The scripted engine dies here.")


@contextmanager
def scripted(folder):
    engine = ScriptedEngine(folder / "captures")
    with serving_app(engine) as engine.url:
        try:
            yield engine
        finally:
            engine.release.set()


@contextmanager
def scripted_gateway(folder, **options):
    """Its `engine` is the scripted one."""
    with (
        scripted(folder) as engine,
        gateway_to(engine.url, engine.captures, folder / "store", **options) as gateway,
    ):
        gateway.engine = engine
        yield gateway
