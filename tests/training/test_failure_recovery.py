"""Recovery from damaged files, failed writes, invalid run directories and divergence."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError, RunError
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.storage.checkpoints import Checkpoint, CheckpointStore
from mjx_rwtq.storage.metrics import MetricsLog, read_rows
from mjx_rwtq.storage.run_directory import SeedDirectory, list_checkpoint_steps
from mjx_rwtq.training import health
from mjx_rwtq.training.executor import ThreadedSeedExecutor
from mjx_rwtq.training.recorder import Recorder
from support import SMALL, assert_same_state, read_untimed_rows


def save_checkpoint(directory, steps, max_to_keep=2, largest_group="state_0"):
    values = np.random.default_rng(steps).random(100_000, np.float32)
    groups = {"state_0": {"values": values[:9]}} | {largest_group: {"values": values}}
    CheckpointStore(directory).save(Checkpoint(steps, groups, {}), max_to_keep)


def find_largest_file(directory):
    return max(
        (path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )


def flip_bit(checkpoint):
    content = bytearray(find_largest_file(checkpoint).read_bytes())
    content[len(content) // 2] ^= 1
    find_largest_file(checkpoint).write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_bit,
        lambda checkpoint: os.truncate(find_largest_file(checkpoint), 100),
        lambda checkpoint: shutil.rmtree(checkpoint / "state_0"),
        lambda checkpoint: (checkpoint / "state_0" / "_CHECKPOINT_METADATA").write_text("{"),
        lambda checkpoint: (checkpoint / "manifest.json").write_text(""),
    ],
)
@pytest.mark.parametrize("largest_group", ["state_0", "buffer_0"])
def test_checkpoint_store_falls_back_from_damaged_checkpoint(tmp_path, caplog, damage, largest_group):
    for steps in 9, 10, 11:
        save_checkpoint(tmp_path, steps, largest_group=largest_group)
    damage(tmp_path / "11")
    assert CheckpointStore(tmp_path).load_latest().steps == 10
    assert "checkpoint 11 is damaged" in caplog.text
    damage(tmp_path / "10")
    with pytest.raises(InputError, match="no intact one"):
        CheckpointStore(tmp_path).load_latest()


def test_train_replaces_damaged_checkpoint(small_run, tmp_path):
    mjx_rwtq.train(**SMALL, run=tmp_path, callback=lambda progress: progress.steps > 900)
    mjx_rwtq.train(run=tmp_path)
    os.truncate(find_largest_file(tmp_path / "checkpoints" / "3200" / "state_0"), 10)
    mjx_rwtq.train(run=tmp_path)
    assert_same_state(tmp_path, small_run)
    assert read_untimed_rows(tmp_path) == read_untimed_rows(small_run)


@pytest.mark.parametrize("largest_group", ["state_0", "buffer_0"])
def test_checkpoint_store_keeps_earlier_checkpoints_after_failed_write(tmp_path, largest_group):
    save_checkpoint(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large$"):
            save_checkpoint(tmp_path, 2, max_to_keep=1, largest_group=largest_group)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def make_failing_function(error_number):
    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.mark.slow
def test_cli_reports_full_disk_in_one_line_and_keeps_checkpoint(cli, run_copy, monkeypatch):
    monkeypatch.setattr(CheckpointStore, "save", make_failing_function(errno.ENOSPC))
    exit_code, _, stderr = cli("train", "--run", run_copy, "--steps", 4000, "--quiet")
    assert (exit_code, stderr.count("\n")) == (1, 1) and "No space left on device" in stderr
    assert list_checkpoint_steps(run_copy / "checkpoints") == [3200]


@pytest.mark.slow
@pytest.mark.parametrize("error", [OSError(errno.ENOENT, "raised by the callback"), SystemExit(3)])
def test_train_saves_before_raising_callback_exception(run_copy, error):
    def raise_error(_):
        raise error

    with pytest.raises(type(error)) as raised:
        mjx_rwtq.train(run=run_copy, steps=4000, callback=raise_error)
    assert raised.value is error
    assert list_checkpoint_steps(run_copy / "checkpoints") == [3200, 3216]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(health, "make_metrics_row"), (Recorder, "record")])
def test_train_saves_before_raising_task_error(run_copy, monkeypatch, owner, name):
    error, original = RunError("the reward is NaN"), getattr(owner, name)

    def raise_after_startup(*arguments):
        if arguments[1] == 3200:  # The step count in the health check at start-up.
            return original(*arguments)
        raise error

    monkeypatch.setattr(owner, name, raise_after_startup)
    with pytest.raises(RunError) as raised:
        mjx_rwtq.train(run=run_copy, steps=3216)
    assert raised.value is error
    assert list_checkpoint_steps(run_copy / "checkpoints") == [3200, 3216]


def test_train_rejects_read_only_directory(run_copy, monkeypatch):
    # File modes would not stop root from writing.
    monkeypatch.setattr(tempfile, "TemporaryFile", make_failing_function(errno.EROFS))
    with pytest.raises(InputError, match="Read-only file system"):
        mjx_rwtq.train(run=run_copy, steps=4000)


def test_train_keeps_checkpoint_and_policies_after_divergence(run_copy, small_run, monkeypatch):
    resume = ThreadedSeedExecutor.resume

    def resume_with_nan_rewards(executor, states):
        states[0].experience.replay.rows.reward[:] = np.nan
        resume(executor, states)

    monkeypatch.setattr(ThreadedSeedExecutor, "resume", resume_with_nan_rewards)
    with pytest.raises(RunError, match=r"diverged by step 3,216.*critic"):
        mjx_rwtq.train(run=run_copy, steps=9000, keep_checkpoints=1, checkpoint_seconds=1e-3)
    assert_same_state(run_copy, small_run)
    for name in "best.npz", "last.npz":
        assert (run_copy / name).read_bytes() == (small_run / name).read_bytes()
    assert "diverged" in mjx_rwtq.report(run_copy, run_copy.parent / "report")["warnings"][0]


@pytest.mark.slow
def test_train_continues_other_seeds_after_divergence(small_run, tmp_path, monkeypatch):
    mjx_rwtq.train(**SMALL | {"steps": 800}, seeds=2, run=tmp_path, keep_checkpoints=1)
    resume = ThreadedSeedExecutor.resume

    def resume_with_nan_rewards(executor, states):
        states[1].experience.replay.rows.reward[:] = np.nan
        resume(executor, states)

    monkeypatch.setattr(ThreadedSeedExecutor, "resume", resume_with_nan_rewards)
    for steps in 1600, 3200:
        with pytest.raises(RunError, match=r"seed 1 diverged.*the other seeds finished"):
            mjx_rwtq.train(run=tmp_path, steps=steps)
    assert read_untimed_rows(tmp_path / "seed-0") == read_untimed_rows(small_run)
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"800-before-divergence", "3200"}
    assert mjx_rwtq.load_policy(tmp_path / "seed-1", "last").metadata["steps"] == 800
    assert mjx_rwtq.report(tmp_path, tmp_path / "report")["results"][0]["failed_seeds"] == 1


def test_train_keeps_metrics_of_run_without_checkpoints(run_copy, small_run):
    shutil.rmtree(run_copy / "checkpoints")
    with pytest.raises(InputError, match="lost its checkpoints"):
        mjx_rwtq.train(**SMALL, run=run_copy)
    assert read_untimed_rows(run_copy) == read_untimed_rows(small_run)


@pytest.mark.parametrize("name", ["thesis.tex", "config.toml", "run.json", "checkpoints"])
def test_train_does_not_modify_non_run_directory(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match="not empty and is not a run"):
        mjx_rwtq.train(**SMALL, run=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "user data")]


@pytest.mark.slow
def test_train_rejects_oversized_buffer_before_compiling(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "select_backend", None)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 8e9}))
    exit_code, _, stderr = cli(
        "train", "humanoid", "--observed-values", 0, "--buffer-size", "30M", "--run", tmp_path / "run"
    )
    assert exit_code == 2 and "replay buffer 85.7" in stderr and "8.0 GB is free" in stderr
    assert not (tmp_path / "run").exists()


def test_metrics_log_drops_truncated_row_from_both_logs(tmp_path):
    directory = SeedDirectory(tmp_path)
    log = MetricsLog(directory, 0)
    for steps in 10, 20, 30:
        log.append({"steps": steps, "q": steps / 4})
    os.truncate(directory.metrics_path, directory.metrics_path.stat().st_size - 3)
    MetricsLog(directory, 10).append({"steps": 20, "q": 6.0})
    assert read_rows(directory.metrics_path) == [{"steps": 10, "q": 2.5}, {"steps": 20, "q": 6.0}]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory.tensorboard_path)).Reload().Scalars("q")
    assert [(event.step, event.value) for event in events] == [(10, 2.5), (20, 6.0)]


@pytest.mark.slow
def test_checkpoint_resumes_on_different_device_layout(run_copy, small_run):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    script = (
        "import sys, jax, mjx_rwtq; jax.config.update('jax_default_device', jax.devices()[3]);"
        "mjx_rwtq.train(run=sys.argv[1], steps=4000)"
    )
    reference_run = shutil.copytree(small_run, run_copy.with_name("reference_run"))
    subprocess.run([sys.executable, "-c", script, run_copy], env=environment, check=True)
    assert_same_state(mjx_rwtq.train(run=reference_run, steps=4000).run, run_copy)
