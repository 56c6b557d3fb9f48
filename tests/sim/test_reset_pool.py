"""The number of initial states that are computed is proportional to the number of ended episodes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.compiler import merge_batches
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from mjx_rwtq.training import state
from mjx_rwtq.training.collector import Collector
from mjx_rwtq.training.executor import ThreadedSeedExecutor
from mjx_rwtq.training.loops import make_loop
from support import SMALL, Slider, make_settings, make_task_backend


class EarlyEndingSlider(Slider):
    """A tenth of its episodes terminate at the first step, and the others time out after 50."""

    episode_steps = 50

    def terminated(self, data, memory):
        return data.qpos[0] < 0.1


@pytest.fixture(scope="module")
def backend():
    return make_task_backend(EarlyEndingSlider())


@pytest.fixture
def counting_backend(backend):
    """Return the backend, and a list that receives the batch size of each call of its `start`."""
    batch_sizes = []

    def start(snapshots):
        jax.debug.callback(lambda qpos: batch_sizes.append(len(qpos)), snapshots.qpos)
        return backend.start(snapshots)

    return dataclasses.replace(backend, start=merge_batches(start)), batch_sizes


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [None, 3])
def test_collector_uses_most_pool_states_and_none_twice(counting_backend, seed_count):
    wrapped_backend, batch_sizes = counting_backend
    collector = Collector(make_settings(num_envs=24), wrapped_backend)

    def run_rollout(key):
        def step(collector_state, key):
            next_state, transition = collector.step(collector_state, jnp.zeros((24, 1)), key)
            return next_state, (transition.done, next_state.episodes.world.motion.qpos[:, 0])

        return jax.lax.scan(step, collector.init(key), jax.random.split(key, 200))[1]

    key = jax.random.PRNGKey(0)
    if seed_count:
        run_rollout, key = jax.vmap(run_rollout), jax.random.split(key, seed_count)
    done, positions = jax.jit(run_rollout)(key)
    jax.effects_barrier()
    assert len(np.unique(positions[done])) == done.sum() > 90
    assert sum(batch_sizes) < 1.3 * done.sum() + 2 * 24 * (seed_count or 1)


def test_vector_env_uses_most_pool_states(counting_backend):
    wrapped_backend, batch_sizes = counting_backend
    envs = MjxVectorEnv(wrapped_backend, 24)
    envs.reset(seed=0)
    done_count = sum(np.logical_or(*envs.step(np.zeros((24, 1)))[2:4]).sum() for _ in range(200))
    jax.effects_barrier()
    assert sum(batch_sizes) < 2 * done_count + 2 * 24


@pytest.mark.slow
def test_resume_is_exact_without_reset_pool(backend):
    program = ThreadedSeedExecutor(make_loop(make_settings(**SMALL), backend))

    def get_saved_arrays():
        core, buffer = state.to_arrays(program.get_checkpoint_states()[0])
        return core | buffer

    program.initialize({})
    program.advance(120)
    expected = get_saved_arrays()
    program.initialize({})
    for iteration_count in 7, 60, 53:
        program.advance(iteration_count)
        program.resume([state.from_arrays(program.shapes, get_saved_arrays())])
    np.testing.assert_equal(get_saved_arrays(), expected)
    assert not any("pool" in name or "unsaved" in name for name in expected)
