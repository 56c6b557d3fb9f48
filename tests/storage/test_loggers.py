"""TensorBoard and Weights & Biases agree with `metrics.jsonl`, and never prevent a checkpoint."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

import mjx_rwtq
from mjx_rwtq import RunError
from mjx_rwtq.storage import wandb_log
from mjx_rwtq.storage.metrics import MetricsLog, read_rows
from mjx_rwtq.storage.run_directory import SeedDirectory, list_checkpoint_steps
from support import COMMAND, make_settings


def write_rows(directory, resume_step, rows):
    log = MetricsLog(SeedDirectory(directory), resume_step)
    for steps, value in rows.items():
        log.append({"steps": steps, "q": value})


def read_scalars(directory):
    return event_accumulator.EventAccumulator(str(directory / "tensorboard")).Reload().Scalars("q")


def test_tensorboard_open_reader_follows_resume(tmp_path):
    write_rows(tmp_path, 0, {10: 1, 20: 2, 30: 3})
    reader = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    wall_time = read_scalars(tmp_path)[0].wall_time
    write_rows(tmp_path, 10, {20: 4})
    events = reader.Reload().Tensors("q")
    assert [(event.step, make_ndarray(event.tensor_proto)) for event in events] == [(10, 1), (20, 4)]
    assert [(event.step, event.value) for event in read_scalars(tmp_path)] == [(10, 1), (20, 4)]
    assert read_scalars(tmp_path)[0].wall_time == wall_time
    assert len(list((tmp_path / "tensorboard").iterdir())) == 2


@pytest.mark.parametrize("missing_bytes", [2, 10, 35])
def test_tensorboard_restores_row_of_incomplete_record(tmp_path, missing_bytes):
    write_rows(tmp_path, 0, {10: 1, 20: 2})
    (path,) = (tmp_path / "tensorboard").iterdir()
    os.truncate(path, path.stat().st_size - missing_bytes)
    write_rows(tmp_path, 20, {30: 3})
    assert [event.value for event in read_scalars(tmp_path)] == [1, 2, 3]


def test_tensorboard_continues_event_file_of_stored_run(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-6/sac-rwtq", tmp_path / "run")
    (stored_event,) = read_scalars(run)
    write_rows(run, 320, {336: 1})
    first_event, second_event = read_scalars(run)
    assert (first_event, second_event.step) == (stored_event, 336)


def test_tensorboard_failure_only_warns(tmp_path, caplog):
    log = MetricsLog(SeedDirectory(tmp_path), 0)
    shutil.rmtree(tmp_path / "tensorboard")
    for steps in 10, 20:
        log.append({"steps": steps, "q": 1})
    assert len(caplog.messages) == 1 and "TensorBoard failed" in caplog.text
    write_rows(tmp_path, 20, {})
    assert [event.step for event in read_scalars(tmp_path)] == [10, 20]


class FakeWandbRun:
    """Keeps its history across `wandb.init`, and ignores a row with an earlier step, as W&B does."""

    def __init__(self):
        self.rows, self.step, self.exit_code = [], 0, None

    def log(self, row, step, commit):
        if step >= self.step:
            self.rows.append(row)
            self.step = step + 1

    def finish(self, exit_code):
        self.exit_code = exit_code


@pytest.fixture
def wandb_runs(monkeypatch):
    runs = {}
    monkeypatch.setattr("wandb.init", lambda id, **_: runs.setdefault(id, FakeWandbRun()))
    return runs


def test_wandb_log_does_not_block_on_stalled_service(wandb_runs, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(FakeWandbRun, "log", lambda *_, **__: release.wait())
    monkeypatch.setattr(wandb_log, "_FAILURE_TIMEOUT_SECONDS", 0)
    with contextlib.closing(wandb_log.WandbLog(make_settings(), "name", "id")) as log:
        log.append({"steps": 1})
    release.set()
    assert "timed out" in caplog.text


@pytest.mark.slow
def test_wandb_agrees_with_metrics_and_exit_code(wandb_runs, run_copy, monkeypatch):
    def raise_error(*_, **__):
        raise BrokenPipeError

    metrics = run_copy / "metrics.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(FakeWandbRun, "log", raise_error)
        mjx_rwtq.train(run=run_copy, steps=3216, wandb_project="test")
    assert list_checkpoint_steps(run_copy / "checkpoints")[-1] == 3216

    mjx_rwtq.train(run=run_copy, steps=3232)
    (first_run,) = wandb_runs.values()
    assert (first_run.rows, first_run.exit_code) == (read_rows(metrics), 0)

    shutil.rmtree(run_copy / "checkpoints" / "3232")  # As after a kill between a row and its checkpoint.
    with pytest.raises(BrokenPipeError):
        mjx_rwtq.train(run=run_copy, steps=3248, callback=raise_error)
    _, second_run = wandb_runs.values()
    assert (second_run.rows, second_run.exit_code) == (read_rows(metrics), 1)
    assert second_run.rows == first_run.rows[:-1]


@pytest.mark.slow
def test_train_saves_checkpoint_when_metrics_are_unwritable(run_copy, monkeypatch):
    def raise_error(*_):
        raise OSError("quota exceeded")

    monkeypatch.setattr(MetricsLog, "append", raise_error)
    with pytest.raises(RunError, match="quota exceeded"):
        mjx_rwtq.train(run=run_copy, steps=3216)
    assert list_checkpoint_steps(run_copy / "checkpoints")[-1] == 3216


@pytest.mark.slow
def test_train_saves_on_sigterm_to_trainer_and_wandb_service(run_copy, tmp_path):
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path)}
    environment |= {"WANDB_ERROR_REPORTING": "false"}
    environment.pop("WANDB_SERVICE", None)  # The trainer would reuse the service of an earlier test.
    options = "--steps", "1e8", "--log-every", "16", "--wandb-project", "test", "--json"
    command = [*COMMAND, "train", "--run", run_copy, *options]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            while read_rows(run_copy / "metrics.jsonl")[-1]["steps"] <= 3200:
                assert process.poll() is None
                time.sleep(0.05)
            services = psutil.Process(process.pid).children(recursive=True)
            assert services
            for target in *services, process:  # SLURM signals every process of the job.
                target.send_signal(signal.SIGTERM)
            output, messages = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 143 and "Traceback" not in messages
    assert list_checkpoint_steps(run_copy / "checkpoints")[-1] == json.loads(output)["steps"] > 3200
