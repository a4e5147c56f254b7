"""The harness reports only what happened: a figure from failed requests would be worthless."""

import os
import time

import pytest

from benchmarks.harness import load
from benchmarks.harness.instant_engine import instant_engines
from benchmarks.harness.processes import Server, cpu_seconds
from tests.support.fake_engine import FakeEngine


def test_load_counts_every_request_and_token():
    with instant_engines(1, token_rate=1000) as (url,):
        plain = load.run(Server(url), load.Chats(), 4, requests=20)
        streamed = load.run(Server(url), load.Chats(stream_tokens=5), 4, requests=8)
    assert (plain.requests, len(plain.latencies), plain.open) == (20, 20, 0)
    assert (streamed.requests, streamed.tokens, streamed.open) == (8, 40, 0)
    assert len(streamed.token_delays) >= 5


def test_a_refusal_or_a_wrong_answer_ends_the_load():
    with FakeEngine(key="right") as engine:
        with pytest.raises(RuntimeError, match="401"):
            load.run(Server(engine.url, key="wrong"), load.Chats(), 1, requests=1)
        with pytest.raises(RuntimeError, match="200 with 0 tokens"):
            load.run(Server(engine.url, key="right"), load.Chats(), 1, requests=1)


def test_cpu_time_is_at_least_that_of_the_process_itself():
    own = time.process_time()
    assert cpu_seconds(os.getpid()) >= own > 0
