"""One end of the link between `trialyard exec` and the actor that runs its command.

The manager only passes frames on. The two ends number and acknowledge them, which bounds what is on its way,
and lets them go on with no byte lost or repeated after a broken connection or a restart of the manager.
"""

import itertools
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client, Stream

Lane: TypeAlias = pb.ExecLane.ValueType
CONTROL, STDIN = pb.EXEC_LANE_CONTROL, pb.EXEC_LANE_STDIN
STDOUT, STDERR = pb.EXEC_LANE_STDOUT, pb.EXEC_LANE_STDERR

WINDOW_FRAMES = 16
"""How many frames of data a lane may have sent that the other end has not yet dealt with."""
_ACKNOWLEDGE_EVERY = WINDOW_FRAMES // 4
_RETRY_SECONDS = 0.1


class ExecLink:
    """Safe to use from any thread. It calls the manager again and again, until closed or refused."""

    def __init__(self, address: str, token: str, hello: pb.ExecHello) -> None:
        # A connection of its own, so that the job's heartbeats never wait behind a command's data.
        self._client, self._hello = Client(address, token), hello
        self._changed = threading.Condition()
        self._is_closed, self._window = False, WINDOW_FRAMES
        self._stream: Stream[pb.ExecFrame, pb.ExecFrame] | None = None
        self._unacknowledged: list[pb.ExecFrame] = []
        """Of all lanes, in the order sent, so that the command's exit never overtakes its output."""
        self._sent, self._received, self._dealt_with = Counter[Lane](), Counter[Lane](), Counter[Lane]()
        self._inboxes = {lane: queue.SimpleQueue[pb.ExecFrame | None]() for lane in pb.ExecLane.values()}
        threading.Thread(target=self._stay_connected, name="exec-link", daemon=True).start()

    def send(self, frame: pb.ExecFrame) -> None:
        """Never blocks, so that a signal reaches a command whose streams are all stuck."""
        with self._changed:
            self._sent[frame.lane] += 1
            frame.number = self._sent[frame.lane]
            self._unacknowledged.append(frame)
            self._transmit(frame)

    def send_data(self, lane: Lane, chunks: Iterable[bytes]) -> None:
        """Sends a whole stream and then its end, as fast as the other end deals with it."""

        def has_room() -> bool:
            return self._is_closed or sum(each.lane == lane for each in self._unacknowledged) < self._window

        for chunk in itertools.chain(chunks, [b""]):
            with self._changed:
                self._changed.wait_for(has_room)
                if self._is_closed:
                    return
                self.send(pb.ExecFrame(lane=lane, data=chunk))

    def double_window(self) -> None:
        """Makes room for what an ended command has left in its pipes, even if nobody reads its output."""
        with self._changed:
            self._window = 2 * WINDOW_FRAMES
            self._changed.notify_all()

    def receive(self, lane: Lane) -> Iterator[pb.ExecFrame]:
        """Until the link is closed. A frame counts as dealt with when the next one is asked for."""
        while frame := self._inboxes[lane].get():
            yield frame
            with self._changed:
                self._dealt_with[lane] = frame.number
                if frame.number % _ACKNOWLEDGE_EVERY == 0:
                    self._transmit(pb.ExecFrame(lane=lane, acknowledged=frame.number))

    def receive_data(self, lane: Lane) -> Iterator[bytes]:
        """Until the stream's end. What had arrived when the link was closed is still given."""
        return itertools.takewhile(bool, (frame.data for frame in self.receive(lane)))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            if self._stream:
                self._stream.close()

    def _transmit(self, frame: pb.ExecFrame) -> None:
        if self._stream:
            self._stream.send(frame)

    def _stay_connected(self) -> None:
        # The manager refuses a link whose lease has ended. The client hears why on its job's stream.
        with self._client, suppress(TrialyardError):
            while stream := self._connect():
                with suppress(UnreachableError):
                    for frame in stream:
                        self._take(frame)
                time.sleep(_RETRY_SECONDS)
        self.close()
        for inbox in self._inboxes.values():
            inbox.put(None)

    def _connect(self) -> Stream[pb.ExecFrame, pb.ExecFrame] | None:
        with self._changed:
            if self._is_closed:
                return None
            self._stream = self._client.relay_exec(self._hello)
            for lane, number in self._dealt_with.items():
                self._transmit(pb.ExecFrame(lane=lane, acknowledged=number))
            for frame in self._unacknowledged:
                self._transmit(frame)
            return self._stream

    def _take(self, frame: pb.ExecFrame) -> None:
        with self._changed:
            if frame.HasField("acknowledged"):
                self._unacknowledged = [
                    each
                    for each in self._unacknowledged
                    if each.lane != frame.lane or each.number > frame.acknowledged
                ]
                self._changed.notify_all()
            elif frame.number == self._received[frame.lane] + 1:
                self._received[frame.lane] = frame.number
                self._inboxes[frame.lane].put(frame)
