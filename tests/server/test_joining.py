from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from stoker.server.joining import JoiningTransport

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


def joined():
    calls, later = [], []
    socket = SimpleNamespace(
        write=calls.append,
        writelines=lambda parts: calls.append(b"".join(parts)),
        is_closing=lambda: False,
        close=lambda: None,
    )
    return JoiningTransport(socket, SimpleNamespace(call_soon=later.append)), calls, later


def test_a_head_leaves_with_its_body():
    transport, calls, _ = joined()
    transport.write(HEAD)
    transport.write(b"{}")
    assert calls == [HEAD + b"{}"]


@given(st.lists(st.sampled_from([HEAD, b"", b"body", "turn", "close"])))
def test_whatever_was_written_has_left_in_order_by_the_next_turn_or_a_close(steps):
    transport, calls, later = joined()
    written = b""
    for step in [*steps, "turn"]:
        if isinstance(step, bytes):
            transport.write(step)
            written += step
            continue
        while step == "turn" and later:
            later.pop()()
        if step == "close":
            transport.close()
        assert b"".join(calls) == written
