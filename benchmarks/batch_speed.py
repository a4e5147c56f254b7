"""A batch on Stoker beside `vllm run-batch`, with the same flags and start-up left out."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import batches, report
from benchmarks.harness.processes import running
from tests.batch.support import jsonl, line
from tests.support import real
from tests.support.fake_engine.language import WORDS
from tests.support.server import MARKER, Stoker

# The cache holds about ten of the documents.
DOCUMENTS, QUESTIONS, DOCUMENT_WORDS = 24, 4, 400
CACHE = {"num-gpu-blocks-override": 48, "block-size": 128}


def workloads(seed):
    chance = random.Random(seed)

    def words(count):
        return " ".join(chance.choices(WORDS, k=count))

    documents = [words(DOCUMENT_WORDS) for _ in range(DOCUMENTS)]
    questions = [f"{text}\nQuestion: {words(8)}?" for text in documents for _ in range(QUESTIONS)]
    chance.shuffle(questions)
    unrelated = [words(20) for _ in range(128)]
    return {
        name: [line(n, text, max_tokens=length, ignore_eos=True) for n, text in enumerate(texts)]
        for name, texts, length in [("documents", questions, 16), ("unrelated", unrelated, 32)]
    }


def run_batch(engine, path):
    """Seconds from when it begins to read its input until it has written its output."""
    command, env, cores = engine
    output = path.with_suffix(".out")
    with running([*command, "-i", path, "-o", output], cores, env) as process:

        def said(text):
            process.log.seek(0)
            return text in process.log.read()

        process.wait_for(lambda: said(b"Reading batch from"), every=0.01)
        began = time.monotonic()
        while not said(b"Writing outputs"):
            if process.poll() is not None:
                raise RuntimeError(process.said())
            time.sleep(0.05)
        seconds = time.monotonic() - began
        process.wait(60)
    if output.read_bytes().count(b'"status_code":200') != path.read_bytes().count(b"\n"):
        raise RuntimeError(f"Rows failed: {output.read_text()[:1000]}")
    return seconds


def as_run_batch(process):
    """The command, environment and cores of Stoker's engine, for `vllm run-batch`."""
    command, env = process.cmdline(), process.environ()
    at = command.index("serve")
    command[at : at + 1] = ["run-batch", "--model"]
    at = command.index("--uds")
    del command[at : at + 2]
    del env[MARKER]
    return command, env, process.cpu_affinity()


def compare(server, engine, path, stoker_first):
    """Stoker's engine stays up, and idle, while `run-batch` has its turn."""
    theirs = None if stoker_first else run_batch(engine, path)
    batch, ours = batches.run(server.openai(), path)
    theirs = theirs or run_batch(engine, path)
    cached = batch.usage.input_tokens_details.cached_tokens / batch.usage.input_tokens
    return {"Stoker s": ours, "run-batch s": theirs, "speed-up": theirs / ours, "cached": cached}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    turns, rounds = range(parser.parse_args().rounds), {}
    with tempfile.TemporaryDirectory() as name, Stoker(Path(name, "home")) as server:
        server.start(models={"model": real.quick(args=CACHE)}, timeout=900)
        engine = as_run_batch(psutil.Process(server.replicas("model")[0]["pid"]))
        for turn in turns:
            for kind, rows in workloads(turn).items():
                (path := Path(name, f"{kind}-{turn}.jsonl")).write_bytes(jsonl(rows))
                rounds.setdefault(kind, []).append(compare(server, engine, path, turn % 2))
    results = {
        kind: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for kind, runs in rounds.items()
    }
    report.table(results)
    targets = [
        report.target(f"speed-up on {kind}", results[kind]["speed-up"], at_least=least)
        for kind, least in [("documents", 1.5), ("unrelated", 0.97)]
    ]
    report.save("batch_speed", results | {"rounds": rounds, "targets": targets})


if __name__ == "__main__":
    main()
