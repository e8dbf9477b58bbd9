"""A small client for S3 and R2, for backups and ingest: list, read, write and delete.

It retries passing faults, and raises every other failure as one of Manifold's errors.
"""

import base64
import hashlib
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import boto3
from botocore import exceptions
from botocore.config import Config

from manifold import validation
from manifold.errors import (
    Damaged,
    Forbidden,
    InvalidInput,
    ManifoldError,
    NotFound,
    Unauthorized,
    Unavailable,
)

_URL = re.compile(r"s3://([A-Za-z0-9._-]{3,255})(?:/(.*))?", re.IGNORECASE)
_CONFIG = Config(
    # R2 has refused the checksum trailers that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    # boto3 retries neither a 429 nor a body that breaks off, so all retrying is done here.
    retries={"total_max_attempts": 1},
    connect_timeout=10,
    max_pool_connections=16,
)
_RETRY_DELAYS = (1.1, 2.0, 4.0, 8.0)
"""Seconds before each retry. R2 takes one write to a key each second."""
_RETRYABLE_CODES = {
    *("BadDigest", "ClientDisconnect", "ConditionalRequestConflict", "IncompleteBody"),
    "RequestTimeout",
}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class ObjectInfo(NamedTuple):
    """An entry of a bucket's listing."""

    key: str
    size: int
    etag: str


class Bucket:
    """The objects under one prefix of a bucket. Keys are relative to it, and threads may share it.

    Args:
        url: `s3://bucket/prefix`.
        endpoint_url: The address of R2 or of another S3. The default is in the AWS settings.
    """

    def __init__(self, url: str, endpoint_url: str | None = None) -> None:
        if not (parts := _URL.fullmatch(validation.label(url, "The bucket's URL").strip())):
            raise InvalidInput(
                f"{validation.quoted(url)} is not a bucket's URL. Write s3://bucket/prefix, and "
                "give R2's https address as --endpoint-url."
            )
        self.name, self.prefix = parts[1], (parts[2] or "").strip("/")
        self.url = f"s3://{self.name}/{self.prefix}".rstrip("/")
        self._client = _make_client(endpoint_url)
        self.endpoint_url: str = self._client.meta.endpoint_url

    def list(self, under: str = "", *, after: str | None = None) -> Iterator[ObjectInfo]:
        """Yield the objects whose keys begin with `under` and sort after `after`, in key order."""
        query = {"Prefix": self._full_key(under)}
        if after:
            query["StartAfter"] = self._full_key(after)
        while True:
            page = self._send("list_objects_v2", under, **query)
            for each in page.get("Contents", ()):
                key = each["Key"].removeprefix(self._full_key(""))
                yield ObjectInfo(key, each["Size"], each["ETag"])
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def get(self, key: str, part: range | None = None) -> bytes:
        """Read an object, or a range of its bytes. Raises NotFound if there is no such object."""
        return self.get_with_etag(key, part)[0]

    def get_with_etag(self, key: str, part: range | None = None) -> tuple[bytes, str]:
        """Like `get`, and also return the ETag of the object that was read."""
        span = {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {}
        reply = self._send("get_object", key, Key=self._full_key(key), **span)
        return reply["Body"], reply["ETag"]

    def create(self, key: str, data: bytes) -> str | None:
        """Write an object unless it exists. Return its ETag, or None if it holds other data."""
        try:
            return self._put(key, data, IfNoneMatch="*")
        except _ObjectExists:
            found, etag = self.get_with_etag(key)  # It may be our own write, whose reply was lost.
            return etag if found == data else None

    def overwrite(self, key: str, data: bytes) -> str:
        """Write an object whether or not it exists, and return its ETag."""
        return self._put(key, data)

    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""
        with suppress(NotFound):
            self._send("delete_object", key, Key=self._full_key(key))

    def _put(self, key: str, data: bytes, **condition: str) -> str:
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        put = {"Key": self._full_key(key), "Body": data, "ContentMD5": digest, **condition}
        return str(self._send("put_object", key, **put)["ETag"])

    def _full_key(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _send(self, operation: str, key: str, **fields: Any) -> dict[str, Any]:
        what = f"{self.url}/{key}".rstrip("/")
        return send(self._client, operation, what, Bucket=self.name, **fields)


class _ObjectExists(Exception):
    """A write that was to create an object found one."""


def send(s3: Any, operation: str, what: str, **fields: Any) -> dict[str, Any]:
    """Call a boto3 operation with retries, and read its `Body`. `what` names the object."""
    for delay in _RETRY_DELAYS:
        try:
            return _send_once(s3, operation, what, fields)
        except Unavailable:
            time.sleep(delay * random.uniform(1, 1.3))
    return _send_once(s3, operation, what, fields)


def _make_client(endpoint_url: str | None) -> Any:
    if endpoint_url is not None:
        example = "https://ACCOUNT.r2.cloudflarestorage.com"
        endpoint_url = validation.url(endpoint_url, example, _KEYS)
    try:
        session = boto3.Session()
        client = session.client("s3", endpoint_url=endpoint_url, config=_CONFIG)
        # R2 has one region, and refuses whichever the user has set for AWS.
        if ".r2.cloudflarestorage.com" in (address := client.meta.endpoint_url):
            client = session.client("s3", "auto", endpoint_url=address, config=_CONFIG)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InvalidInput(f"The AWS settings are of no use ({error}). Correct them.") from None
    return client


def _send_once(s3: Any, operation: str, what: str, fields: dict[str, Any]) -> dict[str, Any]:
    try:
        reply: dict[str, Any] = getattr(s3, operation)(**fields)
        return reply | {"Body": reply["Body"].read()} if "Body" in reply else reply
    except exceptions.ClientError as error:
        raise _error_for(error.response, what) from None
    except _NETWORK_ERRORS as error:
        raise Unavailable(
            f"No answer for {what} from {s3.meta.endpoint_url} ({type(error).__name__}). Check "
            "the network and --endpoint-url, then try again."
        ) from error
    except exceptions.NoCredentialsError:
        raise Unauthorized(f"There are no keys for {what}. Set {_KEYS}.") from None
    except exceptions.BotoCoreError as error:
        raise InvalidInput(f"{what} cannot be asked for ({error}). Check the settings.") from None


def _error_for(reply: dict[str, Any], what: str) -> ManifoldError | _ObjectExists:
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = reply.get("Error", {}).get("Code", "")
    answer = f"The bucket answered {status} {validation.quoted(code)} for {what}."
    if status == 412:
        return _ObjectExists()
    if status == 429 or (status >= 500 and status != 501) or code in _RETRYABLE_CODES:
        return Unavailable(f"{answer} Try again later.")
    if code == "NoSuchBucket":
        return InvalidInput(f"{answer} Create the bucket, or check its name and --endpoint-url.")
    if status == 404:
        return NotFound(f"{answer} Check the URL.")
    if status == 416:
        return Damaged(f"{answer} The object is shorter than it should be.")
    if status == 401 or code in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
        return Unauthorized(f"{answer} Check {_KEYS}, and --endpoint-url.")
    if status == 403:
        return Forbidden(
            f"{answer} Use keys that may list, read and write its objects, and to prune, delete."
        )
    return InvalidInput(f"{answer} Check the URL and --endpoint-url.")
