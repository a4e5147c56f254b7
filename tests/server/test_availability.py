"""Two gateways and two controllers over PostgreSQL, failing one at a time under load."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.fake_engine import fake_command, running
from tests.support.load import Load, ask
from tests.support.postgres import Postgres
from tests.support.server import Stoker
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(400)]

STANDS_BY, LEADS = "This one stands by", "now leads"


class Site:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.postgres = stack.enter_context(Postgres())
        self.env = {"STOKER_DB": self.postgres.new_database(), "STOKER_LEASE": "4"}
        command = fake_command(registry=str(folder), token_rate=60)
        self.leader = self.start(
            "controller", models={"model": {"command": command, "replicas": 2}}
        )
        self.standby = self.start("controller")
        self.gateway = self.start("gateway")
        self.gateway.wait(lambda: len(self.gateway.replicas("model")) == 2)

    def start(self, role, *args, **options):
        server = self.stack.enter_context(Stoker(self.folder / "home", self.env))
        return server.start("--role", role, *args, **options)

    def key(self, name, *limits):
        made = self.command("keys", "create", name, "--json", *limits)
        header = {"Authorization": f"Bearer {json.loads(made.stdout)['key']}"}
        until(lambda: self.gateway.http.get("/v1/models", headers=header).status_code == 200)
        return header

    def command(self, *args):
        where = {"STOKER_URL": self.gateway.url, "STOKER_API_KEY": self.gateway.admin_key}
        return self.gateway.run(*args, env=where)

    def load(self, key=None):
        return Load(self.gateway.url, "model", key or self.gateway.admin_header, pause=0.2)

    def engines(self):
        """The engines that run, which must be exactly the replicas that the store knows."""
        pids = {engine.pid for engine in running(self.folder)}
        assert pids == {replica["pid"] for replica in self.gateway.model("model")["replicas"]}
        return pids

    def lose_an_engine(self):
        """Only a working controller replaces it."""
        victim = running(self.folder)[0]
        victim.kill()
        self.gateway.wait(
            lambda: len({r["pid"] for r in self.gateway.replicas("model")} - {victim.pid}) == 2, 120
        )
        assert len(self.engines()) == 2

    def await_takeover(self, seen):
        self.standby.wait(lambda: self.standby.output.count(LEADS) > seen)
        self.leader, self.standby = self.standby, self.leader


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("site"))


def test_a_leader_paused_past_its_lease_is_replaced_and_then_stands_by(site):
    before = site.engines()
    with site.load() as load:
        seen, stood_by = site.standby.output.count(LEADS), site.leader.output.count(STANDS_BY)
        site.leader.process.send_signal(signal.SIGSTOP)
        site.await_takeover(seen)
        assert site.engines() == before
        site.lose_an_engine()
        after = site.engines()

        site.standby.process.send_signal(signal.SIGCONT)
        site.standby.wait(lambda: site.standby.output.count(STANDS_BY) > stood_by)
        load.more(20)
    assert site.engines() == after


def test_a_killed_leaders_replicas_are_adopted(site):
    before = site.engines()
    with site.load() as load:
        seen = site.standby.output.count(LEADS)
        site.leader.stop(signal.SIGKILL)
        site.await_takeover(seen)
        load.more()
        assert site.engines() == before
        site.lose_an_engine()
    site.standby = site.start("controller")


def test_gateways_share_a_port_and_one_may_be_killed(site):
    before, port = site.engines(), free_port()
    first, second = (site.start("gateway", "--port", port) for _ in range(2))

    with site.load() as load, Load(first.url, "model", first.admin_header, pause=0.2) as shared:
        doomed = site.start("gateway")
        with ThreadPoolExecutor() as pool:
            cut = pool.submit(ask, doomed.admin, "model", stream=True, max_tokens=64)
            until(lambda: cut.running())
            doomed.stop(signal.SIGKILL)
        load.more()
        shared.more()

    first.stop(signal.SIGKILL)
    with Load(second.url, "model", second.admin_header):
        pass
    assert second.stop() == 0
    assert site.engines() == before
    site.gateway.wait(lambda: not any(r["in_flight"] for r in site.gateway.replicas("model")))


def test_a_keys_limit_holds_across_gateways(site):
    key = site.key("limited", "--concurrent", 1)
    other = site.start("gateway")
    engines = running(site.folder)
    body = {"model": "model", "prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}

    def refused():
        short = {**body, "max_tokens": 1}
        return other.http.post("/v1/completions", json=short, headers=key).status_code == 429

    assert not refused()
    with httpx.Client(base_url=site.gateway.url, headers=key) as http:
        request = http.build_request("POST", "/v1/completions", json={**body, "stream": True})
        held = until(lambda: (reply := http.send(request, stream=True)).is_success and reply)
        until(refused, 20)
        held.close()
    until(lambda: not refused())
    until(lambda: not any(engine.state()["open"] for engine in engines))
    other.stop()


def test_ninety_seconds_without_the_database_cost_no_request_and_no_usage(site):
    before, key = site.engines(), site.key("steady")
    with site.load(key) as load:
        site.postgres.stop()
        back = time.monotonic() + 90
        assert site.gateway.admin.get("/admin/v1/models").status_code == 503
        while time.monotonic() < back:
            load.more()
            assert site.gateway.http.get("/health").status_code == 200
        site.postgres.start()
        until(lambda: site.gateway.admin.get("/admin/v1/models").is_success)
        load.more(20)
        assert site.engines() == before
        site.lose_an_engine()

    def counted():
        rows = site.gateway.admin.get("/admin/v1/usage").json()["usage"]
        return sum(row["requests"] for row in rows if row["key"] == "steady")

    until(lambda: counted() == len(load.answers), what=lambda: (counted(), len(load.answers)))
    for server in (site.leader, site.standby, site.gateway):
        assert "Traceback" not in server.output
