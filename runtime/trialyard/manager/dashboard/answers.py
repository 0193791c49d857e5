"""What the routes have in common: reading numbers from an address, and sharing answers among viewers."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Hashable

from aiohttp import web

from trialyard.model.errors import InvalidRequestError

_SHARE = 0.02
"""The most of the manager's time that one answer may take, however many read it."""


def spread_thin(seconds: float) -> float:
    """For an answer that the manager builds itself."""
    return seconds * (1 / _SHARE - 1)


class SharedAnswers:
    """Gives an answer again for a while. `lifetime` says for how long, from the seconds that it took."""

    def __init__(self, lifetime: Callable[[float], float] = spread_thin) -> None:
        self._lifetime = lifetime
        self._answers: dict[Hashable, asyncio.Task[bytes]] = {}

    async def get(self, key: Hashable, build: Callable[[], Awaitable[bytes]]) -> bytes:
        if key not in self._answers:
            self._answers[key] = asyncio.create_task(self._build(key, build))
        # One viewer who leaves must not cancel what the others wait for.
        return await asyncio.shield(self._answers[key])

    async def _build(self, key: Hashable, build: Callable[[], Awaitable[bytes]]) -> bytes:
        started = time.monotonic()
        try:
            return await build()
        finally:
            seconds = self._lifetime(time.monotonic() - started)
            asyncio.get_running_loop().call_later(seconds, self._answers.pop, key)

    async def json(self, key: Hashable, build: Callable[[], Awaitable[object]]) -> web.Response:
        async def encoded() -> bytes:
            return json.dumps(await build(), separators=(",", ":")).encode()

        return web.Response(body=await self.get(key, encoded), content_type="application/json")


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise InvalidRequestError(f"{what} must be a whole number, but is {text!r:.100}.")
    return int(text)


def number_in(request: web.Request, name: str, default: int = 0) -> int:
    return whole_number(request.query.get(name, str(default)), name)


def trial_in(request: web.Request) -> int:
    return whole_number(request.match_info["trial"].removeprefix("trial-"), "A trial's number")
