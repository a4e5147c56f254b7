import os
from types import SimpleNamespace

import pynvml
import pytest

from stoker.runtimes import hardware
from stoker.spec.hardware import Gpu

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})

    def detect(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return hardware.detect(tmp_path)

    return detect


def test_this_machine_is_described():
    found = hardware.detect()
    assert set(found.cores) <= os.sched_getaffinity(0)
    assert found.cores and found.cpu_flags and found.memory > GIB


def test_the_tightest_limit_of_a_group_and_its_parents_binds(machine):
    found = machine(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/memory.max": GIB,
            "sys/fs/cgroup/pod/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/cpu.max": "150000 100000",
        }
    )
    assert (found.memory, len(found.cores), found.quota) == (GIB, 2, True)


def test_version_1_groups_are_read_where_a_container_mounts_them(machine):
    found = machine(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        }
    )
    assert (found.memory, len(found.cores), found.quota) == (GIB, 4, False)


def test_the_threads_of_one_core_lie_together(machine):
    topology = "sys/devices/system/cpu/cpu{}/topology/core_id"
    assert machine({topology.format(n): n % 2 for n in range(4)}).cores == (0, 2, 1, 3)


def test_gpus_that_ray_names_by_uuid_get_their_numbers_in_order():
    gpus = [Gpu("2", "card", GIB, "GPU-aaaa"), Gpu("10", "card", GIB, "GPU-bbbb")]
    assert hardware.gpu_ids(["GPU-bb", "7", "GPU-aaaa"], gpus) == ("2", "7", "10")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["0", "1"]),
        ("1,0", ["1", "0"]),
        ("GPU-bb", ["1"]),
        ("", []),
        ("-1", []),
        ("0,7,1", ["0"]),
        ("GPU-", []),
        ("MIG-cccc", ["MIG-cccc"]),
    ],
)
def test_gpus_are_those_that_cuda_would_see(monkeypatch, visible, expected):
    def by_index(index):
        if index == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return ["GPU-aaaa", "GPU-bbbb"][index]

    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda handle: "card",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 * GIB, used=0),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.id for gpu in hardware.detect().gpus] == expected
