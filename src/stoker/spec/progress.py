"""How long-running work says where it is, and learns that it should stop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field


class Cancelled(Exception):
    """The work was told to stop, and has cleaned up after itself."""


@dataclass(frozen=True)
class Step:
    text: str
    done: int | None = None
    total: int | None = None
    unit: str = "bytes"


@dataclass
class Progress:
    listener: Callable[[Step], None] = lambda step: None
    stop: threading.Event = field(default_factory=threading.Event)

    def report(self, text: str, done: int | None = None, total: int | None = None) -> None:
        self.check()
        self.listener(Step(text, done, total))

    def check(self) -> None:
        if self.stop.is_set():
            raise Cancelled
