import os

import psutil
import pytest
import yaml

import semiseg
from common.base import resources
from tests.support import write_scans

MEBIBYTE = 1 << 20


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Return a function that writes cgroup files, on a host with 64 CPUs and without Slurm."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "SLURM" not in name})
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/step",
            "job/memory.max": 300 * MEBIBYTE,
            "job/step/memory.max": "max",
            "job/cpu.max": "max 100000",
            "job/step/cpu.max": "250000 100000",
        },
        {
            "cgroup": "4:memory:/job\n2:cpu,cpuacct:/not/seen/in/a/container\n0::/",
            "memory/job/memory.limit_in_bytes": 300 * MEBIBYTE,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_the_lowest_cgroup_limit_applies(write_cgroups, files):
    write_cgroups(files)
    assert (resources.get_memory_limit(), resources.get_cpu_count()) == (300 * MEBIBYTE, 3)


def test_without_limits_the_host_totals_apply(write_cgroups):
    assert (resources.get_memory_limit(), resources.get_cpu_count()) == (psutil.virtual_memory().total, 64)
    write_cgroups({"cgroup": "1:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    os.environ["SLURM_MEM_PER_NODE"] = "0"  # In Slurm, 0 requests all memory.
    assert (resources.get_memory_limit(), resources.get_cpu_count()) == (psutil.virtual_memory().total, 64)


@pytest.mark.usefixtures("write_cgroups")
@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "300"}, {"MEM_PER_CPU": "50", "CPUS_ON_NODE": "6"}])
def test_the_slurm_request_applies_without_cgroups(memory):
    os.environ.update({f"SLURM_{name}": value for name, value in (memory | {"CPUS_PER_TASK": "3"}).items()})
    assert (resources.get_memory_limit(), resources.get_cpu_count()) == (300 * MEBIBYTE, 3)


def test_a_plan_fits_the_jobs_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    scans, voxel_counts = write_scans(tmp_path / "scans", labeled=2, total=2, size=(32, 32, 24)), []
    for mebibytes in (4000, 100):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(mebibytes))
        config = semiseg.new(tmp_path / str(mebibytes), scans) / "configs" / "train.yaml"
        first, second, third = yaml.safe_load(config.read_text(encoding="utf-8"))["recipes"]["fast"]["patch_size"]
        voxel_counts.append(first * second * third)
    assert voxel_counts[1] < voxel_counts[0] / 2
