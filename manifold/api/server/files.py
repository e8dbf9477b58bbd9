"""Request bodies that are a file, not JSON."""

import io
from typing import Annotated

from fastapi import Depends, Request

from manifold import limits
from manifold.codecs import safetensors
from manifold.errors import InvalidInput, TooLarge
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
    # `request.body()` would hold the parts and their join at once.
    body = io.BytesIO()
    async for part in request.stream():
        body.write(part)
    return body.getvalue()


Upload = Annotated[bytes, Depends(_bytes)]


def only_tensor(body: bytes, most_rows: int = limits.ROWS) -> Array:
    tensors, _ = safetensors.decode(body)
    if len(tensors) != 1:
        raise InvalidInput(f"The file has {len(tensors)} tensors. Send exactly one.")
    (tensor,) = tensors.values()
    if tensor.ndim > 1 and len(tensor) > most_rows:
        raise TooLarge(
            f"The tensor has {len(tensor):,} rows, and this request may have {most_rows:,}. "
            "Send it in parts."
        )
    return tensor
