"""A gateway's memory: with 5,000 streams open, and over a million requests."""

import argparse
import asyncio
import tempfile
from pathlib import Path

import uvloop

from benchmarks.harness import load, peers, report
from benchmarks.harness.gateway import stoker
from benchmarks.harness.instant_engine import instant_engines
from benchmarks.harness.processes import isolate, resident_mb, split_cores, tree

# Slow enough for one core to make and read the tokens of every stream.
TOKEN_RATE = 4
STREAM_TOKENS = 120


async def hold_streams(server, streams):
    processes, tally = tree(server.pid), load.Tally()
    idle = peak = resident_mb(processes)
    chats = load.Chats(stream_tokens=STREAM_TOKENS)
    work = asyncio.create_task(load.offer(server, chats, streams, tally, requests=streams, ramp=5))
    most_open = 0
    while not work.done():
        await asyncio.wait([work], timeout=0.25)
        peak, most_open = max(peak, resident_mb(processes)), max(most_open, tally.open)
    work.result()
    return {"streams open at once": most_open, "idle MB": idle, "peak MB": peak}


def serve_many(server, requests):
    """Memory after each tenth of the requests."""
    processes, chats, sizes = tree(server.pid), load.Chats(prompts=4096), []
    for _ in range(10):
        load.run(server, chats, 64, requests=requests // 10)
        sizes.append(resident_mb(processes))
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=5_000)
    parser.add_argument("--requests", type=int, default=1_000_000)
    options = parser.parse_args()
    peers.install("vllm-router")
    isolate()
    cores = split_cores()
    held = {}
    with tempfile.TemporaryDirectory() as folder, instant_engines(2, TOKEN_RATE) as engines:
        with peers.router("vllm-router", "cache_aware", engines, cores=cores) as server:
            held["vllm-router"] = uvloop.run(hold_streams(server, options.streams))
        home = Path(folder)
        with stoker(engines, home / "a", cores=cores, max_concurrent=options.streams) as server:
            held["stoker"] = uvloop.run(hold_streams(server, options.streams))
        report.table(held)
        with stoker(engines, home / "b", cores=cores) as server:
            sizes = serve_many(server, options.requests)
    step = options.requests // 10
    report.table({f"{step * n:,} requests": {"MB": size} for n, size in enumerate(sizes, 1)})
    targets = [
        report.target(
            "streams open at once", held["stoker"]["streams open at once"], at_least=5000
        ),
        report.target("peak MB with them", held["stoker"]["peak MB"], at_most=400),
        report.target("last MB over first", sizes[-1] / sizes[0], at_most=1.05),
    ]
    if options == parser.parse_args([]):
        report.save("gateway_memory", {"streams": held, "mb_by_tenth": sizes, "targets": targets})


if __name__ == "__main__":
    main()
