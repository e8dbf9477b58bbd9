"""Kill a gateway under its clients, start another, and check what was recorded.

The gateway is the real command, and the recorder its real `main`. So that a trial pays for no
import, both are forked from the fork server, and the gateway is handed its recorder's pipe in place
of starting one. Preload this module there.
"""

import http.client
import importlib
import json
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from starlette.requests import ClientDisconnect

import manifold
from manifold.api.gateway import outbox, recorder
from manifold.cli import app
from tests.api.gateway.support import ScriptedEngine, assistant, user
from tests.faults.checks import Violation, require
from tests.faults.plans import GATEWAY
from tests.support import serving_app, write_deposit

_CLIENTS, _EXCHANGES = 3, 4
_TIMEOUT = 120

for _lazy in ("uvicorn.lifespan.on", "uvicorn.loops.auto", "anyio._backends._asyncio", "httpcore"):
    importlib.import_module(_lazy)
warnings.filterwarnings("ignore", "lancedb fork support")  # Only the checks use it.


@dataclass
class Exchange:
    """A request that a client plans, and what became of it."""

    label: str
    is_streamed: bool = False
    is_mounted: bool = False
    is_late: bool = False
    """Its deposit comes only after the client's next reply, or after the restart."""
    chooses_id: bool = False
    pause: float = 0
    previous: "Exchange | None" = None
    is_sent: bool = False
    is_acknowledged: bool = False

    @property
    def question(self):
        return f"Where is box {self.label}?"

    @property
    def answer(self):
        return f"Under {self.label}."

    def history(self):
        if self.previous is None:
            return [user(self.question)]
        return [*self.previous.history(), assistant(self.previous.answer), user(self.question)]

    def ancestry(self):
        """The mounted State was added by hand, so nothing is known of what came before it."""
        if self.is_mounted or (self.previous and self.previous.ancestry() == "partial"):
            return "partial"
        return "recorded" if self.previous else "root"


def run(processes, seed, folder, trial):
    """Run one trial in `folder`, and fill in `trial`. `processes` is the fork server's context."""
    draw = random.Random(f"gateway{seed}")
    chats = [_plan_chat(draw, client) for client in range(_CLIENTS)]
    planned = [exchange for chat in chats for exchange in chat]
    folder.mkdir(exist_ok=True)
    with manifold.open(folder / "store") as store:
        source = store.add(np.arange(1, 9, dtype="f4"), "org/m", 3, name="Source")
    engine = _Engine(folder / "captures")
    try:
        with serving_app(engine) as engine.url, _gateway(processes, engine, folder) as first:
            _kill_under_load(first, engine, chats, draw)
            in_flight = [each for each in planned if each.is_sent and not each.is_acknowledged]
            # A recorder that was spared may still be at work while the next one starts.
            with _gateway(processes, engine, folder) as second:
                planned += _go_on(second, engine, chats)
        whole = _check(folder / "store", engine, source, planned)
    except Violation as violation:
        log = (folder / "log").read_text()
        raise Violation(f"{violation}\nThe gateways logged:\n{log}") from None
    require("Traceback" not in (log := (folder / "log").read_text()), log)
    if in_flight:
        trial.interrupted = GATEWAY
        trial.outcome = "whole" if any(each.label in whole for each in in_flight) else "absent"


def _plan_chat(draw, client):
    chat = []
    for number in range(_EXCHANGES):
        traits = (draw.random() < odds for odds in (0.5, 0.2, 0.3, 0.2))
        pause, previous = draw.random() ** 4 / 5, chat[-1] if chat else None
        chat.append(Exchange(f"c{client}n{number}", *traits, pause, previous))
    return chat


def _kill_under_load(running, engine, chats, draw):
    """Kill it partway through some request, or the moment that a reply has ended."""
    nth, share = draw.randint(2, _CLIENTS * _EXCHANGES - _CLIENTS), draw.random()
    kills_recorder, follows_a_reply = draw.random() < 0.5, draw.random() < 0.5
    sent, ended = threading.Semaphore(0), threading.Semaphore(0)
    cue, is_killed, seconds = ended if follows_a_reply else sent, threading.Event(), [0.02]

    def talk(chat):
        for exchange in chat:
            if is_killed.wait(exchange.pause):
                return
            sent.release()
            began = time.monotonic()
            try:
                _send(running.port, exchange)
            except (OSError, http.client.HTTPException):
                require(is_killed.is_set(), f"the gateway broke off {exchange.label} by itself")
                return
            ended.release()
            seconds.append(time.monotonic() - began)
            engine.deposit([exchange.previous] if exchange.previous else [])

    with ThreadPoolExecutor(len(chats)) as clients:
        talks = [clients.submit(talk, chat) for chat in chats]
        for each in talks:  # So that a client that fails does not leave the killer waiting.
            each.add_done_callback(lambda done: done.exception() and cue.release(nth))
        for _ in range(nth):
            cue.acquire(timeout=_TIMEOUT)
        time.sleep(0 if follows_a_reply else share * seconds[-1])
        is_killed.set()
        running.gateway.kill()
        if kills_recorder:
            running.recorder.kill()
    for each in talks:
        each.result()
    running.gateway.join(_TIMEOUT)
    status = running.gateway.exitcode
    require(status == -signal.SIGKILL, f"the gateway ended with {status}")


def _go_on(running, engine, chats):
    """Continue each chat from its last acknowledged reply, and stop the gateway."""
    later = []
    for client, chat in enumerate(chats):
        last = next((each for each in reversed(chat) if each.is_acknowledged), None)
        later.append(Exchange(f"c{client}later", previous=last))
        _send(running.port, later[-1])
        require(not engine.heard(later[-1])["mount"], "a killed gateway's mount reached a request")
    engine.deposit([exchange for chat in chats for exchange in chat])
    running.gateway.terminate()
    for process in (running.gateway, running.recorder):
        process.join(_TIMEOUT)
        require(process.exitcode == 0, f"the next {process.name} ended with {process.exitcode}")
    return later


def _send(port, exchange):
    """Send a request, and mark it acknowledged once the end of its reply has been read."""
    script = {"say": exchange.answer, "late": exchange.is_late}
    body = {"model": "m", "messages": exchange.history(), "stream": exchange.is_streamed}
    body |= {"script": script, "request_id": exchange.label if exchange.chooses_id else None}
    headers = {
        "X-Manifold-Name": exchange.label,
        "X-Manifold-Mount": "Source" * exchange.is_mounted,
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port, _TIMEOUT)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        exchange.is_sent = True
        response = connection.getresponse()
        if response.status != 200:
            raise Violation(f"{exchange.label} got {response.status}: {response.read()}")
        if not exchange.is_streamed:
            response.read()
        elif b"data: [DONE]\n" not in iter(response.readline, b""):
            raise http.client.IncompleteRead(b"")
        exchange.is_acknowledged = True


def _check(root, engine, source, planned):
    """Require each exchange to be whole or absent, and return the labels of the whole ones."""
    left = [path.name for path in root.glob("spool/*/*") if path.suffix != ".lock"]
    require(not left, f"the spool still holds {left}")
    with manifold.open(root) as store:
        states = {state.name: state for state in store.states() if state.id != source.id}
        recorded = [each for each in planned if each.label in states]
        lost = [each.label for each in planned if each.is_acknowledged and each.label not in states]
        require(not lost, f"the acknowledged exchanges {lost} have no State")
        require(len(store) == 1 + len(recorded), f"there are stray or doubled States: {states}")
        graph = store.lineage.graph()
        for exchange in recorded:
            state, request = states[exchange.label], engine.heard(exchange)["id"]
            (deposit,) = engine.captures.glob(f"*{request}-*.safetensors")
            require(
                state.request_id.startswith(request)
                and state.tensor.tobytes() in deposit.read_bytes(),
                f"{exchange.label} has another request's State",
            )
            parents = {source.id: "mount"} if exchange.is_mounted else {}
            if exchange.previous:
                parents[states[exchange.previous.label].id] = "turn"
            found = {parent: kind for parent, _, kind in graph.in_edges(state.id, data="kind")}
            require(
                (found, state.ancestry) == (parents, exchange.ancestry()),
                f"{exchange.label} is {state.ancestry} with the parents {found}, not {parents}",
            )
        receipts = sorted((each.verified, each.children) for each in store.receipts())
        mounted = sorted((True, [states[each.label].id]) for each in recorded if each.is_mounted)
        require(receipts == mounted, f"the receipts are {receipts}, not {mounted}")
        conversations = {state.conversation for state in states.values()}
        said = Counter(turn.text for name in conversations for turn in store.turns(name))
        wanted = Counter(text for each in recorded for text in (each.question, each.answer))
        require(said == wanted, f"the turns have {said - wanted} too, and lack {wanted - said}")
        require(store.status().new_turns == wanted.total(), "there are turns without a State")
        require((report := store.verify()).is_sound, f"verify finds fault: {report}")
    return states.keys()


class _Engine(ScriptedEngine):
    async def __call__(self, scope, receive, send):
        with suppress(ClientDisconnect):  # The gateway died while it sent a request.
            await super().__call__(scope, receive, send)

    def heard(self, exchange):
        """What the engine received for an exchange, if anything."""
        asked = (each for each in self.received if each["body"]["messages"] == exchange.history())
        return next(asked, None)

    def deposit(self, exchanges):
        """Publish the deposits that were held back."""
        for exchange in exchanges:
            if exchange.is_late and (heard := self.heard(exchange)):
                exchange.is_late = False
                draft = write_deposit(self.captures / "drafts", heard["id"])
                draft.replace(self.captures / draft.name)


@contextmanager
def _gateway(processes, engine, folder):
    """Start a gateway and its recorder. A recorder that is still at work is awaited at the end."""
    (wakes, waker), (greeting, stdout) = processes.Pipe(False), processes.Pipe(False)
    running = SimpleNamespace(
        gateway=processes.Process(
            target=_serve, name="gateway", args=(folder, engine.url, waker, stdout)
        ),
        recorder=processes.Process(target=_record, name="recorder", args=(folder, wakes)),
    )
    with wakes, waker, stdout:
        running.gateway.start()
        running.recorder.start()
    try:
        with greeting:
            require(greeting.poll(_TIMEOUT), "the gateway does not start")
            port = re.search(rb":(\d+)/v1 ", os.read(greeting.fileno(), 2**16))
            require(port, "the gateway ended before it served")
            running.port = int(port[1])
            yield running
        running.recorder.join(_TIMEOUT)
        status = running.recorder.exitcode
        require(status in (0, -signal.SIGKILL), f"the recorder ended with {status}")
    finally:
        for process in (running.gateway, running.recorder):
            process.kill()
            process.join()


def _serve(folder, url, waker, stdout):
    _log_to(folder)
    os.dup2(stdout.fileno(), sys.stdout.fileno())
    for name in [name for name in os.environ if name.startswith("MANIFOLD_")]:
        del os.environ[name]
    os.environ["MANIFOLD_LOG"] = "errors"
    stdin = os.fdopen(os.dup(waker.fileno()), "wb", buffering=0)
    waker.close()
    handle = SimpleNamespace(stdin=stdin, poll=lambda: None, wait=lambda timeout: 0)
    outbox.RecorderProcess._spawn = lambda self: handle
    options = ["--engine", url, "--captures", str(folder / "captures"), "--port", "0"]
    app(["--store", str(folder / "store"), "gateway", *options])


def _record(folder, wakes):
    _log_to(folder)
    os.dup2(wakes.fileno(), 0)
    recorder.main(folder / "store", folder / "captures")


def _log_to(folder):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), 2)
