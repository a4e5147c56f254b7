"""Stoker as it is deployed: `stoker serve` with its defaults, a client key and metering."""

import json
from contextlib import contextmanager

from benchmarks.harness.processes import Server, answers, pinned
from tests.support.server import Stoker


@contextmanager
def stoker(engines, home, model="model", cores=None, settings=None, **spec):
    """A server over the engines' URLs. `settings` are its `STOKER_*` variables."""
    with Stoker(home, env=settings, prefix=pinned(cores)) as served:
        served.start(models={model: {"urls": engines, **spec}})
        served.wait(lambda: len(served.replicas(model)) == len(engines))
        key = json.loads(served.run("keys", "create", "benchmark", "--json").stdout)["key"]
        server = Server(served.url, served.process.pid, key)
        # Until the gateway has learned of the key, it lets anyone in and meters no key.
        served.wait(lambda: not answers(Server(served.url), model) and answers(server, model))
        yield server
