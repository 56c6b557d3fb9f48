"""Tests that need four devices. `test_multi_device.py` runs them in a subprocess."""

import re
import shutil

import jax
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.training import state
from mjx_rwtq.training.executor import SeedExecutor, make_executor
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.sharding import make_mesh
from support import (
    QUICK_TO_LEARN,
    SMALL,
    get_slider_backend,
    make_builtin_backend,
    make_settings,
    read_checkpoint_arrays,
)


def make_test_executor(devices, backend=None, **overrides) -> SeedExecutor:
    settings = make_settings(**SMALL | overrides, precision="float32")  # Data parallelism uses float32.
    return make_executor(
        make_loop(settings, backend or make_builtin_backend(settings.task)), make_mesh(settings, devices)
    )


def get_arrays(seed_state):
    core, buffer = state.to_arrays(seed_state)
    return core | buffer


@pytest.mark.parametrize(
    ("overrides", "iterations"),
    [({}, 11), ({"seeds": 2}, 11), ({"seeds": 8}, 11), ({"algo": "ppo", "rollout_steps": 2, "epochs": 1}, 1)],
    ids=["one run", "two seeds on two devices each", "two seeds on each device", "ppo"],
)
def test_gradients_match_single_device(overrides, iterations):
    """After the first update, Adam's first moment is a tenth of the raw gradient."""
    one, four = make_test_executor(1, **overrides), make_test_executor(4, **overrides)
    for executor in one, four:
        executor.initialize({})
        executor.advance(iterations)
    for expected, actual in zip(one.get_checkpoint_states(), four.get_checkpoint_states(), strict=True):
        expected, actual = get_arrays(expected), get_arrays(actual)
        moments = [name for name in expected if ".mu." in name and "kernel" in name]
        assert len(moments) == 6 and all(expected[name].any() for name in moments)
        for name in moments:
            assert np.linalg.norm(actual[name] - expected[name]) < 1e-3 * np.linalg.norm(expected[name]), name
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4, err_msg=name)


def test_reset_pool_is_independent_of_device_count():
    executors = [make_test_executor(devices, get_slider_backend(), seeds=2) for devices in (1, 4)]
    for executor in executors:
        executor.initialize({})
        executor.advance(3)
        executor.resume(
            [
                state.from_arrays(executor.shapes, get_arrays(seed_state))
                for seed_state in executor.get_checkpoint_states()
            ]
        )
        executor.advance(4)
    one, four = (executor.get_seed_state(1).collection.episodes.world.motion.qpos for executor in executors)
    np.testing.assert_allclose(one, four, atol=1e-6)


def test_data_parallel_state_is_sharded_and_replicas_match():
    executor = make_test_executor(
        4, batching.make_jax_backend(make_builtin_backend(SMALL["task"]).dynamics), buffer_size=160_000
    )
    executor.initialize({})
    executor.advance(100)
    full_state = executor._state
    assert full_state.experience.replay.rows.action.addressable_data(3).shape == (1, 10_000, 4, 1)
    assert full_state.collection.episodes.world.observation.addressable_data(3).shape == (1, 4, 4)
    for leaf in jax.tree.leaves((full_state.learner, full_state.collection.scales.observations)):
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        assert len(others) == 3 and all(np.array_equal(first, other) for other in others)

    hlo = executor.chunk.as_text()
    assert re.search(r"f32\[8,16\]\S* dot\(|f32\[1,8,16\]\S* dot\(", hlo)  # A quarter of the batch.
    assert executor.scratch_bytes < 0.2 * full_state.experience.replay.rows.observation.nbytes / 4


@pytest.mark.parametrize("has_reset_pool", [False, True])
def test_seeds_are_sharded_by_default_without_collectives(has_reset_pool):
    executor = make_test_executor(None, get_slider_backend() if has_reset_pool else None, seeds=4)
    assert not re.search(r"all-reduce|all-gather|all-to-all|collective-permute", executor.chunk.as_text())
    executor.initialize({})
    assert executor._state.experience.replay.rows.action.addressable_data(3).shape == (1, 50, 16, 1)


def test_run_learns_on_four_devices_and_resumes_on_fewer(tmp_path):
    first = mjx_rwtq.train(**SMALL | QUICK_TO_LEARN, precision="float32", devices=4, run=tmp_path / "4")
    assert first.best_return > 100  # Zero actions give a return of about 25.
    for devices in 2, 1:
        shutil.copytree(first.run, tmp_path / str(devices))
    for devices in 4, 2, 1:
        assert mjx_rwtq.train(run=tmp_path / str(devices), steps=25_856, devices=devices).steps == 25_856
    expected = read_checkpoint_arrays(first.run)
    for devices in 2, 1:
        for name, array in read_checkpoint_arrays(tmp_path / str(devices)).items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-3, err_msg=str(name))


@pytest.mark.parametrize(
    ("devices", "message"), [(3, r"num_envs \(16\) does not divide among 3"), (8, "JAX sees 4")]
)
def test_train_rejects_invalid_device_count(devices, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mjx_rwtq.train(**SMALL, devices=devices, run=tmp_path / "run")
    assert not (tmp_path / "run").exists()
