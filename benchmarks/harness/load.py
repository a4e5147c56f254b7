"""A load generator that is cheap enough to share a core with the instant engine."""

import asyncio
import itertools
import json
import random
import re
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools
import uvloop

from benchmarks.harness.instant_engine import ANSWER_TOKENS
from tests.support.fake_engine.language import WORDS

STAMP = re.compile(rb'~(\d+)"')
_numbers = itertools.count()


class Chats:
    """Chat requests of about `size` bytes: a shared system prompt and a new question."""

    def __init__(self, size=2000, prompts=64, stream_tokens=0):
        dice = random.Random(0)
        self.tokens = stream_tokens or ANSWER_TOKENS
        self.bodies = []
        for _ in range(prompts):
            text = " ".join(dice.choices(WORDS, k=size // 3))[: size - 130]
            messages = [
                {"role": "system", "content": text[:-300]},
                {"role": "user", "content": "%012d " + text[-300:]},
            ]
            body = {"model": "model", "messages": messages, "max_tokens": self.tokens}
            body |= {"temperature": 0, **({"stream": True} if stream_tokens else {})}
            self.bodies.append(json.dumps(body).encode())
        self.dice = dice

    def __call__(self):
        return self.dice.choice(self.bodies) % next(_numbers)


@dataclass
class Tally:
    requests: int = 0
    tokens: int = 0
    seconds: float = 0
    # Streams that have had a token and have not ended.
    open: int = 0
    latencies: list[float] = field(default_factory=list)
    token_delays: list[float] = field(default_factory=list)


class _Client(asyncio.Protocol):
    """One connection, which sends its next request when the last has been answered in full."""

    def __init__(self, head, chats, tally, more, times_tokens):
        self.head, self.chats, self.tally, self.more = head, chats, tally, more
        self.times_tokens = times_tokens
        self.parser = httptools.HttpResponseParser(self)
        self.data_received = self.parser.feed_data
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.ask()

    def connection_lost(self, error):
        self.end(ConnectionError(f"The server closed a connection: {error}"))

    def end(self, error=None):
        if not self.done.done():
            self.done.set_exception(error) if error else self.done.set_result(None)
        self.transport.close()

    def ask(self):
        if not self.more():
            return self.end()
        body = self.chats()
        self.tokens, self.last = 0, b""
        self.began = time.perf_counter()
        return self.transport.write(self.head % len(body) + body)

    def on_body(self, data):
        self.last = data
        if tokens := data.count(b"~"):
            self.tally.open += not self.tokens
            self.tokens += tokens
            if self.times_tokens:
                now = time.monotonic()
                self.tally.token_delays += [now - int(left) / 1e6 for left in STAMP.findall(data)]

    def on_message_complete(self):
        tally, status = self.tally, self.parser.get_status_code()
        if status != 200 or self.tokens != self.chats.tokens:
            return self.end(RuntimeError(f"{status} with {self.tokens} tokens: {self.last[-400:]}"))
        tally.latencies.append(time.perf_counter() - self.began)
        tally.requests += 1
        tally.tokens += self.tokens
        tally.open -= 1
        return self.ask()


async def offer(server, chats, connections, tally, *, seconds=None, requests=None, ramp=0):
    """Keep the connections busy for a time, or for a number of requests. A bad answer raises.

    The connections open evenly over `ramp` seconds.
    """
    loop, address = asyncio.get_running_loop(), urlsplit(server.url)
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: {address.netloc}\r\n"
        f"authorization: Bearer {server.key}\r\ncontent-type: application/json\r\n"
        "content-length: %d\r\n\r\n"
    ).encode()
    began, sent = time.perf_counter(), itertools.count()

    def more():
        return next(sent) < requests if requests else time.perf_counter() - began < seconds

    async def connect(number):
        await asyncio.sleep(ramp * number / connections)
        _, client = await loop.create_connection(
            lambda: _Client(head, chats, tally, more, times_tokens=number % 16 == 0),
            address.hostname,
            address.port,
        )
        await client.done

    await asyncio.gather(*map(connect, range(connections)))
    tally.seconds = time.perf_counter() - began


def run(server, chats, connections, **extent):
    tally = Tally()
    uvloop.run(offer(server, chats, connections, tally, **extent))
    return tally
