"""Stopping, resuming and fine-tuning runs."""

import dataclasses
import json
import shutil
import signal
import subprocess
import threading
import time

import jax
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.runtime import hardware
from mjx_rwtq.storage.run_directory import RunDirectory, list_checkpoint_steps
from mjx_rwtq.training.executor import ThreadedSeedExecutor
from support import COMMAND, SMALL, assert_same_state, format_flags, read_checkpoint_arrays, read_untimed_rows


def make_stop_callback(steps):
    return lambda progress: progress.steps >= steps


@pytest.mark.slow
def test_resume_in_new_process_with_larger_budget_matches_uninterrupted_run(small_run, tmp_path):
    first = mjx_rwtq.train(**SMALL | {"steps": 1600}, run=tmp_path / "first")
    # The buffer has wrapped around.
    assert read_checkpoint_arrays(first.run)["buffer_0", "buffer.filled"] == 50
    moved = first.run.rename(tmp_path / "moved")
    process = subprocess.run(
        [*COMMAND, "train", *format_flags(SMALL), "--run", "moved", "--json"],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    result = json.loads(process.stdout)
    assert (result["steps"], result["updates"], result["physics"]) == (3200, 570, "fused")
    assert result["train_seconds"] > first.train_seconds and result["startup_seconds"] > 0
    assert_same_state(moved, small_run)
    assert read_untimed_rows(moved) == read_untimed_rows(small_run)
    assert result["best_return"] == max(row.get("eval_return", 0) for row in read_untimed_rows(small_run))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in moved.rglob("*") if path.is_file())


@pytest.mark.slow
def test_logging_and_checkpointing_in_thread_do_not_change_state(small_run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    logging_settings = {"log_every": 170, "eval_every": 1000, "checkpoint_seconds": 0.01, "track_bias": True}
    reports = []
    options = (
        SMALL
        | logging_settings
        | {"run": tmp_path / "run", "callback": reports.append, "wandb_project": "test"}
    )
    thread = threading.Thread(target=mjx_rwtq.train, kwargs=options)
    thread.start()
    thread.join()
    assert_same_state(tmp_path / "run", small_run)
    assert len(list_checkpoint_steps(tmp_path / "run" / "checkpoints")) == 2
    assert (reports[-1].steps, reports[-1].fraction_done) == (3200, 1)
    assert "bias_weighted" in read_untimed_rows(tmp_path / "run")[-1]
    (offline,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_return" in offline.read_bytes()


@pytest.mark.slow
def test_resume_after_signals_and_kill_matches_uninterrupted_run(tmp_path):
    run = tmp_path / "run"
    settings = SMALL | {"checkpoint_seconds": 0.02, "steps": "1e8", "eval_every": "30k", "log_every": "3k"}
    for stop_signal in signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1:
        before = list_checkpoint_steps(run / "checkpoints")
        command = [*COMMAND, "train", *format_flags(settings), "--run", run, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                # Send the signal during a save, once this launch has completed an earlier one.
                while list_checkpoint_steps(run / "checkpoints") == before or not any(
                    run.glob("checkpoints/.*")
                ):
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.002)
                with pytest.raises(InputError, match="another process is training"):
                    RunDirectory(run).acquire_lock().__enter__()
                process.send_signal(stop_signal)
                stdout, _ = process.communicate(timeout=60)
            finally:
                process.kill()
        if stop_signal != signal.SIGKILL:
            assert (process.returncode, json.loads(stdout)["stopped_by"]) == (
                128 + stop_signal,
                stop_signal.name,
            )
            assert list_checkpoint_steps(run / "checkpoints")[-1] == json.loads(stdout)["steps"]

    steps = list_checkpoint_steps(run / "checkpoints")[-1] + 800
    mjx_rwtq.train(run=run, steps=steps)
    uninterrupted = mjx_rwtq.train(config=run / "config.toml", run=tmp_path / "uninterrupted").run
    assert_same_state(run, uninterrupted)
    assert read_untimed_rows(run) == read_untimed_rows(uninterrupted)
    assert not any(run.glob("checkpoints/.*"))


@pytest.mark.slow
def test_train_saves_before_raising_keyboard_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        mjx_rwtq.train(**SMALL, run=tmp_path, callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [16]
    assert mjx_rwtq.load_policy(tmp_path).metadata["steps"] == 16


@pytest.mark.slow
def test_train_stops_at_max_seconds_and_target_return(tmp_path):
    settings = {name: value for name, value in SMALL.items() if name != "steps"}
    time_limited = mjx_rwtq.train(**settings, run=tmp_path, max_seconds=0.3)
    assert time_limited.stopped_by == "max_seconds" and time_limited.train_seconds >= 0.3
    assert "eval_return" in read_untimed_rows(tmp_path)[-1]
    target = min(time_limited.best_return + 1e-6, 1000)
    target_limited = mjx_rwtq.train(run=tmp_path, target_return=target)
    assert target_limited.stopped_by == "target_return" and target_limited.best_return >= target
    assert read_untimed_rows(tmp_path)[-1]["eval_confirmed"]


@pytest.mark.slow
def test_resume_ignores_target_met_after_latest_checkpoint(tmp_path):
    first = mjx_rwtq.train(**SMALL, run=tmp_path, target_return=1, callback=make_stop_callback(400))
    second = mjx_rwtq.train(run=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "800")
    assert (first.steps, second.steps, mjx_rwtq.train(run=tmp_path).steps) == (400, 800, 800)


def test_resume_leaves_finished_run_unchanged(run_copy, small_run, caplog):
    assert mjx_rwtq.train(**SMALL, run=run_copy).steps == 3200
    assert "already met its steps" in caplog.text
    assert (run_copy / "metrics.jsonl").read_bytes() == (small_run / "metrics.jsonl").read_bytes()


def test_resume_names_conflicting_settings(run_copy):
    with pytest.raises(
        InputError, match=r"gamma is 0.99, not 0.9; task is 'InvertedPendulum-v5', not 'Hopper-v5'"
    ):
        mjx_rwtq.train("hopper", run=run_copy, gamma=0.9, steps=5000)


@pytest.mark.slow
def test_resume_without_buffer_repeats_warmup(tmp_path, caplog):
    first = mjx_rwtq.train(**SMALL, run=tmp_path, save_buffer=False)
    assert not any(group == "buffer_0" for group, _ in read_checkpoint_arrays(tmp_path))
    assert mjx_rwtq.train(run=tmp_path, steps=3200 + 320).updates == first.updates + 30
    assert "no replay buffer" in caplog.text


@pytest.mark.slow
def test_resume_on_cpu_keeps_settings_of_gpu_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "get_platform", lambda: "gpu")
        mjx_rwtq.train(
            **SMALL | {"batch_size": None, "update_ratio": 1 / 64},
            seeds=2,
            run=tmp_path,
            callback=make_stop_callback(800),
        )
    result = mjx_rwtq.train(run=tmp_path)
    settings = RunDirectory(tmp_path).load_settings()
    assert (result.steps, settings.batch_size, settings.precision) == (3200, 1024, "bfloat16")
    assert mjx_rwtq.export(tmp_path / "seed-1", tmp_path / "policy.onnx")["max_error"] < 1e-5


@pytest.mark.slow
def test_multi_seed_run_matches_single_seed_run(small_run, tmp_path):
    mjx_rwtq.train(**SMALL, seeds=2, run=tmp_path, callback=make_stop_callback(800))
    result = mjx_rwtq.train(run=tmp_path)
    assert (
        read_untimed_rows(tmp_path / "seed-0")
        == read_untimed_rows(small_run)
        != read_untimed_rows(tmp_path / "seed-1")
    )
    assert list(result.best_returns) == [0, 1]
    assert mjx_rwtq.load_policy(tmp_path / "seed-1").metadata["seed"] == 1
    with pytest.raises(InputError, match=r"holds 2 seeds; pass one, such as .*seed-0"):
        mjx_rwtq.load_policy(tmp_path)


@pytest.mark.slow
def test_init_from_copies_only_weights(small_run, tmp_path):
    settings = {name: value for name, value in SMALL.items() if "layers" not in name}
    result = mjx_rwtq.train(
        **settings | {"steps": 160, "seed": 5, "alpha": 0.5}, run=tmp_path / "new", init_from=small_run
    )
    source, new = read_checkpoint_arrays(small_run), read_checkpoint_arrays(result.run)
    assert np.exp(new.pop(("state_0", "agent.actor.params.log_alpha"))) == pytest.approx(0.5)
    weights = [key for key in new if ".params." in key[1] or ".target." in key[1]]
    assert len(weights) > 12 and all(np.array_equal(source[key], new[key]) for key in weights)
    assert (result.steps, result.updates) == (160, 0)
    assert not new["state_0", "exploration.is_untrained"]

    for overrides, message in ({"actor_layers": "8"}, "actor_layers is"), ({"algo": "td3"}, "do not fit"):
        with pytest.raises(InputError, match=message):
            mjx_rwtq.train(**overrides, run=tmp_path / "other", init_from=small_run)
    RunDirectory(result.run).save(
        RunDirectory(result.run).load_settings(), {"initialized_from": "small", "starts": []}
    )
    shutil.rmtree(result.run / "checkpoints")  # As if it had been killed before its first save.
    with pytest.raises(InputError, match="pass --init-from small again"):
        mjx_rwtq.train(run=result.run)


@pytest.mark.slow
def test_init_from_distinguishes_seeds_of_different_runs(small_run, tmp_path):
    for name in "a", "b":
        source = RunDirectory(shutil.copytree(small_run, tmp_path / name))
        source.save(
            dataclasses.replace(source.load_settings(), seeds=2), source.load_history() | {"id": name}
        )
        (source.path / "seed-0").mkdir()
    fine_tuned = mjx_rwtq.train(
        **SMALL | {"steps": 160}, init_from=tmp_path / "a/seed-0", run=tmp_path / "fine_tuned"
    ).run
    assert RunDirectory(fine_tuned).load_history()["initialized_from"] == "a/seed-0"
    with pytest.raises(InputError, match="did not start from"):
        mjx_rwtq.train(init_from=tmp_path / "b/seed-0", run=fine_tuned)
    (tmp_path / "a").rename(tmp_path / "moved")
    assert RunDirectory(fine_tuned).was_initialized_from(tmp_path / "moved/seed-0")
    assert RunDirectory(fine_tuned).was_initialized_from(tmp_path / "a/seed-0")  # Deleted, so by its name.


@pytest.mark.slow
def test_step_count_exceeds_32_bits(tmp_path, monkeypatch):
    initialize = ThreadedSeedExecutor.initialize

    def initialize_near_overflow(executor: ThreadedSeedExecutor, weights):
        initialize(executor, weights)
        state = executor.get_checkpoint_states()[0]._replace(iteration=np.int32((2**31 - 512) // 16))
        executor.resume([jax.device_get(state)])

    monkeypatch.setattr(ThreadedSeedExecutor, initialize.__name__, initialize_near_overflow)
    mjx_rwtq.train(**SMALL | {"steps": 2**31}, run=tmp_path)
    assert mjx_rwtq.train(run=tmp_path, steps=2**31 + 512).steps == 2_147_484_160
    assert (
        list_checkpoint_steps(tmp_path / "checkpoints")[-1]
        == read_untimed_rows(tmp_path)[-1]["steps"]
        == 2_147_484_160
    )


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["td3", "ppo", "double-dqn"])
def test_other_algorithms_resume_export_and_play(algo, tmp_path):
    task = "InvertedPendulumDiscrete-v0" if "dqn" in algo else SMALL["task"]
    settings = SMALL | {"task": task, "algo": algo, "rollout_steps": 5, "activation": "tanh"}
    uninterrupted = mjx_rwtq.train(**settings, run=tmp_path / "uninterrupted").run
    assert (
        mjx_rwtq.train(**settings, run=tmp_path / "run", callback=make_stop_callback(1000)).stopped_by
        == "callback"
    )
    assert_same_state(mjx_rwtq.train(**settings, run=tmp_path / "run").run, uninterrupted)

    assert mjx_rwtq.export(uninterrupted, tmp_path / "policy.onnx")["max_error"] < 1e-5
    evaluation = mjx_rwtq.evaluate(tmp_path / "policy.onnx", episodes=1)
    assert (
        mjx_rwtq.play(tmp_path / "policy.onnx", tmp_path / "page.html")["return"] == evaluation["mean_return"]
    )


@pytest.mark.slow
def test_large_buffer_is_saved_in_place_and_restored_in_blocks(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("mjx_rwtq.training.memory._MAX_COPIED_BYTES", 0)
    monkeypatch.setattr("mjx_rwtq.training.buffer_transfer._BLOCK_BYTES", 1000)
    advance, addresses = ThreadedSeedExecutor.advance, []

    def advance_and_record_buffer_address(executor: ThreadedSeedExecutor, iterations):
        advance(executor, iterations)
        addresses.append(
            executor.get_checkpoint_states()[0].experience.replay.rows.observation.unsafe_buffer_pointer()
        )

    monkeypatch.setattr(ThreadedSeedExecutor, "advance", advance_and_record_buffer_address)
    mjx_rwtq.train(
        **SMALL, run=tmp_path, checkpoint_seconds=1e-3, callback=lambda progress: progress.steps > 500
    )
    assert len(addresses) > 3 and len(set(addresses)) == 1  # A view that outlived a save would force a copy.
    assert_same_state(mjx_rwtq.train(run=tmp_path, checkpoint_seconds=100).run, small_run)
