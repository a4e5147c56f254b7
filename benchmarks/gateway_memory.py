"""A gateway's memory over a million requests, each with a prompt that it has not seen."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import load, report
from benchmarks.harness.gateway import stoker
from benchmarks.harness.instant_engine import instant_engines
from benchmarks.harness.processes import resident_mb, split_cores, tree


def serve_many(server, requests):
    """Memory after each tenth of the requests."""
    processes, chats, sizes = tree(server.pid), load.Chats(prompts=4096), []
    for _ in range(10):
        load.run(server, chats, 64, requests=requests // 10)
        sizes.append(resident_mb(processes))
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    options = parser.parse_args()
    cores = split_cores()
    with (
        tempfile.TemporaryDirectory() as folder,
        instant_engines() as engines,
        stoker(engines, Path(folder, "home"), cores=cores) as server,
    ):
        sizes = serve_many(server, options.requests)
    step = options.requests // 10
    report.table({f"{step * n:,} requests": {"MB": size} for n, size in enumerate(sizes, 1)})
    targets = [report.target("last MB over first", sizes[-1] / sizes[0], at_most=1.05)]
    if options == parser.parse_args([]):
        report.save("gateway_memory", {"mb_by_tenth": sizes, "targets": targets})


if __name__ == "__main__":
    main()
