"""Ten thousand mixed requests through a server whose engines are killed, frozen and cut."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.client import Client
from stoker.spec.home import Home
from stoker.store import routing, usage
from stoker.store.database import Database
from tests.support.fake_engine import FakeEngine, FakeVllm, fake_weights
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SEED = int(os.environ.get("CHAOS_SEED", "0"))
REQUESTS, CLIENTS, REPLICAS = 10_000, 48, 3
ANSWER_TOKENS = 18
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
# Each of these is continued by other means, or cannot be continued and has to be replayed.
CHAT_OPTIONS = [
    {},
    {},
    {"max_tokens": 11},
    {"stop": [" the ", "猫 ", '" a']},
    {"min_tokens": 22, "max_tokens": 26},
    {"frequency_penalty": 0.5},
    {"temperature": 0.8, "seed": 7},
    {"n": 2, "max_tokens": 8},
    {"logprobs": True, "max_tokens": 8},
    {"tools": [TOOL], "tool_choice": "required"},
    {"structured_outputs": {"json": SCHEMA}},
]


def made_up_request(dice):
    question = f"Question {dice.randrange(24)}"
    messages = [{"role": "user", "content": question}]
    route, body = dice.choices(
        [
            (CHAT, {"messages": messages, **dice.choice(CHAT_OPTIONS)}),
            (TEXT, {"prompt": question, **dice.choice([{}, {"stop": " of "}, {"echo": True}])}),
            ("/v1/responses", {"input": question}),
        ],
        weights=[14, 4, 1],
    )[0]
    body = {"model": "chat", "temperature": 0, "stream": dice.random() < 0.7} | body
    if body["stream"] and route != "/v1/responses" and dice.random() < 0.5:
        body["stream_options"] = {"include_usage": True}
    return route, json.dumps(body)


def meaning(status, reply):
    """What a client takes from a reply, however it was divided into events."""
    if status != 200:
        return {"error": (status, reply)}
    lines = [line[6:] for line in reply.split("\n") if line.startswith("data: ")]
    events = [json.loads(line) for line in lines or [reply] if line != "[DONE]"]
    found = {"done": lines[-1:] == ["[DONE]"], "ids": len({e.get("id") for e in events})}

    def add(channel, text):
        if text:
            found[channel] = found.get(channel, "") + text

    for event in events:
        event = event.get("response") or event
        if event.get("error") or event.get("type") == "error":
            found["error"] = event
        if counts := event.get("usage"):
            found["usage"] = {k: v for k, v in counts.items() if isinstance(v, int)}
        add("deltas", event.get("delta"))
        for item in event.get("output") or []:
            add("output", item["content"][0]["text"])
        for choice in event.get("choices") or []:
            index, message = choice["index"], choice.get("delta") or choice.get("message") or {}
            add((index, "text"), choice.get("text") or message.get("content"))
            add((index, "role"), message.get("role"))
            add((index, "finish"), choice["finish_reason"])
            for entry in (choice.get("logprobs") or {}).get("content") or []:
                add((index, "logprobs"), f"{entry['logprob']} ")
            for call in message.get("tool_calls") or []:
                add((index, "calls"), call.get("type"))
                add((index, "name"), call["function"].get("name"))
                add((index, "arguments"), call["function"].get("arguments"))
    return found


class Caller(threading.local):
    def __init__(self, url):
        self.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)

    def send(self, route, body, key):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self.connection.request("POST", route, body, headers)

    def ask(self, route, body, key=""):
        self.send(route, body, key)
        reply = self.connection.getresponse()
        return meaning(reply.status, reply.read().decode())

    def walk_away(self, route, body, key, after_first_byte):
        self.send(route, body, key)
        if after_first_byte:
            self.connection.getresponse().close()
        self.connection.close()


class Saboteur:
    """Harms the engines on a schedule that is counted in requests, so load cannot thin it."""

    def __init__(self, vllm, dice):
        self.vllm, self.dice = vllm, dice
        self.frozen = set()
        self.done = Counter()
        self.lock = threading.Lock()

    def before(self, number):
        if number % 25:
            return
        with self.lock, contextlib.suppress(OSError, http.client.HTTPException):
            grave = {700: "kill", 1400: "freeze", 2100: "terminate", 2800: "die"}
            kind = grave.get(number % 3300) or self.dice.choice(
                ["cut", "cut", "cut", "drop", "error", "end", "status", "close_idle"]
            )
            if engines := [e for e in self.vllm.engines() if e.pid not in self.frozen]:
                self.strike(self.dice.choice(engines), kind)
                self.done[kind] += 1

    def strike(self, engine, kind):
        if kind in ("kill", "terminate"):
            engine.kill(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
        elif kind == "close_idle":
            engine.close_idle()
        else:
            if kind == "freeze":
                self.frozen.add(engine.pid)
            engine.fault(kind, after=self.dice.randrange(8 if kind in ("die", "freeze") else 20))


def test_no_answer_is_lost_or_corrupted_and_every_counter_ends_at_zero(stoker, tmp_path):
    dice = random.Random(SEED)
    requests = [made_up_request(dice) for _ in range(REQUESTS)]
    walks_away = {number: dice.random() < 0.7 for number in dice.sample(range(REQUESTS), 300)}
    with FakeEngine(names=["chat"], answer_tokens=ANSWER_TOKENS) as calm:
        caller = Caller(calm.url)
        uncut = {request: caller.ask(*request) for request in set(requests)}
    assert not any("error" in answer for answer in uncut.values())

    vllm = FakeVllm(tmp_path / "vllm", answer_tokens=ANSWER_TOKENS, token_rate=500, record=0)
    spec = {
        "source": fake_weights(tmp_path / "weights"),
        "engine": vllm,
        "args": {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"},
        "replicas": REPLICAS,
        # Fewer seats than clients, so that faults meet a queue too.
        "max_concurrent": 14,
    }
    stoker.start(
        models={"chat": spec}, env={"STOKER_STALL_TIMEOUT": "2", "STOKER_STUCK_TIMEOUT": "4"}
    )
    stoker.wait(lambda: len(stoker.replicas("chat")) == REPLICAS)
    with Client(stoker.url, stoker.admin_key) as admin:
        keys = {name: admin.create_key(name).key for name in ("stays", "leaves")}
    caller, saboteur = Caller(stoker.url), Saboteur(vllm, dice)
    until(lambda: stoker.http.post(CHAT, content=requests[0][1]).status_code == 401)
    until(lambda: stoker.http.get("/v1/models", headers={"x-api-key": keys["leaves"]}).is_success)

    def client(number):
        saboteur.before(number)
        if number in walks_away:
            return caller.walk_away(*requests[number], keys["leaves"], walks_away[number])
        return caller.ask(*requests[number], keys["stays"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(client, range(REQUESTS)))

    print("Faults:", dict(saboteur.done))
    assert min(saboteur.done[kind] for kind in ("kill", "freeze", "terminate", "die")) >= 2
    assert saboteur.done["cut"] > 100
    wrong = [
        (request, answer, uncut[request])
        for request, answer in zip(requests, answers, strict=True)
        if answer is not None and answer != uncut[request]
    ]
    kinds = {re.sub(r"Question \d+", "", case[0][1]): case for case in wrong}
    assert not wrong, f"{len(wrong)} wrong, such as:\n" + "\n".join(map(str, kinds.values()))

    database = Database(Home(stoker.home).database)

    def stored(read):
        with database.read() as conn:
            return read(conn)

    def counters():
        (report,) = stored(routing.reports)
        counts = [count for load in report.models.values() for count in (load.running, load.queued)]
        counts += [load.in_flight for load in report.replicas.values()]
        return counts + [engine.state()["open"] for engine in vllm.engines()]

    def recovered():
        ready = {replica["pid"] for replica in stoker.replicas("chat")}
        alive = {engine.pid for engine in vllm.engines()}
        return len(ready) == REPLICAS and ready == alive and not ready & saboteur.frozen

    def metered():
        return next(row.requests for row in stored(usage.totals) if row.key == "stays")

    with contextlib.closing(database):
        stoker.wait(recovered, timeout=120)
        until(lambda: not any(counters()), what=counters)
        until(lambda: metered() == REQUESTS - len(walks_away), what=metered)
    assert stoker.stop() == 0
    assert stoker.processes() == []
    assert "Traceback" not in stoker.output
