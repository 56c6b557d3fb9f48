"""The parts of training that exist for GPUs, exercised on a CPU."""

import types

import jax
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import RunError
from mjx_rwtq.evaluation.evaluator import GymnasiumEvaluator
from mjx_rwtq.evaluation.workers import WorkerPoolEvaluator
from mjx_rwtq.runtime import hardware
from mjx_rwtq.training import buffer_transfer, state, train
from mjx_rwtq.training.executor import ThreadedSeedExecutor
from mjx_rwtq.training.loops import make_loop
from support import SMALL, make_builtin_backend, make_settings, read_untimed_rows


@pytest.mark.slow
def test_train_logs_device_in_first_line(cli, run_copy):
    assert "on InvertedPendulum-v5 (CPU)" in cli("train", "--run", run_copy).err.splitlines()[0]


@pytest.fixture(scope="module")
def loop():
    return make_loop(make_settings(**SMALL), make_builtin_backend(SMALL["task"]))


def test_buffer_transfer_copies_only_filled_rows_and_compiles_once(loop, monkeypatch):
    program = ThreadedSeedExecutor(loop)
    program.initialize({})
    rows = jax.tree.leaves(program.get_checkpoint_states()[0].experience.replay.rows)
    monkeypatch.setattr(buffer_transfer, "_BLOCK_BYTES", sum(leaf.nbytes for leaf in rows) * 8 // 50)
    cache_size = buffer_transfer._slice_block._cache_size()
    for iterations, row_count in (3, 3), (17, 20), (29, 49), (9, 50):
        program.advance(iterations)
        (device_state,) = program.get_checkpoint_states()
        host_state = buffer_transfer.copy_buffer_to_host(device_state)
        assert {len(leaf) for leaf in jax.tree.leaves(host_state.experience.replay.rows)} == {row_count}
        np.testing.assert_equal(state.to_arrays(host_state), state.to_arrays(device_state))
    assert buffer_transfer._slice_block._cache_size() == cache_size + 1


def test_workers_match_evaluator_and_report_crash(small_run):
    policy, workers = (
        mjx_rwtq.load_policy(small_run),
        WorkerPoolEvaluator(SMALL["task"], 3, first_seed=5, worker_count=2),
    )
    try:
        assert workers.evaluate(policy) == GymnasiumEvaluator(SMALL["task"], 3, first_seed=5).evaluate(policy)
        workers._processes[0].kill()
        with pytest.raises(RunError, match="ended with code -9"):
            workers.evaluate(policy)
    finally:
        workers.close()


@pytest.mark.slow
def test_train_evaluates_in_workers_on_gpu(monkeypatch, small_run, tmp_path):
    fake_hardware = types.SimpleNamespace(**vars(hardware) | {"get_platform": lambda: "cuda"})
    monkeypatch.setattr(train, "hardware", fake_hardware)
    monkeypatch.setattr(train, "make_evaluator", None)
    mjx_rwtq.train(**SMALL, run=tmp_path)
    assert read_untimed_rows(tmp_path) == read_untimed_rows(small_run)
