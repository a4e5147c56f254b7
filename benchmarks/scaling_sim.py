"""A bursty day with 60 s starts: the real scaler against one with Ray Serve's default delays."""

import argparse
import math
import random
import sys
from collections import Counter, deque

from benchmarks.harness import report
from stoker.policy.scaling import Scaler
from stoker.spec.model import Replicas
from stoker.spec.table import ModelLoad

DAY = 86_400
START, DRAIN = 60, 30
# A replica runs this many requests at once. The rest wait.
SLOTS = 32
BOUNDS = Replicas(min=1, max=40, target=16)


def traffic(seed, peak=8.0, bursts=48):
    """For each second, how long each request that arrives in it will run.

    The rate swings between `peak` a second at noon and a tenth of it at night. Bursts of 2 to 6
    times that come at random, build up over at most two minutes, and last 1 to 20.
    """
    rng = random.Random(seed)
    rates = [peak * (0.55 - 0.45 * math.cos(2 * math.pi * now / DAY)) for now in range(DAY)]
    surge = [1.0] * DAY
    for _ in range(bursts):
        start, length = rng.randrange(DAY), int(60 * 20 ** rng.random())
        height, ramp = rng.uniform(1, 5), rng.uniform(1, 120)
        for now in range(start, min(DAY, start + length)):
            surge[now] += height * min(1, (now - start) / ramp)
    seconds = []
    for rate, factor in zip(rates, surge, strict=True):
        arrivals, clock = [], 0.0
        while (clock := clock + rng.expovariate(rate * factor)) < 1:
            arrivals.append(math.ceil(8 * rng.lognormvariate(0, 0.7)))
        seconds.append(arrivals)
    return seconds


class Delayed:
    """Ongoing requests over target, once that has differed from the count for 30 s or 600 s.

    Ray Serve also averages ongoing requests over `look_back` seconds.
    """

    def __init__(self, look_back):
        self.samples = deque(maxlen=look_back)
        self.count, self.streak = BOUNDS.min, 0

    def wanted(self, load, bounds, ready, now):
        self.samples.append(load.running + load.queued)
        need = math.ceil(sum(self.samples) / len(self.samples) / bounds.target)
        need = min(bounds.max, max(bounds.min, need))
        if need > self.count:
            self.streak = max(self.streak, 0) + 1
        else:
            self.streak = min(self.streak, 0) - 1 if need < self.count else 0
        if self.streak > 30 or self.streak < -600:
            self.count, self.streak = need, 0
        return self.count


def simulate(scaler, seconds):
    """Replicas are paid for from the start of their launch to the end of their drain."""
    ready, starting, queue = BOUNDS.min, deque(), deque()
    ends, waits = Counter(), Counter()
    running = paid = starts = requests = 0
    for now, arrivals in enumerate(seconds):
        while starting and starting[0] <= now:
            starting.popleft()
            ready += 1
        running -= ends.pop(now, 0)
        requests += len(arrivals)
        queue.extend((now, length) for length in arrivals)
        while queue and running < ready * SLOTS:
            arrived, length = queue.popleft()
            waits[now - arrived] += 1
            ends[now + length] += 1
            running += 1
        load = ModelLoad(running=running, queued=len(queue), requests=requests)
        change = scaler.wanted(load, BOUNDS, ready, now) - ready - len(starting)
        starting.extend([now + START] * change)
        starts += max(0, change)
        for _ in range(-change):
            if starting:
                starting.pop()
            else:
                ready -= 1
                paid += DRAIN
        paid += ready + len(starting)
    waits.update(len(seconds) - arrived for arrived, _ in queue)
    return {
        "replica-hours": paid / 3600,
        "p99 wait s": report.percentile(list(waits.elements()), 0.99),
        "waited %": 100 * (1 - waits[0] / requests),
        "starts": starts,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--peak", type=float, default=8, help="requests a second at noon")
    parser.add_argument("--bursts", type=int, default=48)
    options = parser.parse_args()
    rows, hours, waits = {}, [], []
    for seed in options.seeds:
        seconds = traffic(seed, options.peak, options.bursts)
        ours = rows[f"day {seed}, Stoker"] = simulate(Scaler(BOUNDS.min, 0), seconds)
        for name, look_back in ("delays", 1), ("delays, 30 s average", 30):
            theirs = rows[f"day {seed}, {name}"] = simulate(Delayed(look_back), seconds)
            hours.append(ours["replica-hours"] / theirs["replica-hours"])
            waits.append(ours["p99 wait s"] - theirs["p99 wait s"])
    report.table(rows)
    targets = [
        report.target("the worst ratio of replica-hours", max(hours), at_most=0.999),
        report.target("the worst difference in p99 wait", max(waits), at_most=0),
    ]
    if len(sys.argv) == 1:
        report.save("scaling_sim", {"days": rows, "targets": targets})


if __name__ == "__main__":
    main()
