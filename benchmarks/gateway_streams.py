"""A gateway's memory with 5,000 streams open."""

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=5_000)
    options = parser.parse_args()
    streams = options.streams
    peers.install("vllm-router")
    isolate()
    cores = split_cores()
    held = {}
    with tempfile.TemporaryDirectory() as folder, instant_engines(2, TOKEN_RATE) as engines:
        with stoker(engines, Path(folder, "home"), cores=cores, max_concurrent=streams) as server:
            held["stoker"] = uvloop.run(hold_streams(server, streams))
        with peers.router("vllm-router", "cache_aware", engines, cores=cores) as server:
            held["vllm-router"] = uvloop.run(hold_streams(server, streams))
    report.table(held)
    ours = held["stoker"]
    targets = [
        report.target("streams open at once", ours["streams open at once"], at_least=streams),
        report.target("peak MB with them", ours["peak MB"], at_most=400),
    ]
    if options == parser.parse_args([]):
        report.save("gateway_streams", {"streams": held, "targets": targets})


if __name__ == "__main__":
    main()
