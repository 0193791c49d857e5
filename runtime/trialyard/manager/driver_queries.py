"""The dashboard's queries to one attached driver, whose experiment the head cannot read itself."""

import asyncio
import json
from collections.abc import Callable
from itertools import count
from typing import Any

from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb

_ANSWER_SECONDS = 10
_ANSWER_BYTES = 64 * 2**20


class DriverQueries:
    """`wake` has the driver's stream send an update."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._ids = wake, count(1)
        self._unsent: dict[int, pb.Query] = {}
        self._awaited: dict[int, tuple[asyncio.Future[bytes], bytearray]] = {}

    async def ask(self, query: dict[str, Any]) -> bytes:
        number, answer = next(self._ids), asyncio.Future[bytes]()
        self._unsent[number] = pb.Query(id=number, text=json.dumps(query))
        self._awaited[number] = answer, bytearray()
        self._wake()
        try:
            return await asyncio.wait_for(answer, _ANSWER_SECONDS)
        except TimeoutError:
            raise TrialyardError(f"Its driver has not answered for {_ANSWER_SECONDS} s.") from None
        finally:
            self._unsent.pop(number, None)
            del self._awaited[number]

    def take_unsent(self) -> list[pb.Query]:
        unsent, self._unsent = self._unsent, {}
        return list(unsent.values())

    def receive(self, part: pb.Answer) -> None:
        if not (awaited := self._awaited.get(part.id)) or awaited[0].done():
            return
        answer, data = awaited
        data += part.data
        if part.error or len(data) > _ANSWER_BYTES:
            answer.set_exception(
                TrialyardError(part.error[: limits.TEXT_LENGTH] or "The answer is too large.")
            )
        elif part.last:
            answer.set_result(bytes(data))
