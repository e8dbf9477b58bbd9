"""Request bodies that are a file, not JSON."""

from typing import Annotated

from fastapi import Depends, Request

from manifold.codecs import safetensors
from manifold.schemas.errors import InvalidInput
from manifold.schemas.tensors import Array

BINARY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


async def _bytes(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidInput("Send the file itself as the body, as `curl --data-binary @FILE` does.")
    return await request.body()


Upload = Annotated[bytes, Depends(_bytes)]


def only_tensor(body: bytes) -> Array:
    tensors, _ = safetensors.decode(body)
    if len(tensors) != 1:
        raise InvalidInput(f"The file has {len(tensors)} tensors. Send exactly one.")
    return next(iter(tensors.values()))
