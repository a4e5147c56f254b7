"""Seconds until a model at zero replicas answers: from cold, and from the warm tier."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import report
from tests.support import real
from tests.support.models import Model
from tests.support.server import Stoker


def answer_seconds(model):
    began = time.monotonic()
    model.ask(max_tokens=1)
    return time.monotonic() - began


def wake_from(model, states):
    model.wait(lambda: model.states == states, 120)
    time.sleep(1)
    return answer_seconds(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold", type=int, default=3, help="cold starts to time")
    parser.add_argument("--warm", type=int, default=10, help="wakes to time")
    options = parser.parse_args()
    bounds = {"min": 0, "max": 1, "idle": 1}
    with tempfile.TemporaryDirectory() as folder, Stoker(Path(folder, "home")) as server:
        model = Model(server.start(), "model", Path(folder, "unused"))
        server.admin.timeout = 900
        model.put(**real.quick(replicas=bounds)).settle(900)
        cold = [wake_from(model, []) for _ in range(options.cold - 1)]
        model.wait(lambda: not model.states, 120)
        model.deploy(**real.quick(replicas={**bounds, "warm": 600}))
        cold.append(wake_from(model, []))
        running = [answer_seconds(model) for _ in range(options.warm)]
        warm = [wake_from(model, ["warm"]) for _ in range(options.warm)]
    rows = {
        name: {"median s": statistics.median(times), "least s": min(times), "most s": max(times)}
        for name, times in {"cold": cold, "warm": warm, "running": running}.items()
    }
    report.table(rows)
    share = rows["warm"]["median s"] / rows["cold"]["median s"]
    targets = [
        report.target("a warm wake over a cold start", share, at_most=round(1 / 30, 4)),
        report.target("the slowest warm wake, s", max(warm), at_most=1),
    ]
    report.save("warm_wake", rows | {"targets": targets})


if __name__ == "__main__":
    main()
