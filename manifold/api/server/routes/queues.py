"""Heavy requests take turns."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends


def one_at_a_time() -> Any:
    """A dependency for the routes of one queue. Waiting in it takes no thread from search."""
    lock = asyncio.Lock()

    async def take_a_turn() -> AsyncIterator[None]:
        async with lock:
            yield

    return Depends(take_a_turn)
