"""Length-prefixed MessagePack messages over a stream socket.

A worker runs untrusted code, so the parent unpickles nothing: every message has a bounded size and is decoded
as an expected type. A worker that sends anything else is treated as crashed.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

MAX_MESSAGE_BYTES = 64 * 2**20
_HEADER_BYTES = 4

Countdown = Callable[[], float]
"""Returns the remaining seconds of a timeout. The timeout can be extended while an operation is blocked."""

_ResultT = TypeVar("_ResultT")


def start_countdown(seconds: float) -> Countdown:
    deadline = time.monotonic() + seconds
    return lambda: deadline - time.monotonic()


class Message(msgspec.Struct, tag=True):
    """The base of all messages. The encoding includes the class name, so a union of them can be decoded."""


class Channel:
    """One end of a connection.

    Its methods raise `EOFError` if the connection is closed or a message is malformed, and `TimeoutError` if
    their `countdown` reaches zero. Without a countdown, they wait indefinitely.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object, countdown: Countdown | None = None) -> None:
        body = msgspec.msgpack.encode(message)
        data = memoryview(len(body).to_bytes(_HEADER_BYTES) + body)
        while data:
            data = data[self._call_socket(countdown, self.connection.send, data) :]

    def receive(self, expected_type: Any, countdown: Countdown | None = None) -> Any:
        """Read one message, and decode it as `expected_type`, which can be a union of types."""
        body_bytes = int.from_bytes(self._read_exactly(_HEADER_BYTES, countdown))
        if body_bytes > MAX_MESSAGE_BYTES:
            raise EOFError
        try:
            return msgspec.msgpack.decode(self._read_exactly(body_bytes, countdown), type=expected_type)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise EOFError from error

    def send_descriptor(self, descriptor: int, countdown: Countdown | None = None) -> None:
        self._call_socket(countdown, socket.send_fds, self.connection, [b"."], [descriptor])

    def receive_descriptor(self) -> int:
        _, descriptors, _, _ = self._call_socket(None, socket.recv_fds, self.connection, 1, 1)
        if not descriptors:
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def _read_exactly(self, byte_count: int, countdown: Countdown | None) -> bytearray:
        data = bytearray()
        while len(data) < byte_count:
            if not (chunk := self._call_socket(countdown, self.connection.recv, byte_count - len(data))):
                raise EOFError
            data += chunk
        return data

    def _call_socket(
        self, countdown: Countdown | None, operation: Callable[..., _ResultT], *arguments: object
    ) -> _ResultT:
        while (remaining_seconds := countdown() if countdown else None) is None or remaining_seconds > 0:
            self.connection.settimeout(remaining_seconds)
            try:
                with suppress(TimeoutError):
                    return operation(*arguments)
            except ConnectionError as error:
                raise EOFError from error
        raise TimeoutError
