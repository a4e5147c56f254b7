import os
import socket
import time

import pytest


def until(condition, timeout=60, what=None, every=0.05):
    """Wait for `condition()` to be true, and return what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            waited_for = what() if callable(what) else what or condition
            raise AssertionError(f"Not within {timeout} s: {waited_for}")
        time.sleep(every)
        every = min(every * 1.2, max(every, 0.5))
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def missing(reason):
    """Something that a test needs is not on this machine. In CI that is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
