"""Prefix routing by four gateways that share nothing, against a router that knows everything.

python -m benchmarks.routing_sim [--seed N] [--replicas 64 1000]
"""

import argparse
import gc
import heapq
import itertools
import math
import random
import sys
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from benchmarks.harness import report
from stoker.policy.affinity import Affinity
from stoker.policy.routing import Router

GATEWAYS = 4
MAX_CONCURRENT = 256
WARM_UP, END = 90.0, 330.0
BYTES_PER_TOKEN = 4
PREFILL_SECONDS, DECODE_SECONDS = 0.0001, 0.025


@dataclass(frozen=True)
class Workload:
    """Sizes are in tokens, and counts are per replica."""

    conversations_per_second: float = 1
    turns: float = 6
    think_seconds: float = 5
    prefixes: int = 20
    zipf: float = 1.0
    prefix: int = 1500
    question: int = 100
    answer: int = 160
    cache: int = 256_000


@dataclass(slots=True)
class Conversation:
    id: int
    start: float
    prefix: int
    prefix_tokens: int
    # The question's tokens, the answer's, the pause after it, and the gateway that it reaches.
    turns: list[tuple[int, int, float, int]]


def conversations(load: Workload, replicas: int, seed: int) -> list[Conversation]:
    rng = random.Random(seed)

    def size(median: int) -> int:
        return math.ceil(median * rng.lognormvariate(0, 0.7))

    sizes = [size(load.prefix) for _ in range(load.prefixes * replicas)]
    weights = list(itertools.accumulate((rank + 1) ** -load.zipf for rank in range(len(sizes))))
    made: list[Conversation] = []
    now = 0.0
    while (now := now + rng.expovariate(load.conversations_per_second * replicas)) < END:
        [prefix] = rng.choices(range(len(sizes)), cum_weights=weights)
        turns = []
        while not turns or rng.random() > 1 / load.turns:
            pause = rng.expovariate(1 / load.think_seconds)
            turns.append((size(load.question), size(load.answer), pause, rng.randrange(GATEWAYS)))
        made.append(Conversation(len(made), now, ~prefix, sizes[prefix], turns))
    return made


class Caches:
    """Every replica's cache. As in vLLM, the end of the least recently used text goes first.

    An entry is a shared prefix (a negative id), or what one conversation has added to it.
    """

    def __init__(self, replicas: int, capacity: int) -> None:
        self.entries: list[OrderedDict[int, int]] = [OrderedDict() for _ in range(replicas)]
        self.free = [capacity] * replicas
        self.holders: defaultdict[int, set[int]] = defaultdict(set)

    def serve(self, replica: int, talk: Conversation, own_tokens: int) -> int:
        """Store a turn, and return how many of its tokens were there already."""
        entries = self.entries[replica]
        cached = entries.pop(talk.id, 0) + entries.pop(talk.prefix, 0)
        entries[talk.id], entries[talk.prefix] = own_tokens, talk.prefix_tokens
        self.holders[talk.prefix].add(replica)
        free = self.free[replica] + cached - own_tokens - talk.prefix_tokens
        while free < 0:
            oldest = next(iter(entries))
            taken = min(entries[oldest], -free)
            entries[oldest] -= taken
            free += taken
            if not entries[oldest]:
                del entries[oldest]
                if oldest < 0:
                    self.holders[oldest].discard(replica)
        self.free[replica] = free
        return cached


class RoundRobin:
    name = "round robin"

    def __init__(self, replicas: int, caches: Caches) -> None:
        self.replicas, self.caches = replicas, caches
        self.order = itertools.cycle(range(replicas))

    def begin(self, talk: Conversation, turn: int) -> int:
        return next(self.order)

    def end(self, talk: Conversation, turn: int, replica: int) -> None:
        pass


class AllKnowing(RoundRobin):
    """Sees every cache and load, and knows which conversations will go on.

    A conversation never moves. A new one goes to the emptiest replica that has its prefix, if
    that one has under 1.25 of the mean of live conversations, and else to the emptiest of all.
    """

    name = "all-knowing"

    def __init__(self, replicas: int, caches: Caches) -> None:
        super().__init__(replicas, caches)
        self.live = [0] * replicas
        self.homes: dict[int, int] = {}

    def begin(self, talk: Conversation, turn: int) -> int:
        if turn == 0:
            live = self.live
            home = min(self.caches.holders[talk.prefix], key=live.__getitem__, default=None)
            if home is None or live[home] > 1.25 * len(self.homes) / self.replicas:
                home = live.index(min(live))
            self.homes[talk.id] = home
            live[home] += 1
        return self.homes[talk.id]

    def end(self, talk: Conversation, turn: int, replica: int) -> None:
        if turn == len(talk.turns) - 1:
            self.live[self.homes.pop(talk.id)] -= 1


@dataclass(slots=True, eq=False)
class Target:
    id: str
    index: int
    in_flight: int = 0


def message(role: bytes, tag: int, tokens: int) -> bytes:
    text = b"%d %s" % (tag, b"." * (tokens * BYTES_PER_TOKEN))
    return b'{"role":"%s","content":"%s"}' % (role, text)


class Stoker(RoundRobin):
    """The real router on real JSON. Each gateway sees only the requests that it relays."""

    name = "Stoker"

    def __init__(self, replicas: int, caches: Caches) -> None:
        self.targets = [[Target(f"r{n}", n) for n in range(replicas)] for _ in range(GATEWAYS)]
        self.routers = [Router[Target]() for _ in range(GATEWAYS)]
        for router, targets in zip(self.routers, self.targets, strict=True):
            router.update(targets)
        self.in_flight = [0] * GATEWAYS
        self.history: dict[int, bytes] = {}

    def begin(self, talk: Conversation, turn: int) -> int:
        question, answer, _, gateway = talk.turns[turn]
        before = self.history.pop(talk.id, None)
        before = before or message(b"system", talk.prefix, talk.prefix_tokens)
        asked = message(b"user", talk.id, question)
        if turn + 1 < len(talk.turns):
            self.history[talk.id] = b",".join((before, asked, message(b"assistant", turn, answer)))
        affinity = Affinity(b"[%s,%s]" % (before, asked))
        target = self.routers[gateway].choose(affinity, self.in_flight[gateway], MAX_CONCURRENT)
        assert target is not None
        target.in_flight += 1
        self.in_flight[gateway] += 1
        return target.index

    def end(self, talk: Conversation, turn: int, replica: int) -> None:
        gateway = talk.turns[turn][3]
        self.targets[gateway][replica].in_flight -= 1
        self.in_flight[gateway] -= 1


@dataclass(frozen=True)
class Result:
    hit_rate: float
    # The busiest replica's requests in flight, averaged over time, as a multiple of the mean.
    peak_load: float
    requests: int


def simulate(
    policy: type[RoundRobin], talks: list[Conversation], replicas: int, cache: int
) -> Result:
    caches = Caches(replicas, cache)
    router = policy(replicas, caches)
    busy = [0.0] * replicas
    hits = tokens = requests = 0
    # When, which conversation and turn, its tokens so far, and the replica if this is the end.
    events = [(talks[0].start, 0, 0, 0, -1)]
    while events and events[0][0] < END:
        now, number, turn, own, replica = heapq.heappop(events)
        talk = talks[number]
        question, answer, pause, _ = talk.turns[turn]
        if replica >= 0:
            router.end(talk, turn, replica)
            if turn + 1 < len(talk.turns):
                heapq.heappush(events, (now + pause, number, turn + 1, own, -1))
            continue
        if turn == 0 and number + 1 < len(talks):
            heapq.heappush(events, (talks[number + 1].start, number + 1, 0, 0, -1))
        replica = router.begin(talk, turn)
        prompt = talk.prefix_tokens + own + question
        own += question + answer
        cached = caches.serve(replica, talk, own)
        seconds = (prompt - cached) * PREFILL_SECONDS + answer * DECODE_SECONDS
        heapq.heappush(events, (now + seconds, number, turn, own, replica))
        if now >= WARM_UP:
            busy[replica] += seconds
            hits, tokens, requests = hits + cached, tokens + prompt, requests + 1
    return Result(hits / tokens, max(busy) * replicas / sum(busy), requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replicas", type=int, nargs="+", default=[64, 1000])
    parser.add_argument("--rate", type=float, default=1, help="conversations/s per replica")
    parser.add_argument("--cache", type=int, default=256_000, help="tokens per replica")
    parser.add_argument("--zipf", type=float, default=1)
    options = parser.parse_args()
    load = Workload(conversations_per_second=options.rate, cache=options.cache, zipf=options.zipf)
    rows, targets = {}, []
    for replicas in options.replicas:
        talks = conversations(load, replicas, options.seed)
        gc.freeze()
        results = {
            policy: simulate(policy, talks, replicas, load.cache)
            for policy in (AllKnowing, Stoker, RoundRobin)
        }
        best, ours = results[AllKnowing].hit_rate, results[Stoker]
        for policy, result in results.items():
            rows[f"{policy.name}, {replicas:,} replicas"] = {
                "requests": result.requests,
                "hit rate": result.hit_rate,
                "of all-knowing": result.hit_rate / best,
                "busiest / mean": result.peak_load,
            }
        targets += [
            report.target(f"the hit ratio at {replicas}", ours.hit_rate / best, at_least=0.95),
            report.target(f"the busiest replica of {replicas}", ours.peak_load, at_most=1.25),
        ]
    report.table(rows)
    if len(sys.argv) == 1:
        report.save("routing_sim", {"routers": rows, "targets": targets})


if __name__ == "__main__":
    main()
