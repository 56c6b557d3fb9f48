"""Distributed training in two processes that communicate over the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.storage.run_directory import list_checkpoint_steps
from support import (
    COMMAND,
    QUICK_TO_LEARN,
    SMALL,
    assert_same_state,
    format_flags,
    read_checkpoint_arrays,
    read_untimed_rows,
)

LONG_RUN = SMALL | QUICK_TO_LEARN | {"checkpoint_seconds": 0.2}


@contextlib.contextmanager
def launch_processes(run, leader_settings=LONG_RUN, follower_settings=None, slurm=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = []
    for index, settings in enumerate([leader_settings, follower_settings or leader_settings]):
        placement = {"coordinator": f"127.0.0.1:{port}", "processes": 2, "process_id": index}
        placement_flags = ["--distributed"] if slurm else format_flags(placement)
        job = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "NTASKS": 2, "PROCID": index, "LOCALID": index}
        environment = {f"SLURM_{name}": str(value) for name, value in job.items()} if slurm else {}
        processes.append(
            subprocess.Popen(
                [*COMMAND, "train", *format_flags(settings), "--run", run, "--json", *placement_flags],
                env=os.environ | environment | {"JAX_COORDINATOR_PORT": str(port)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def wait_for_exit(processes, exit_code=0):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [exit_code] * len(processes), outputs
    return outputs


def wait_for_checkpoint(run, processes, after=0):
    while max(list_checkpoint_steps(run / "checkpoints"), default=0) <= after:
        assert all(process.poll() is None for process in processes), wait_for_exit(processes)
        time.sleep(0.02)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    run = tmp_path_factory.mktemp("distributed") / "run"
    with launch_processes(run, slurm=True) as processes:
        return run, wait_for_exit(processes)


@pytest.mark.slow
def test_distributed_run_learns_and_only_leader_logs(uninterrupted):
    run, (leader, follower) = uninterrupted
    result = json.loads(leader[0])
    assert result == json.loads(follower[0]) and result["best_return"] > 100
    assert "Training" in leader[1] and "steps" not in follower[1]
    steps = [row["steps"] for row in read_untimed_rows(run)]
    assert steps == list(range(1280, 25_601, 1280))
    (launch,) = json.loads((run / "run.json").read_text())["starts"]
    assert (launch["devices"], launch["processes"]) == (2, 2)


@pytest.mark.slow
def test_distributed_run_resumes_after_signal_or_kill(uninterrupted, tmp_path):
    with launch_processes(tmp_path) as processes:
        wait_for_checkpoint(tmp_path, processes)
        processes[1].terminate()
        (output, _), _ = wait_for_exit(processes, 128 + signal.SIGTERM)
    with launch_processes(tmp_path) as processes:
        wait_for_checkpoint(tmp_path, processes, after=json.loads(output)["steps"])
        processes[1].kill()
        assert processes[0].communicate(timeout=120) and processes[0].returncode != 0
    assert max(list_checkpoint_steps(tmp_path / "checkpoints")) < LONG_RUN["steps"]
    with launch_processes(tmp_path) as processes:
        wait_for_exit(processes)
    assert_same_state(tmp_path, uninterrupted[0])
    assert read_untimed_rows(tmp_path) == read_untimed_rows(uninterrupted[0])


@pytest.mark.slow
def test_distributed_gradients_match_single_process(tmp_path):
    first_update = SMALL | {"steps": 11 * 16, "precision": "float32"}  # Data parallelism uses float32.
    with launch_processes(tmp_path / "two", first_update) as processes:
        wait_for_exit(processes)
    expected = read_checkpoint_arrays(mjx_rwtq.train(**first_update, run=tmp_path / "one").run)
    for name, array in read_checkpoint_arrays(tmp_path / "two").items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-4, err_msg=str(name))
        if ".mu." in name[1] and "kernel" in name[1]:
            assert np.linalg.norm(array - expected[name]) < 1e-3 * np.linalg.norm(expected[name])


@pytest.mark.slow
def test_error_in_one_process_stops_both(tmp_path):
    with launch_processes(tmp_path, follower_settings=LONG_RUN | {"num_envs": 15}) as processes:
        (_, leader), (_, follower) = wait_for_exit(processes, 2)
    assert "process 1: num_envs (15) does not divide" in leader and "num_envs (15)" in follower


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--processes", 2], "go together"),
        (["--coordinator", "node1"], "a host and a port"),
        (["--coordinator", "127.0.0.1:9", "--processes", 2, "--process-id", 2], "counts from 0"),
    ],
)
def test_cli_rejects_invalid_placement(cli, options, message):
    result = cli("train", "hopper", *options)
    assert result.code == 2 and message in result.err
