import psutil
import pytest
from distributed import Client, LocalCluster

from hsinet.parallel import machine

ROOM = 2**28


@pytest.mark.parametrize(
    ("line", "limited", "unlimited"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max", "slurm/job_7/step_0/memory.max"),
        ("0::/", "memory.max", "other/memory.max"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes", "memory/other/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_or_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch, line, limited, unlimited):
    limit = psutil.Process().memory_info().rss + ROOM
    for name, text in {"cgroup": f"3:cpu:/\n{line}\n", limited: f"{limit}\n", unlimited: "max\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.free_memory() == pytest.approx(ROOM, rel=0.1)


def test_a_dask_workers_limit_bounds_it_too():
    limit = 2 * psutil.Process().memory_info().rss  # a worker pauses near its limit
    here = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0, "protocol": "tcp"}
    with (
        LocalCluster(n_workers=1, processes=False, memory_limit=limit, **here) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert 0 < client.submit(machine.free_memory).result() <= limit / 2
