"""Reading request bodies, within the limits for one body and for all of them together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Message, Receive

from manifold.codecs import json_shape
from manifold.schemas import limits
from manifold.schemas.errors import InvalidInput, TooLarge

_SMALL_BYTES = 2**18  # A search's body never waits behind uploads.


class Room:
    """The bytes that large bodies may hold at once. The others wait, unread, in order."""

    def __init__(self) -> None:
        self._free = limits.BODIES_BYTES
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, size: int) -> None:
        async with self._queue:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()


def require_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"The body is over this route's limit of {limit:,} bytes. Send it in parts.")


@asynccontextmanager
async def limited(
    receive: Receive, room: Room, announced: int, limit: int, *, is_json: bool
) -> AsyncIterator[Receive]:
    """A chunked body does not announce its length, so it is counted as it comes."""
    received = held = 0
    is_whole = False
    text = bytearray()

    async def reading() -> Message:
        nonlocal received, held, is_whole
        if is_whole:
            return await receive()  # The caller is only listening for a disconnect.
        if not held and max(announced, received) > _SMALL_BYTES:
            await room.take(announced or limit)
            held = announced or limit
        message = await (_unless_stalled(receive) if held else receive())
        received += len(part := message.get("body", b""))
        require_size(received, limit)
        is_whole = not message.get("more_body")
        if is_json:
            text.extend(part)
            if is_whole:
                json_shape.require_modest(text, "The body")
                text.clear()
        return message

    try:
        yield reading
    finally:
        if held:
            room.give_back(held)


async def _unless_stalled(receive: Receive) -> Message:
    """A caller that has gone silent must not keep its room from the others."""
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            return await receive()
    except TimeoutError:
        raise InvalidInput(
            f"The body stopped coming for {limits.STALL_SECONDS} seconds. Send it again."
        ) from None
