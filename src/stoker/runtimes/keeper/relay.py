"""Asks for the replica's token in front of an engine that cannot ask for it itself.

A connection's first request must carry the token. The peer has then shown that it knows it, and
the bytes are passed on untouched in both directions.
"""

import contextlib
import hmac
import selectors
import socket
import threading
import time

from .protocol import Relay

LONGEST_HEAD = 64 << 10
# Seconds for a first request. Connections without one are also limited in number.
PATIENCE = 30
MOST_UNPROVEN = 4096
REFUSAL = (
    b"HTTP/1.1 401 Unauthorized\r\nwww-authenticate: Bearer\r\n"
    b"content-length: 0\r\nconnection: close\r\n\r\n"
)


def listen(relay: Relay) -> socket.socket:
    family = socket.AF_INET6 if ":" in relay["host"] else socket.AF_INET
    return socket.create_server((relay["host"], relay["port"]), family=family, backlog=2048)


def serve(listener: socket.socket, relay: Relay) -> None:
    threading.Thread(target=_Relay(listener, relay).run, daemon=True).start()


def _carries(head: bytes, token: bytes) -> bool:
    for line in head.partition(b"\r\n\r\n")[0].split(b"\r\n")[1:]:
        name, _, value = line.partition(b":")
        if name.lower() == b"authorization":
            return hmac.compare_digest(value.strip(), b"Bearer " + token)
    return False


class _End:
    """One socket, and the bytes that wait to be written to it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A gateway that is cut off sends no FIN, and its request would run on for nobody.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.socket = sock
        self.peer: _End | None = None
        self.head = b""
        self.unsent = b""
        self.events = 0


class _Relay:
    def __init__(self, listener: socket.socket, relay: Relay) -> None:
        self._listener = listener
        self._target = ("127.0.0.1", relay["target"])
        self._token = relay["token"].encode()
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[_End, float] = {}

    def run(self) -> None:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, events in self._selector.select(1 if self._unproven else None):
                if key.data is None:
                    self._accept()
                elif key.data.events & events:
                    self._move(key.data, key.data.events & events)
            while self._unproven:
                oldest, deadline = next(iter(self._unproven.items()))
                if deadline > time.monotonic() and len(self._unproven) <= MOST_UNPROVEN:
                    break
                self._close(oldest)

    def _accept(self) -> None:
        try:
            end = _End(self._listener.accept()[0])
        except OSError:
            time.sleep(0.01)  # Out of descriptors, the listener would stay ready and spin.
            return
        self._unproven[end] = time.monotonic() + PATIENCE
        self._watch(end)

    def _move(self, end: _End, events: int) -> None:
        try:
            if events & selectors.EVENT_WRITE:
                self._flush(end)
            if events & selectors.EVENT_READ:
                self._receive(end)
        except BlockingIOError:
            pass
        except OSError:
            self._close(end)

    def _receive(self, end: _End) -> None:
        data = end.socket.recv(1 << 18)
        if not data:
            self._close(end)
        elif end.peer:
            end.peer.unsent = data
            self._flush(end.peer)
        else:
            end.head += data
            if b"\r\n\r\n" in end.head or len(end.head) > LONGEST_HEAD:
                self._admit(end)

    def _admit(self, end: _End) -> None:
        if not _carries(end.head, self._token):
            end.socket.send(REFUSAL)
            self._close(end)
            return
        del self._unproven[end]
        end.peer = engine = _End(socket.socket())
        engine.peer, engine.unsent, end.head = end, end.head, b""
        engine.socket.connect_ex(self._target)
        self._watch(engine)
        self._watch(end)

    def _flush(self, end: _End) -> None:
        assert end.peer is not None
        with contextlib.suppress(BlockingIOError):
            end.unsent = end.unsent[end.socket.send(end.unsent) :]
        self._watch(end)
        self._watch(end.peer)

    def _watch(self, end: _End) -> None:
        """Read only while the other side has taken everything, so that memory stays bounded."""
        held_back = end.peer is not None and bool(end.peer.unsent)
        writing = selectors.EVENT_WRITE if end.unsent else 0
        self._want(end, writing | (0 if held_back else selectors.EVENT_READ))

    def _want(self, end: _End, events: int) -> None:
        if events != end.events:
            if end.events:
                self._selector.unregister(end.socket)
            if events:
                self._selector.register(end.socket, events, end)
            end.events = events

    def _close(self, end: _End) -> None:
        self._unproven.pop(end, None)
        for each in filter(None, (end, end.peer)):
            self._want(each, 0)
            each.socket.close()
