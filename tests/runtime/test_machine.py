"""Host resource limits, platform requirements and the compilation cache."""

import collections
import os
import resource
import shlex
import subprocess
import sys
import types

import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.runtime import machine
from mjx_rwtq.storage import wandb_log
from support import COMMAND

CGROUP_V1 = {
    "cpu/job/cpu.cfs_quota_us": "250000",
    "cpu/job/cpu.cfs_period_us": "100000",
    "cpu/job/step/cpu.cfs_quota_us": "-1",
    "cpu/job/step/cpu.cfs_period_us": "100000",
    "memory/job/memory.limit_in_bytes": "4000",
    "memory/job/memory.usage_in_bytes": "3000",
    "memory/job/memory.stat": "inactive_file 1\ntotal_active_file 200\ntotal_inactive_file 300",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/step/memory.usage_in_bytes": "3000",
}
CGROUP_V2 = {
    "job/cpu.max": "250000 100000",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": "4000",
    "job/memory.current": "3000",
    "job/memory.stat": "anon 2500\nactive_file 200\ninactive_file 300",
    "job/step/memory.max": "max",
    "job/step/memory.current": "3000",
}


@pytest.mark.parametrize("is_container", [False, True])
@pytest.mark.parametrize(
    ("memberships", "files"),
    [("4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/", CGROUP_V1), ("0::/job/step", CGROUP_V2)],
)
def test_resource_limits_include_ancestor_cgroups(tmp_path, monkeypatch, memberships, files, is_container):
    for name, content in (files | {"memberships": memberships}).items():
        path = tmp_path / (name.replace("job/", "") if is_container else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "environ", {})
    assert machine.get_available_memory() == (1500, "the cgroup's limit")
    assert machine.get_core_count() == 3
    machine.limit_xla_threads()
    assert os.environ == {"PJRT_NPROC": "3"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    assert machine.get_core_count() == 2


def test_compilation_cache_replaces_truncated_entry(tmp_path):
    script = """
import os, pathlib, sys, warnings
import jax
from mjx_rwtq.runtime.jax_internals import enable_compilation_cache

directory = pathlib.Path(sys.argv[1], "xla")
directory.mkdir()
(directory / "killed-cache").write_bytes(b"")
warnings.simplefilter("error")
enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def is_cache_hit():
    jax.clear_caches()
    events.clear()
    assert jax.jit(lambda x: x + 1)(1) == 2
    return "/jax/compilation_cache/cache_hits" in events

print(is_cache_hit(), is_cache_hit())
for size in 100, 0:
    for entry in directory.glob("jit*-cache"):
        os.truncate(entry, size)
    print(is_cache_hit(), is_cache_hit())
"""
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment["MJX_RWTQ_CACHE"] = str(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment, text=True)
    assert output == "False True\n" * 3


def test_available_memory_under_ulimit_reserves_thread_space(monkeypatch):
    usage = types.SimpleNamespace(vms=2_000_000_000, data=1_000_000_000)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: usage)
    for resource_id, flag, limit in (
        (resource.RLIMIT_AS, "-v", 2_600_000_007),
        (resource.RLIMIT_DATA, "-d", 1_600_000_007),
    ):
        limits = collections.defaultdict(lambda: [resource.RLIM_INFINITY], {resource_id: [limit]})
        monkeypatch.setattr(resource, "getrlimit", limits.__getitem__)
        assert machine.get_available_memory() == (7, f"ulimit {flag}")


@pytest.mark.slow
def test_train_rejects_replay_buffer_above_ulimit(tmp_path):
    command = shlex.join([*COMMAND, "train", "InvertedPendulum-v5", "--buffer-size", "110M"])
    result = subprocess.run(
        f"ulimit -v 4194304; exec {command}",
        shell=True,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr.count("error:")) == (2, 1), result.stderr
    assert "replay buffer 4.6" in result.stderr and not any(tmp_path.iterdir())


def test_train_rejects_windows_before_writing_files(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "sys", types.SimpleNamespace(platform="win32"))
    code, _, err = cli("train", "hopper", "--run", tmp_path / "run")
    assert (code, err.count("\n")) == (2, 1) and "WSL" in err
    with pytest.raises(InputError, match="WSL"):
        mjx_rwtq.train("hopper", run=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_wandb_logger_rejects_old_version(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.19.9")
    with pytest.raises(InputError, match=r"0\.19\.10 or newer"):
        wandb_log.check_installed()
