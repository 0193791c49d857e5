"""What the routes have in common: sharing and sending answers, and reading numbers from an address."""

import asyncio
import gzip
import json
import time
from collections.abc import Awaitable, Callable, Hashable

from aiohttp import web

from trialyard.model.errors import InvalidRequestError

_TIME_SHARE = 0.02
"""The most of the manager's time that one answer may take, however many read it."""
_LONGEST_LIFETIME_SECONDS = 10
"""An answer may have been slow only because the whole manager was stalled."""


def _lifetime_within_share(seconds: float) -> float:
    """How long to keep an answer that took these seconds, so that building it stays within its share."""
    return min(seconds * (1 / _TIME_SHARE - 1), _LONGEST_LIFETIME_SECONDS)


class SharedAnswers:
    """Gives an answer again for a while. `lifetime` says for how long, from the seconds that it took."""

    def __init__(self, lifetime: Callable[[float], float] = _lifetime_within_share) -> None:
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


async def gzipped(request: web.Request, body: bytes, content_type: str) -> web.Response:
    if "gzip" not in request.headers.get("Accept-Encoding", ""):
        return web.Response(
            body=await asyncio.to_thread(gzip.decompress, body), content_type=content_type, charset="utf-8"
        )
    return web.Response(
        body=body, content_type=content_type, charset="utf-8", headers={"Content-Encoding": "gzip"}
    )
