"""A real Ray cluster in namespaces that have no route out.

Every node has its own network, processes and /dev/shm; they share the rest of the file system. A
bridge on the head joins them. While the cluster is open, the calling thread is in the head's
network, and so is every server, client and thread that it starts.

A node's first process ends when a pipe from this one closes, and the kernel then kills the rest. So
nothing is left however a test run ends.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from stoker.runtimes.keeper.tree import VARIABLE
from tests.support.trees import alive
from tests.support.waiting import missing

NETWORK = "10.77.0"
PORT = 6379
CLONE_NEWNET = 0x40000000
# It also collects the dead, as a machine's first process must.
INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(); sys.stdin.read()"
)
DEMAND = """
import json, sys
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
groups = get_cluster_resource_state(GcsClient(sys.argv[1])).pending_gang_resource_requests
print(json.dumps([dict(each.resources_bundle) for group in groups for each in group.requests]))
"""
RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_raylet_start_wait_time_s": "60",
}
# A lost node is given up after about 10 s, where Ray's defaults take up to a minute.
QUICK_VERDICTS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
}


def _enter(namespace):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Node:
    def __init__(self, number, folder, env):
        self.ip, self.link = f"{NETWORK}.{number}", f"node{number}"
        self.log = folder / f"{self.link}.log"
        self._env = {**os.environ, **RAY_ENV, **env}
        self._ray = None
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--pid", "--fork", "--mount-proc", sys.executable, "-Suc", INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline(), "The node's namespaces could not be made"
        (self.init,) = psutil.Process(self._holder.pid).children()
        self._inside = ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount"]
        self.run("mount -t tmpfs none /dev/shm && ip link set lo up")

    def run(self, script):
        subprocess.run([*self._inside, "sh", "-c", script], check=True)

    def start_ray(self, *flags):
        command = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats", *flags]
        with self.log.open("w") as log:
            self._ray = subprocess.Popen(
                [
                    *self._inside,
                    *command,
                    f"--node-ip-address={self.ip}",
                    "--object-store-memory=80000000",
                ],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        assert self._ray.wait(180) == 0, self.log.read_text()
        return self

    def processes(self):
        return alive(self.init.children(recursive=True)) if alive([self.init]) else []

    def keepers(self):
        """One for each replica, or rank of one, that runs here."""
        return self._having(lambda process: process.name() == "stoker-keeper")

    def engines(self):
        """Every process of every engine here, orphans included."""
        return self._having(lambda process: VARIABLE in process.environ())

    def ports(self):
        """The ports in Stoker's range on which other nodes can call this one."""
        rows = [
            line.split() for line in Path(f"/proc/{self.init.pid}/net/tcp").read_text().splitlines()
        ][1:]
        listening = [row[1].split(":") for row in rows if row[3] == "0A"]
        ports = [int(port, 16) for host, port in listening if not host.endswith("7F")]
        return [port for port in ports if 20_000 <= port < 32_768]

    def _having(self, quality):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if quality(process):
                    found.append(process)
        return found

    def kill_ray(self):
        """Kill Ray's own daemon and nothing else. The machine goes on."""
        (raylet,) = self._having(lambda process: process.name() == "raylet")
        raylet.kill()

    def cut(self):
        """Packets to and from it vanish."""
        subprocess.run(["ip", "link", "set", self.link, "nomaster"], check=True)

    def heal(self):
        subprocess.run(["ip", "link", "set", self.link, "master", "bridge0"], check=True)

    def kill(self):
        """Everything on it dies at once."""
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait(60)
        if self._ray:
            self._ray.wait(60)


class Cluster:
    """A head with no CPUs of its own. `add` gives it nodes.

    No fixture that outlives it may start while it is open, as that would be left in its network.
    """

    address = f"{NETWORK}.1:{PORT}"

    def __init__(self, env=QUICK_VERDICTS):
        self._env = env
        self._count = 0
        self._exits = contextlib.ExitStack()

    def __enter__(self):
        if os.geteuid() or not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
            missing("root, iproute2 and util-linux")
        with self._exits:
            # Short, as Ray's sockets lie deep inside it.
            self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
            self._exits.callback(shutil.rmtree, self.folder, ignore_errors=True)
            # Through the environment, it also reaches every server that the test starts.
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            self._exits.enter_context(mock.patch.dict(os.environ, token))
            self.head = self._node({})
            self.head.run(
                f"ip link add bridge0 type bridge && ip address add {self.head.ip}/24 dev bridge0"
                " && ip link set bridge0 address 02:00:00:00:00:01 up"
            )
            outside = self._exits.enter_context(Path("/proc/thread-self/ns/net").open())
            self._exits.callback(_enter, outside)
            with Path(f"/proc/{self.head.init.pid}/ns/net").open() as inside:
                _enter(inside)
            self.head.start_ray(
                *("--head", f"--port={PORT}", "--num-cpus=0", "--include-dashboard=false"),
                f"--temp-dir={self.folder}",
            )
            self.head.wait()
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def add(self, *flags, cpus=1, env=None, wait=True):
        """Another node. `flags` go to `ray start`; without `wait`, call the node's own."""
        node = self._node(env or {})
        pair = f"{node.link} master bridge0 up type veth peer name eth0 netns {node.init.pid}"
        subprocess.run(["ip", "link", "add", *pair.split()], check=True)
        node.run(f"ip address add {node.ip}/24 dev eth0 && ip link set eth0 up")
        # Nodes that start together in one folder would choose the same names for their sockets.
        own = self.folder / node.link
        node.run(f"mkdir {own} && mount --bind {own} {self.folder}")
        # All nodes share this machine's memory, and must not each offer what happens to be free.
        sizes = f"--num-cpus={cpus}", f"--memory={16 << 30}"
        node.start_ray(f"--address={self.address}", *sizes, *flags)
        return node.wait() if wait else node

    def add_many(self, count, *flags, **options):
        return [
            node.wait() for node in [self.add(*flags, wait=False, **options) for _ in range(count)]
        ]

    def pending_bundles(self):
        """What Ray's autoscaler is being asked for."""
        asked = subprocess.run([sys.executable, "-c", DEMAND, self.address], capture_output=True)
        assert asked.returncode == 0, asked.stderr
        return json.loads(asked.stdout)

    def _node(self, env):
        self._count += 1
        node = Node(self._count, self.folder, {**self._env, **env})
        self._exits.callback(node.kill)
        return node
