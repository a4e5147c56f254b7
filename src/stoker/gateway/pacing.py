"""Reads a busy gateway's fast streams on a timer, so that several events share each socket call."""

import asyncio
import os
from typing import Final

from stoker.gateway.upstream import Connection

_READ: Final = 1 << 16


class Pacer:
    def __init__(self, period: float) -> None:
        self.period = period
        self._polled: dict[Connection, int] = {}

    def enrol(self, connection: Connection) -> None:
        if connection.paused or connection.pool.tls or connection.transport.is_closing():
            return
        if not self._polled:
            connection.loop.call_later(self.period, self._poll)
        # The transport stays paused throughout: each pause and resume is a system call too.
        connection.pause()
        connection.polled = True
        self._polled[connection] = connection.transport.get_extra_info("socket").fileno()

    def _poll(self) -> None:
        for connection, descriptor in list(self._polled.items()):
            if connection.polled:
                try:
                    data = os.read(descriptor, _READ)
                except OSError:
                    data = b""
                if data:
                    connection.data_received(data)
                # A stream that is slow, at its end or very fast is better left to the event loop.
                if connection.polled and not 0 < len(data) < _READ:
                    connection.resume()
            if not connection.polled:
                del self._polled[connection]
        if self._polled:
            asyncio.get_running_loop().call_later(self.period, self._poll)
