import os

import psutil
import pytest

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.runtime import memory

MIB = 2**20


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 64 * MIB}),
        ("0::/job/step", {"job/memory.max": 64 * MIB, "job/step/memory.max": "max"}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": 64 * MIB,
                "memory/other/memory.limit_in_bytes": MIB,
            },
        ),
        ("4:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": 64 * MIB}),
    ],
)
def test_host_memory_is_the_control_group_limit(tmp_path, membership, limits):
    contents = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.get_host_memory_bytes(tmp_path) == 64 * MIB


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "96"}, 96 * MIB),
        ({"SLURM_MEM_PER_CPU": "16", "SLURM_CPUS_ON_NODE": "4"}, 64 * MIB),
        ({"SLURM_MEM_PER_NODE": "0"}, psutil.virtual_memory().total),
    ],
)
def test_host_memory_is_the_slurm_allocation(tmp_path, monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert memory.get_host_memory_bytes(tmp_path) == expected


@pytest.mark.parametrize(
    ("cache_gb", "host_gb", "step_gb", "expected_gb"),
    [(None, 64, 1, 3), (None, 8, 1, 2), (None, 64, 11, 1), (None, 64, 13, 0), (9, 8, 1, 9)],
)
def test_cache_leaves_memory_for_the_step(monkeypatch, cache_gb, host_gb, step_gb, expected_gb):
    monkeypatch.setattr(memory, "get_usable_device_bytes", lambda: 12e9)
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: host_gb * 1e9)
    cache_bytes = memory.get_cache_bytes(RuntimeConfig(cache_gb=cache_gb), step_gb * 1e9)
    assert cache_bytes == expected_gb * 1e9
