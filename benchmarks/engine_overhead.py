"""What Stoker adds to `vllm serve`: start-up time, throughput, memory and time to restart.

Bare vLLM gets the command line, environment and cores that Stoker gave its own engine, and the two
take turns. A real start varies by more than Stoker's share of it, so the starts are timed again
with the fake engine, which always takes the same time.
"""

import argparse
import compileall
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.harness import report
from benchmarks.harness.processes import Server, answers, resident_mb, running, tree
from tests.support import real
from tests.support.fake_engine import FakeVllm, fake_weights
from tests.support.server import MARKER, Stoker
from tests.support.waiting import free_port

STREAMS, TOKENS = 32, 96


def first_answer(server, alive, began):
    """Seconds from `began` until a request succeeds."""
    port = int(server.url.rpartition(":")[2])
    while not (listening(port) and answers(server)):
        if not alive():
            raise RuntimeError("The server ended before it answered.")
        time.sleep(0.02)
    return time.monotonic() - began


def listening(port):
    # An HTTP client for each look would take a good part of a core from the engine.
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def throughput(server):
    """Tokens a second over many streams at once."""

    def stream(number):
        body = {
            "model": "model",
            "messages": [{"role": "user", "content": f"Write story number {number}."}],
            "max_tokens": TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        reply = http.post("/v1/chat/completions", json=body).raise_for_status()
        if '"finish_reason":"length"' not in reply.text:
            raise RuntimeError(f"A stream did not finish: {reply.text[-400:]}")

    headers = {"Authorization": f"Bearer {server.key}"}
    http = httpx.Client(base_url=server.url, headers=headers, timeout=600)
    with http, ThreadPoolExecutor(STREAMS) as pool:
        began = time.monotonic()
        list(pool.map(stream, range(STREAMS)))
        return STREAMS * TOKENS / (time.monotonic() - began)


class Comparison:
    def __init__(self, home, spec):
        self.stoker, self.models = Stoker(home), {"model": spec}
        self.figures = {"stoker": defaultdict(list), "bare": defaultdict(list)}

    def serve(self):
        """Start Stoker. Returns it, and the seconds until its first answer."""
        port, began = free_port(), time.monotonic()
        self.stoker.launch("--port", port, models=self.models)
        server = Server(f"http://127.0.0.1:{port}", self.stoker.process.pid)
        return server, first_answer(server, lambda: self.stoker.process.poll() is None, began)

    def engine(self):
        address = (self.stoker.home / "address").read_text().strip()
        status = httpx.get(f"{address}/admin/v1/models", headers=self.stoker.admin_header).json()
        return psutil.Process(status["models"][0]["replicas"][0]["pid"])

    def warm_up(self):
        """Fill every cache, and note how Stoker starts the engine."""
        self.serve()
        engine = self.engine()
        self.command, self.cores = engine.cmdline(), engine.cpu_affinity()
        for flag in ("--uds", "--middleware"):
            if flag in self.command:
                at = self.command.index(flag)
                del self.command[at : at + 2]
        self.env = engine.environ()
        del self.env[MARKER]
        self.stoker.stop()

    def run_bare(self):
        port, began = free_port(), time.monotonic()
        command = [*self.command, "--host", "127.0.0.1", "--port", port]
        server = Server(f"http://127.0.0.1:{port}", key=self.env.get("VLLM_API_KEY", "none"))
        figures = self.figures["bare"]
        with running(command, self.cores, self.env) as process:
            figures["start s"].append(first_answer(server, lambda: process.poll() is None, began))
            figures["tokens/s"].append(throughput(server))

    def run_stoker(self):
        server, seconds = self.serve()
        figures = self.figures["stoker"]
        figures["start s"].append(seconds)
        figures["tokens/s"].append(throughput(server))
        engine = self.engine()
        own = set(self.stoker.processes()) - set(tree(engine.pid))
        figures["idle MB"].append(resident_mb(own))
        self.stoker.stop(signal.SIGKILL)
        figures["restart s"].append(self.serve()[1])
        if self.engine() != engine:
            raise RuntimeError("The restart did not adopt the engine.")
        self.stoker.stop()

    def run(self, rounds):
        with self.stoker:
            self.warm_up()
            for turn in range(rounds):
                for side in [self.run_bare, self.run_stoker][:: -1 if turn % 2 else 1]:
                    side()
        medians = {
            side: {figure: statistics.median(values) for figure, values in figures.items()}
            for side, figures in self.figures.items()
        }
        report.table(medians)
        return {"medians": medians, "rounds": self.figures}


def help_seconds():
    def once():
        began = time.monotonic()
        command = [Path(sys.executable).with_name("stoker"), "--help"]
        subprocess.run(command, check=True, capture_output=True)
        return time.monotonic() - began

    return statistics.median(once() for _ in range(9))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only the fake engine")
    options = parser.parse_args()
    # pip does this when it installs, but not for a checkout under PYTHONDONTWRITEBYTECODE.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    results = {"help s": help_seconds()}
    targets = [report.target("seconds for `stoker --help`", results["help s"], at_most=0.3)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fake = FakeVllm(folder / "environment", start_delay=2, token_rate=100)
        specs = {"fake": {"source": fake_weights(folder / "weights"), "engine": fake}}
        if not options.quick:
            specs["vLLM"] = real.quick()
        for engine, spec in specs.items():
            results[engine] = Comparison(folder / engine, spec).run(options.rounds)
            ours, bare = results[engine]["medians"].values()
            later = ours["start s"] - bare["start s"]
            targets.append(report.target(f"start after bare {engine}, s", later, at_most=1))
    targets += [
        report.target("idle MB", ours["idle MB"], at_most=200),
        report.target("restart after kill -9, s", ours["restart s"], at_most=3),
    ]
    if not options.quick:
        share = ours["tokens/s"] / bare["tokens/s"]
        targets.append(report.target("throughput over bare vLLM's", share, at_least=0.97))
        report.save("engine_overhead", results | {"targets": targets})


if __name__ == "__main__":
    main()
