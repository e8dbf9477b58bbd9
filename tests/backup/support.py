"""Looking at a backup from outside, and at everything that a store shows its user."""

import hashlib
import json
import re
import zlib
from contextlib import suppress

import numpy as np

from tests.support import BF16


def rows(count, width=8, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(BF16)


def content(path):
    """The bytes of every object in a folder, with whatever decompresses from any offset."""
    found = []
    for data in (file.read_bytes() for file in path.glob("*/*")):
        found.append(data)
        for header in re.finditer(rb"\x78(?=[\x01\x5e\x9c\xda])", data):
            with suppress(zlib.error):
                found.append(zlib.decompressobj().decompress(data[header.start() :]))
    return b"".join(found)


def seen(store):
    states = store.states()
    conversations = sorted({state.conversation for state in states} - {None})
    searchable = [state for state in states if state.flag is None][:3]
    return {
        "models": store.models(),
        "states": [(s.model_dump(), s.tensor.tobytes(), s.metadata) for s in states],
        "edges": sorted(store.lineage.graph().edges(data="kind")),
        "turns": [store.turns(conversation) for conversation in conversations],
        "receipts": store.receipts(),
        "neighbors": [
            [(hit.state.id, round(hit.score, 9)) for hit in store.neighbors(state.id)]
            for state in searchable
        ],
    }


class Objects:
    """A backup's objects, through plain boto3."""

    def __init__(self, s3, url):
        self._s3 = s3
        self._bucket, self._prefix = url.removeprefix("s3://").split("/", 1)

    def sizes(self, under=""):
        page = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=f"{self._prefix}/{under}")
        listed = page.get("Contents", [])
        return {each["Key"].removeprefix(f"{self._prefix}/"): each["Size"] for each in listed}

    def __getitem__(self, key):
        return self._s3.get_object(**self._at(key))["Body"].read()

    def __setitem__(self, key, data):
        self._s3.put_object(**self._at(key), Body=data)

    def __delitem__(self, key):
        self._s3.delete_object(**self._at(key))

    def manifest(self, number):
        return json.loads(self[f"snapshots/{number:012d}.json"])["snapshot"]

    def key_of(self, kind, number):
        """The object of this kind that a snapshot added. Its catalog must be one segment."""
        manifest = self.manifest(number)
        index = f"packs/{manifest['catalog'][0]['index']['pack']}"
        if kind == "chunks":  # The first chunk holds the counter of changes, so it is always new.
            return f"packs/{json.loads(zlib.decompress(self[index]))[0]['pack']}"
        if kind == "tensors":
            return f"packs/{manifest['tensors'][0]['sha256']}"
        return {"index": index, "manifest": f"snapshots/{number:012d}.json"}[kind]

    def flip(self, key, offset, bit=0):
        data = bytearray(self[key])
        data[offset] ^= 1 << bit
        self[key] = bytes(data)

    def forge(self, number, format=1, **changes):
        """Change a manifest, and keep its checksum right."""
        body = self.manifest(number) | changes
        canonical = json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
        whole = {
            "format": format,
            "sha256": hashlib.sha256(canonical).hexdigest(),
            "snapshot": body,
        }
        self[f"snapshots/{number:012d}.json"] = json.dumps(whole).encode()

    def _at(self, key):
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{key}"}
