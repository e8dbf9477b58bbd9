"""Valid input with one odd value in it, which gets further than random input does.

Each is accepted or refused, and never fails.
"""

import contextlib
import json

import httpx
import numpy as np
import pytest

import manifold
from manifold.cli.demo import SAMPLES
from tests.codecs.parsers import ODD, parsers, values_in
from tests.support import safetensors_bytes
from tests.support.engine_server import engine_server

JSON = {"Content-Type": "application/json"}
GHOST, MODEL = "Manifold Ghost", "HuggingFaceTB/SmolLM2-135M"
ODD_WORDS = [
    "",
    "-1",
    "0",
    "nan",
    "1e999",
    "\0",
    "%",
    "x" * 1025,
    "9" * 5000,
    str(2**63),
    str(2**64),
]


def variants(valid):
    for start, end in values_in(valid):
        yield from (valid[:start] + odd.encode() + valid[end:] for odd in ODD)


def test_in_files_refs_and_headers(local, inbox):
    known = parsers(local, inbox)
    for name, parser in known.items():
        for seed in parser.seeds:
            parser.read(seed)
        for data in variants(parser.seeds[0]) if name != "ingest" else ():  # That one is slow.
            with contextlib.suppress(parser.raises):
                parser.read(parser.mend(data))
    assert local.get("a1").name == "Ghost"


def failures_of_posts(url, bodies):
    with httpx.Client(base_url=url, headers=JSON, timeout=60) as web:
        for path, body in bodies:
            valid = json.dumps(body).encode()
            web.post(path, content=valid).raise_for_status()
            for data in variants(valid):
                if web.post(path, content=data).status_code >= 500:
                    yield path, data[:600]


@pytest.fixture
def ghost(local):
    local.ingest(SAMPLES / "captures")
    return local.get(GHOST)


def test_in_the_stores_bodies(local, url, ghost):
    local.add([1, 2], model="m", layer=0, name="Small")
    local.add([2, 1], model="m", layer=0, name="Other")
    search = {"vector": [1, 2], "model": "m", "layer": 0, "k": 1, "session": "s", "since": 0}
    words = {"text": "code word", "k": 1, "speaker": "user", "within": GHOST}
    plan = {"model": "m", "layer": 0, "width": 2, "alpha": 1, "positions": "all", "mode": "add"}
    mount = {"source": "Small", "model": "m", "engine": "e", "request_ids": ["r"], "counted": 1}
    mount |= {"expected": 1, "layer": 0, "positions": [0], "alpha": 1, "rows": [0]}
    exchange = {"model": "m", "request_id": "q", "messages": [{"speaker": "user", "text": "Hi"}]}
    exchange |= {"reply": "Yes", "time": 1, "token_ids": [1], "continues": 0, "conversation": "c"}
    bodies = [
        ("/v1/search", search),
        ("/v1/search/text", words),
        ("/v1/recall", {"vector": [1, 2], "allow_incomplete": True, **plan}),
        ("/v1/receipts", mount),
        ("/v1/exchanges", {"exchanges": [exchange], "as_model": "m"}),
        ("/v1/edges", {"edges": [{"parent": "Small", "child": "Other"}]}),
        ("/v1/models", {"name": "n", "width": 2, "blocks": 2, "architecture": "a"}),
        ("/v1/models/alias", {"alias": "o", "model": "n"}),
        ("/v1/models/rename", {"model": "n", "name": "p"}),
    ]
    assert list(failures_of_posts(url, bodies)) == []


def test_in_the_stores_queries(local, url, ghost):
    space = {"model": MODEL, "layer": ghost.layer}
    filters = {"k": 1, "session": None, "since": None, "until": None}
    turn = {"conversation": local.propositions()[0].conversation, "position": 1}
    file = safetensors_bytes({"rows": np.ones((1, ghost.width), np.float32)}, {})
    queries = [
        ("GET", "/v1/states", {"model": MODEL, "after": None, "limit": 1}),
        ("GET", f"/v1/states/{ghost.id}/neighbors", filters),
        ("GET", "/v1/mutual-neighbors", space | filters),
        ("GET", "/v1/receipts", {"ref": GHOST, "limit": 1}),
        ("GET", "/v1/turns/tokens", turn),
        ("GET", "/v1/propositions", {"conversation": None}),
        ("POST", "/v1/search/rows", space | filters),
        ("POST", "/v1/tensors", space | dict.fromkeys(["origin", "session", "name", "parents"])),
        ("POST", "/v1/ingest", space | dict.fromkeys(["as_model", "conversation_prefix"])),
    ]
    with httpx.Client(base_url=url, timeout=60) as web:
        for method, path, valid in queries:
            for change in [{}, *({name: odd} for name in valid for odd in ODD_WORDS)]:
                query = {name: v for name, v in (valid | change).items() if v is not None}
                body = file if method == "POST" else None
                status = web.request(method, path, params=query, content=body).status_code
                assert status < 500 and (change or status in (200, 404)), (path, change)
    assert manifold.connect(url).get(GHOST).id == ghost.id


def test_in_the_engines_bodies(tmp_path):
    sampling = {"max_tokens": 1, "min_tokens": 0, "temperature": 1, "top_p": 1, "seed": 1, "n": 1}
    sampling |= {"stop": ["."], "request_id": "r"}
    message = {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "n"}
    with engine_server(tmp_path) as url:
        httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=60)
        source = str(next(tmp_path.glob("*.safetensors")))
        bodies = [
            ("/v1/completions", {"prompt": ["a"], **sampling}),
            ("/v1/chat/completions", {"messages": [message], "max_tokens": 1}),
            ("/signals/control", {"tier": "residual_raw", "tokens": "last", "layers": "0"}),
            (
                "/signals/inject",
                {
                    "source": source,
                    "signal": "residual",
                    "row": 0,
                    "at": 0,
                    "alpha": 1,
                    "max_requests": 1,
                },
            ),
        ]
        assert list(failures_of_posts(url, bodies)) == []
