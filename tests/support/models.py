"""Models on the fake engine, deployed to a running server and watched from outside."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.fake_engine import fake_command, running
from tests.support.load import ask


class Model:
    def __init__(self, server, name, registry):
        self.server, self.name, self.registry = server, name, registry
        registry.mkdir(exist_ok=True)

    def spec(self, knobs=None, **fields):
        if fields.keys() & {"source", "urls", "command"}:
            return fields
        knobs = {"registry": str(self.registry), "names": [self.name], **(knobs or {})}
        return {"command": fake_command(**knobs), **fields}

    def put(self, knobs=None, **fields):
        reply = self.server.admin.put(
            f"/admin/v1/models/{self.name}", json=self.spec(knobs, **fields)
        )
        assert reply.status_code == 200, reply.text
        return self

    def deploy(self, knobs=None, **fields):
        self.put(knobs, **fields).settle()
        return self

    def scale(self, least, most):
        bounds = {"min": least, "max": most}
        self.server.admin.put(f"/admin/v1/replicas/{self.name}", json=bounds).raise_for_status()

    def delete(self):
        self.server.admin.delete(f"/admin/v1/models/{self.name}")

    @property
    def view(self):
        return self.server.model(self.name)

    @property
    def states(self):
        return [replica["state"] for replica in self.view["replicas"]]

    @property
    def ready(self):
        return self.server.replicas(self.name)

    @property
    def engines(self):
        return running(self.registry)

    @property
    def events(self):
        reply = self.server.admin.get("/admin/v1/events", params={"model": self.name})
        messages = [event["message"] for event in reply.raise_for_status().json()["events"]]
        # Events outlive a deleted model, and its name may have been used before.
        created = [at for at, message in enumerate(messages) if message == "Created"]
        return messages[max(created, default=0) :]

    @property
    def starts(self):
        return sum(event.startswith("Starting replica") for event in self.events)

    def wait(self, condition, timeout=60):
        try:
            return self.server.wait(condition, timeout)
        except AssertionError as error:
            if self.server.process.poll() is None:
                error.add_note(f"{self.view}\n" + "\n".join(self.events))
            raise

    def settle(self, timeout=60):
        return self.wait(lambda: (view := self.view)["settled"] and view, timeout)

    def replaced(self, replica, timeout=60):
        """Wait until other replicas serve and this one is gone."""
        self.wait(lambda: replica["id"] not in str(self.view["replicas"]) and self.ready, timeout)

    def ask(self, model=None, stream=False, **options):
        return ask(self.server.admin, model or self.name, stream, **options)

    def ask_later(self, count=1, **options):
        pool = ThreadPoolExecutor(count)
        futures = [pool.submit(self.ask, **options) for _ in range(count)]
        pool.shutdown(wait=False)
        return futures

    def post(self, model=None):
        body = {"model": model or self.name, "prompt": "Hi", "max_tokens": 2}
        return self.server.admin.post("/v1/completions", json=body)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
