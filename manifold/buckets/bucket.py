"""A prefix in a bucket, whose objects are written once and never changed."""

import base64
import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from manifold.buckets import requests
from manifold.schemas import checks
from manifold.schemas.errors import InvalidInput

_URL = re.compile(r"s3://([A-Za-z0-9._-]{3,255})(?:/(.*))?", re.IGNORECASE)


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


class Bucket:
    """Keys are relative to the prefix. Threads may share one."""

    def __init__(self, url: str, endpoint_url: str | None = None) -> None:
        if not (parts := _URL.fullmatch(checks.label(url, "The bucket's URL").strip())):
            raise InvalidInput(
                f"{checks.quoted(url)} is not a bucket's URL. Write s3://bucket/prefix, and give "
                "R2's https address as --endpoint-url."
            )
        self.name, self.prefix = parts[1], (parts[2] or "").strip("/")
        self.url = f"s3://{self.name}/{self.prefix}".rstrip("/")
        self._client = requests.client(endpoint_url)
        self.endpoint_url: str = self._client.meta.endpoint_url

    def list(self, under: str = "", *, after: str | None = None) -> Iterator[Listed]:
        """The objects whose keys begin with `under`, in the order of their keys."""
        query = {"Prefix": self._full(under)} | ({"StartAfter": self._full(after)} if after else {})
        while True:
            page = self._send("list_objects_v2", under, **query)
            for each in page.get("Contents", ()):
                yield Listed(each["Key"].removeprefix(self._full("")), each["Size"], each["ETag"])
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def get(self, key: str, part: range | None = None) -> bytes:
        """Raises NotFound if there is no such object."""
        span = {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {}
        return bytes(self._send("get_object", key, Key=self._full(key), **span)["Body"])

    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless it exists. Returns whether it now holds this very data."""
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        put = {"Key": self._full(key), "Body": data, "ContentMD5": digest, "IfNoneMatch": "*"}
        try:
            self._send("put_object", key, **put)
        except requests.AlreadyThere:
            return self.get(key) == data  # It may be our own write, whose reply was lost.
        return True

    def _full(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _send(self, operation: str, key: str, **fields: Any) -> dict[str, Any]:
        what = f"{self.url}/{key}".rstrip("/")
        return requests.send(self._client, operation, what, Bucket=self.name, **fields)
