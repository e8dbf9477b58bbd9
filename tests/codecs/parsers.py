"""The parsers to fuzz. To add one, add a line to `parsers`."""

import io
import json
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import manifold
from manifold import validation
from manifold.api.gateway import headers
from manifold.codecs import (
    aliases,
    chat,
    json_limits,
    pair_lists,
    safetensors,
    sigcap,
    text,
    transcript,
    u24,
)
from manifold.codecs.replies import ReplyAccumulator
from manifold.ingest import decode, pipeline, uploads
from manifold.ingest.sources import SourceFile
from manifold.lab import adapters
from manifold.lab.adapters import datasets, prompt_items
from manifold.lab.experiments import design_file, ratings
from manifold.schemas import names
from manifold.schemas.base import validated
from manifold.schemas.ingest import IngestOptions, IngestReport, UnclearOption
from tests.support import (
    BF16,
    array_files,
    dialogue,
    safetensors_bytes,
    write_deposit,
    write_transcript,
)


@dataclass(frozen=True)
class Parser:
    read: Callable[[bytes], object]
    seeds: list[bytes]
    """Valid inputs, which `read` must accept."""
    mend: Callable[[bytes], bytes] = bytes
    """Puts lengths and checksums right after a mutation, so that it gets past them."""
    raises: type[Exception] = manifold.ManifoldError


def parsers(store, folder):
    rows = np.arange(16).reshape(2, 8)
    deposit = write_deposit(folder, "a1", rows.astype(BF16), layers=(3, 4))
    turns = dialogue(
        "a", "The code word is tulip.", "Noted.", token_ids=[1, 2], tokenizer="t", id=1
    )
    talk = write_transcript(folder / "talk.jsonl", turns)
    store.ingest([deposit, talk])
    state = store.name("a1", "Ghost")
    deposits = [deposit.read_bytes(), sigcap.encode(state, state.read_payload())]
    bare = safetensors_bytes({"residual": np.float32(rows[0])}, {})
    talks = [
        talk.read_bytes(),
        json.dumps(turns, indent=1).encode(),
        talk.read_text().encode("utf-16"),
    ]
    alias = b'{"aliases": {"Tulip": "x/20260829T194551.261-a1-0123abcd.safetensors"}}'
    members = {"d" * 120 + ".safetensors": deposits[0], "é.jsonl": talks[0], "a.json": alias}
    archives = [archive(members, kind) for kind in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
    propositions = [each.model_dump_json().encode() for each in store.propositions()]
    refs = [b"Ghost", b"a1@3", b"ghost @ 4", state.id[:8].encode()]
    labels = [b"alpha -0.5", "Stra\u00dfe_1".encode(), b"0_cmpl-1-0123abcd"]
    return {
        **{
            name: Parser(_activations, seeds, _header_length)
            for name, seeds in array_files.seeds().items()
        },
        "dialogues": Parser(lambda data: list(transcript.decode(data)), array_files.DIALOGUES),
        "safetensors": Parser(safetensors.decode, [*deposits, bare], _header_length),
        "sigcap": Parser(_deposit, deposits, _header_length),
        "u24": Parser(_tokens, [b"\1\2\3\4\5\6"]),
        "text": Parser(lambda data: list(text.json_records(text.decode(data))), talks),
        "json": Parser(_json_limits, [*talks, b'[[{"a": "\\"[["}]]' * 60]),
        "transcript": Parser(lambda data: list(transcript.decode(data)), talks),
        "aliases": Parser(aliases.decode, [alias]),
        "chat": Parser(_of_json(chat.parse_messages), [json.dumps([_MESSAGE]).encode()]),
        "completions": Parser(
            _of_json(_reply), [json.dumps([_CHUNK] * 2).encode()], raises=_Rejected
        ),
        "tar": Parser(
            lambda data: list(uploads.unpack(data, IngestReport())), archives, _checksums
        ),
        "ingest": Parser(
            lambda data: _ingest(store, data), [*deposits, *talks, alias], _header_length
        ),
        "propositions": Parser(store.import_propositions, propositions),
        "experiment": Parser(
            lambda data: design_file.parse(data, folder / "e.toml"), [_EXPERIMENT]
        ),
        "adapter items": Parser(prompt_items.read_items, [_ITEMS, b"One prompt.\nAnother.\n"]),
        "adapter pairs": Parser(adapters.read_pairs, [_pairs(rows)], _header_length),
        "ratings": Parser(lambda data: ratings.read(data, {"r1"}), [b'code;rating\nr1;"0,5"\n']),
        "pairs": Parser(
            lambda data: list(pair_lists.decode(data)),
            [b'source,target,group\nGhost,"a1@3",a\n', b'{"source":"a","target":"b","group":1}\n'],
        ),
        "refs": Parser(lambda data: store.get(_as_text(data)), refs),
        "names": Parser(_name, labels),
        "times": Parser(
            lambda data: validation.unix_seconds(_as_text(data), "It"),
            [b"2026-08-29T19:45Z", b"1.5e9"],
        ),
        "headers": Parser(
            _headers, [b"mount: a%20b\nalpha: 0.5\nlayer: 3\nrow: -1\npositions: all", b"recall: 1"]
        ),
    }


# Values that parsers tend to trip on, as JSON text.
ODD = [
    *"null true 0 -1 1.5 1e999 NaN [] {} [[]] [null] [0,1099511627776] [1.5,1e300]".split(),
    *r'"" "x" "\ud800" "\u0000" "nan" "0001-01-01T00:00+23:00" "-9e10" {"\udc00":1}'.split(),
    *(str(2**63), str(2**64), "9" * 400, "9" * 5000, "[" * 90 + "]" * 90, "[" * 950 + "]" * 950),
]
VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d[\d.]*|\[[^][]*\]|\{[^{}]*\}|null|true|false')


def values_in(data):
    """The span of each JSON value or key that stands out in some bytes, inner ones too."""
    starts = (mark.end() for mark in re.finditer(rb"(?:^|[\[{,:@])\s*", data))
    return [match.span() for start in starts if (match := VALUE.match(data, start))]


def archive(members, kind=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:", format=kind) as packed:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _header_length(data):
    if data[8:9] != b"{" or not (end := re.search(rb'[\]}"]\}\} *(?![,}])', data)):
        return data
    return (end.end() - 8).to_bytes(8, "little") + data[8:]


def _checksums(data):
    mended = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        block = data[start : start + 512]
        if block[257:262] == b"ustar":
            mended[start + 148 : start + 156] = b"%06o\0 " % sum(
                block[:148] + b" " * 8 + block[156:]
            )
    return bytes(mended)


def _as_text(data):
    return data.decode(errors="surrogateescape")


def _of_json(read):
    def parsed(data):
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            return None
        return read(document)

    return parsed


def _deposit(data):
    if (deposit := sigcap.decode(data)).has_states:
        assert all(draft.id for draft in sigcap.drafts(deposit, model="m", layer=None, source=None))


def _activations(data):
    """With the answers that the refusal would offer, so that the values are read too."""
    source, options = SourceFile("f", "arrays", data, by_name=True), IngestOptions()
    for _ in range(4):
        try:
            decode.decode_arrays(source, options)
        except UnclearOption as unclear:
            if not (words := array_files.offered(str(unclear))):
                raise
            words = array_files.answered(words, str(unclear))
            given = {name[2:]: value for name, value in zip(words[2::2], words[3::2], strict=True)}
            options = validated(IngestOptions, **given)
        else:
            return


def _tokens(data):
    assert u24.encode(u24.decode(data)) == data


def _json_limits(data):
    json_limits.require_within_limits(data, "It")
    assert (_of_json(_depth)(data) or 0) <= 100


def _depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0) if isinstance(value, dict | list) else 0


_EXPERIMENT = b"""
arms = ["none", "source"]
items = [{source = "a", prompt = "b", target = "c"}]
sweep = [{layer = [1, 2], positions = ["prefix"], keep = 0.5}, {layer = 0, positions = [0, -1]}]
"""
_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
_MESSAGE = {
    "role": "assistant",
    "content": [{"type": "text", "text": "Hi."}, {"type": "image_url", "image_url": {"url": "u"}}],
    "reasoning": "Hm.",
    "tool_calls": [_CALL, _CALL | {"index": 1}],
}
_CHOICE = {"index": 0, "delta": _MESSAGE, "token_ids": [1], "finish_reason": "stop"}
_CHUNK = {
    "id": "cmpl-1",
    "prompt_token_ids": [2],
    "usage": {"completion_tokens": 2},
    "choices": [_CHOICE, {"index": 1, "text": "Hi.", "prompt_token_ids": [3]}],
}


class _Rejected(Exception):
    """`feed` may raise ValueError. What it has gathered, even so, must be fit to use."""


def _reply(chunks):
    reply, refusal = ReplyAccumulator(), None
    for chunk in chunks if isinstance(chunks, list) else [chunks]:
        try:
            reply.feed(chunk)
        except ValueError as error:
            refusal = error
    assert isinstance(reply.sampled(), int | None)
    for index, choice in sorted(reply.choices.items()):
        f"{reply.request_id(index, n=2)}{choice.text}{choice.reasoning}".encode()
        assert isinstance(choice.finish_reason, str | None)
    if refusal:
        raise _Rejected from refusal


def _ingest(store, data):
    """All the way into a store and out again, since a value can pass a parser and break a table."""
    report, options = IngestReport(), IngestOptions(model="org/m")
    with store.storage.dry_run() as storage:
        pipeline.ingest(storage, uploads.unpack(data, report), options, report)
        for state_id in report.added:
            storage.states.by_id(state_id).model_dump_json()
    report.model_dump_json()


_ITEMS = b'{"prompt": [{"role": "user", "content": "Hi"}], "target": "a", "context": "b", "id": 1}'


def _pairs(rows):
    return datasets.encode(adapters.pairs_from_arrays(rows / 2, rows / 3, "m", layer=1))


def _name(data):
    given = _as_text(data)
    names.request_id_forms(given)
    names.short_model_name(names.model_string(given))
    name = names.valid_name(given)
    assert names.valid_name(name) == name


def _headers(data):
    lines = (line.partition(b":") for line in data.split(b"\n"))
    options = headers.parse_options([(b"x-manifold-" + name, value) for name, _, value in lines])
    return options.wants_mount and options.to_mount("a")
