"""What a batch costs people who share its engine, and what they cost the batch."""

import argparse
import itertools
import random
import re
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.harness import batches, report
from tests.batch.support import CHAT, ended, jsonl, line
from tests.support import real
from tests.support.fake_engine.language import WORDS
from tests.support.server import Stoker

chance = random.Random(1)


def words(count):
    return " ".join(chance.choices(WORDS, k=count))


def first_token(http):
    """Seconds until a short question's answer begins. All eight tokens are read."""
    body = line(0, words(20), ignore_eos=True, stream=True)["body"]
    began, first = time.monotonic(), None
    with http.stream("POST", CHAT, json=body) as reply:
        for event in reply.raise_for_status().iter_lines():
            if first is None and '"delta"' in event and '"role"' not in event:
                first = time.monotonic() - began
    return first


def people(http, seconds, gap):
    """One person, who asks again a random while after each answer."""
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        times.append(first_token(http))
        time.sleep(chance.uniform(0, 2 * gap))
    return times


class Engine:
    """Rows end in waves, so speed is read from the engine's own count of generated tokens."""

    def __init__(self, pid):
        process = psutil.Process(pid)
        socket = next(b for a, b in itertools.pairwise(process.cmdline()) if a == "--uds")
        self.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=socket), base_url="http://engine"
        )

    def generated(self):
        metrics = self.http.get("/metrics").raise_for_status().text
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", metrics, re.M)[1])


def measure(server, engine, path, seconds):
    client = server.openai()
    rows = (
        line(n, words(20), max_tokens=chance.randrange(32, 96), ignore_eos=True)
        for n in range(5000)
    )
    path.write_bytes(jsonl(rows))
    batch = batches.submit(client, path)
    server.wait(lambda: client.batches.retrieve(batch.id).request_counts.completed, 300)

    began, before = time.monotonic(), engine.generated()
    time.sleep(seconds / 2)
    alone = (engine.generated() - before) / (time.monotonic() - began)
    began, before = time.monotonic(), engine.generated()
    times = people(server.admin, seconds, gap=1)
    shared = (engine.generated() - before - 8 * len(times)) / (time.monotonic() - began)

    ended(client, client.batches.cancel(batch.id))
    return {"alone tokens/s": alone, "shared tokens/s": shared, "kept": shared / alone} | waits(
        times
    )


def waits(times):
    p50, p95 = (1000 * report.percentile(times, share) for share in (0.5, 0.95))
    return {"questions": len(times), "p50 ms": p50, "p95 ms": p95}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=32)
    parser.add_argument("--slots", type=int, nargs="+", default=[256, 24, 8])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Stoker(Path(name, "home")) as server:
        server.start(models={"model": real.quick()}, timeout=900)
        engine = Engine(server.replicas("model")[0]["pid"])
        idle = waits(people(server.admin, options.seconds / 3, gap=0.05)[2:])
        results = {}
        for slots in options.slots:
            server.run("apply", "-f", server.config({"model": real.quick(max_concurrent=slots)}))
            figures = measure(server, engine, Path(name, "input.jsonl"), options.seconds)
            figures["over idle"] = figures["p95 ms"] / idle["p95 ms"]
            results[f"max_concurrent {slots}"] = figures
    report.table(results | {"idle": idle})
    targets = []
    for setting, figures in results.items():
        targets.append(report.target(f"p95 over idle, {setting}", figures["over idle"], at_most=3))
        targets.append(report.target(f"speed kept, {setting}", figures["kept"], at_least=0.8))
    report.save("batch_sharing", results | {"idle": idle, "targets": targets})


if __name__ == "__main__":
    main()
