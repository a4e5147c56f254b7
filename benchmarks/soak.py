"""Half an hour on real vLLM, with chat, batches, changes of release and killed engines.

Each of three rounds has all of those. After each, the server is left to rest and is measured, so
that what it failed to give back shows as growth from one round to the next.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.harness import report
from benchmarks.harness.processes import resident_mb, tree
from tests.batch.support import CHAT, ended, ids, line, lines_of, submit
from tests.support import real
from tests.support.fake_engine.language import WORDS
from tests.support.server import Stoker
from tests.support.waiting import until

REPLICAS, PEOPLE, ROWS = 2, 3, 16
UPGRADE = ["upgrade", "model", "--engine", real.ENGINE]
CHANGES = {"upgrade": UPGRADE, "rollback": ["rollback", "model"], "upgrade again": UPGRADE}
# Long enough for idle connections to be closed.
REST = 30


def question(chance):
    return f"Write about {' '.join(chance.choices(WORDS, k=5))}."


def counted(usage):
    return Counter(
        requests=1,
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
    )


def usage_of(reply, streamed):
    """Raises unless the answer came whole."""
    if reply.status_code != 200:
        raise RuntimeError(f"{reply.status_code} {reply.text}")
    if not streamed:
        return reply.json()["usage"]
    *events, last = (text[6:] for text in reply.text.split("\n") if text.startswith("data: "))
    chunks = [json.loads(event) for event in events]
    if last != "[DONE]" or len({chunk.get("id") for chunk in chunks}) != 1:
        raise RuntimeError(f"A broken stream: {reply.text[-400:]}")
    return chunks[-1]["usage"]


def open_files(processes):
    """By kind, so that a difference between rounds can be told apart from a leak."""
    kinds = Counter()
    for process in processes:
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                kinds[re.sub(r":\[\d+\]$", "", link.readlink().name)] += 1
    return kinds


class Round:
    def __init__(self, server, key, seed):
        self.server, self.key, self.chance = server, key, random.Random(seed)
        self.over = threading.Event()
        self.failures, self.kills = [], 0

    def chat(self, chance):
        used, headers = Counter(), {"Authorization": f"Bearer {self.key}"}
        with httpx.Client(base_url=self.server.url, headers=headers, timeout=600) as http:
            while not self.over.wait(chance.uniform(0, 2)):
                length, streamed = chance.randrange(4, 32), chance.random() < 0.6
                body = line(0, question(chance), max_tokens=length, ignore_eos=True)["body"]
                if streamed:
                    body |= {"stream": True, "stream_options": {"include_usage": True}}
                try:
                    usage = usage_of(http.post(CHAT, json=body), streamed)
                    used += counted(usage)
                    if usage["completion_tokens"] != length:
                        raise RuntimeError(f"{length} tokens were asked for: {usage}")
                except Exception as error:
                    self.failures.append(repr(error))
        return used

    def batches(self, chance):
        used = Counter()
        with self.server.openai(self.key) as client:
            while not self.over.wait(chance.uniform(0, 10)):
                rows = [line(number, question(chance)) for number in range(ROWS)]
                batch = ended(client, submit(client, rows), timeout=600)
                results = lines_of(client, batch.output_file_id) if batch.output_file_id else []
                if ids(results) != ids(rows):
                    self.failures.append(f"A batch lacks results: {batch}")
                for result in results:
                    used += counted(result["response"]["body"]["usage"])
        return used

    def whole(self):
        def replicas():
            found = self.server.model("model")["replicas"]
            return [r["state"] for r in found] == ["ready"] * REPLICAS and found

        return until(replicas, 600, "every replica", every=1)

    def kill(self):
        victim = self.chance.choice(self.whole())
        psutil.Process(victim["pid"]).kill()
        self.kills += 1
        self.server.wait(lambda: victim["id"] not in [r["id"] for r in self.whole()], 600)

    def run(self, change, seconds):
        """What its clients counted, as chat and as batch rows."""
        end = time.monotonic() + seconds - REST
        with ThreadPoolExecutor(PEOPLE + 1) as pool:
            jobs = [self.batches, *[self.chat] * PEOPLE]
            clients = [pool.submit(job, random.Random(self.chance.random())) for job in jobs]
            try:
                time.sleep(10)
                self.kill()
                result = self.server.run(*change, check=False, timeout=1200)
                if result.returncode:
                    self.failures.append(result.stdout + result.stderr)
                while end - time.monotonic() > 60:
                    self.kill()
                    time.sleep(self.chance.uniform(0, 15))
                time.sleep(max(0, end - time.monotonic()))
            finally:
                self.over.set()
        rows, *people = (client.result() for client in clients)
        return sum(people, Counter()), rows

    def at_rest(self):
        time.sleep(REST)
        engines = [psutil.Process(replica["pid"]) for replica in self.whole()]
        own = [psutil.Process(self.server.process.pid), *(engine.parent() for engine in engines)]
        expected = {*own, *(process for engine in engines for process in tree(engine.pid))}
        files = open_files(own)
        print(dict(files), file=sys.stderr)
        return {
            "MB": resident_mb(own),
            "open files": files.total(),
            "strays": len(set(self.server.processes()) - expected),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = parser.parse_args().minutes * 60 / len(CHANGES)
    rounds, used = {}, Counter()
    with tempfile.TemporaryDirectory() as name, Stoker(Path(name, "home")) as server:
        spec = real.quick(engine=real.OLD_ENGINE, replicas=REPLICAS)
        server.start(models={"model": spec}, timeout=900)
        key = json.loads(server.run("keys", "create", "soak", "--json").stdout)["key"]
        for seed, (title, change) in enumerate(CHANGES.items()):
            began, this = time.monotonic(), Round(server, key, seed)
            chat, rows = this.run(change, seconds)
            used += chat + rows
            rounds[title] = {
                "chat": chat["requests"],
                "batch rows": rows["requests"],
                "kills": this.kills,
                "failures": len(this.failures),
                **this.at_rest(),
                "minutes": (time.monotonic() - began) / 60,
            }
            print(title, rounds[title], *this.failures[:10], sep="\n", file=sys.stderr)
        ledger = server.admin.get("/admin/v1/usage").json()["usage"]
        metered = {what: sum(row[what] for row in ledger) for what in used}
        server.stop()
        with contextlib.suppress(AssertionError):
            until(lambda: not server.processes(), 10)
        left = len(server.processes())
    report.table(rounds)
    report.table({"clients": used, "ledger": metered})
    first, *_, last = rounds.values()
    failures, strays = (sum(r[what] for r in rounds.values()) for what in ("failures", "strays"))
    targets = [
        report.target("failures", failures, at_most=0),
        report.target("memory over the first round's", last["MB"] / first["MB"], at_most=1.02),
        report.target("more open files", last["open files"] - first["open files"], at_most=0),
        report.target("stray processes", strays + left, at_most=0),
        report.target("miscounted", sum(abs(used[k] - metered[k]) for k in used), at_most=0),
    ]
    report.save("soak", rounds | {"clients": used, "ledger": metered, "targets": targets})


if __name__ == "__main__":
    main()
