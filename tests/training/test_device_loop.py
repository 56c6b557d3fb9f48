"""The jitted training loop: update scheduling, exploration, chunking and divergence handling."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.runtime import hardware
from mjx_rwtq.training import sharding
from mjx_rwtq.training.executor import ThreadedSeedExecutor, VmappedSeedExecutor
from mjx_rwtq.training.health import compute_health_stats, make_metrics_row
from mjx_rwtq.training.loops import TrainLoop, make_loop
from mjx_rwtq.training.state import from_arrays, to_arrays
from support import SMALL, make_builtin_backend, make_settings, run_loop


def make_small_loop(backend=None, **overrides) -> TrainLoop:
    return make_loop(
        make_settings(**SMALL | overrides), backend or make_builtin_backend("InvertedPendulum-v5")
    )


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [1, 5, 100, 1280])
def test_update_ratio_holds_for_any_num_envs(num_envs):
    """The update is replaced by one that records the sum of each batch."""
    loop = make_small_loop(num_envs=num_envs, update_ratio=0.25, warmup_steps=0, buffer_size=12_800)
    batch_sums = []

    def update(head, rates, learner, batches, draws):
        jax.debug.callback(lambda sums: batch_sums.extend(sums.tolist()), batches.observation.sum((1, 2)))
        return learner, {}

    loop._update, loop._metric_shapes = update, {}
    final = run_loop(loop, 12_800 // num_envs)
    assert final.updates == len(batch_sums) == 3200
    assert len(set(batch_sums)) > 3190  # Every batch is new, but a few sums may collide.


@pytest.mark.slow
@pytest.mark.parametrize("update_ratio", [0.25, 0.1875], ids=["integer rounds", "fractional rounds"])
def test_gpu_prefetch_yields_same_batches_and_draws_as_cpu(update_ratio):
    def record_inputs(is_gpu):
        loop, sums = make_small_loop(update_ratio=update_ratio), []

        def update(head, rates, learner, *inputs):
            jax.debug.callback(
                sums.append, jnp.stack([x.sum() for x in jax.tree.leaves(inputs)]), ordered=True
            )
            return learner, {}

        loop._is_gpu, loop._update, loop._metric_shapes = is_gpu, update, {}
        chunk, state = jax.jit(loop.run_chunk), jax.jit(loop.init)(0)
        for length in 4, 0, 9, 3:  # The warm-up ends inside the third chunk.
            state = chunk(state, length)
        empty_replay = jax.tree.map(np.zeros_like, state.experience.replay)
        state = chunk(state._replace(experience=state.experience._replace(replay=empty_replay)), 12)
        assert (state.iteration, state.updates) == (28, (6 + 2) * 16 * update_ratio)
        jax.effects_barrier()
        return np.array(sums)

    np.testing.assert_allclose(record_inputs(is_gpu=True), record_inputs(is_gpu=False), atol=1e-3)


@pytest.mark.slow
def test_evaluated_policy_is_ema_of_actor():
    """Each round adds 1 to every parameter, and an iteration is one round of two updates."""
    loop = make_small_loop(average_over=0.25, update_ratio=1 / 8)

    def update(head, rates, learner, batches, draws):
        params = jax.tree.map(lambda x: x + 1, learner.actor.params)
        return learner._replace(actor=learner.actor._replace(params=params)), {}

    loop._update, loop._metric_shapes = update, {}
    final = run_loop(loop, loop.warmup_iterations + 100)
    latest, average = (
        params["dense_0"]["bias"] for params in (loop.agent.get_policy(final.learner), loop.get_policy(final))
    )
    assert (latest == 100).all()
    np.testing.assert_allclose(average, 100 / 1.25, atol=0.5)


def test_init_from_starts_missing_ema_at_actor():
    loop, bias = make_small_loop(), np.full(16, 3, np.float32)
    name = "agent.actor.params.network.dense_0.bias"
    get_initial_bias = jax.jit(
        lambda weights: loop.get_policy(loop.init_from_weights(0, weights))["dense_0"]["bias"]
    )
    assert (get_initial_bias({name: bias}) == 3).all()
    assert (get_initial_bias({name: bias, "average.dense_0.bias": 2 * bias}) == 6).all()


@pytest.mark.slow
def test_noise_repeat_ranges_from_one_to_longest_hold():
    loop = make_small_loop(longest_hold=16, warmup_steps=32_000, buffer_size=32_000, steps=64_000)
    actions = np.asarray(run_loop(loop, 2000).experience.replay.rows.action)[..., 0]
    lengths = 1 / (actions[1:] != actions[:-1]).mean(axis=0)
    np.testing.assert_allclose(lengths, np.geomspace(1, 16, 16), rtol=0.25)


@pytest.mark.slow
def test_replay_add_does_not_copy_buffer():
    program = ThreadedSeedExecutor(make_small_loop(buffer_size="1M"))
    buffer_bytes = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(program.shapes.experience.replay)
    )
    assert program.scratch_bytes < 0.02 * buffer_bytes


def test_chunks_and_resume_share_one_trace_and_result(monkeypatch):
    loop, traces = make_small_loop(), []
    run_iteration = loop._run_iteration
    monkeypatch.setattr(loop, "_run_iteration", lambda state: traces.append(1) or run_iteration(state))
    program = ThreadedSeedExecutor(loop)

    def save_arrays():
        core, buffer = to_arrays(program.get_checkpoint_states()[0])
        return core | buffer

    program.initialize({})
    for length in 1, 20, 9:
        program.advance(length)
    program.resume([from_arrays(program.shapes, save_arrays())])  # The buffer is partly filled.
    program.advance(40)
    program.resume([from_arrays(program.shapes, save_arrays())])  # The buffer has wrapped around.
    program.advance(10)
    chunked = save_arrays()
    program.initialize({})
    program.advance(80)
    np.testing.assert_equal(save_arrays(), chunked)
    assert len(traces) == 1


@pytest.mark.slow
def test_non_finite_physics_stays_in_its_environment():
    backend = make_builtin_backend("InvertedPendulum-v5")

    def step(world, action):
        qvel = world.motion.qvel.at[3].set(jnp.nan).at[5].set(jnp.inf)
        return backend.step(world._replace(motion=world.motion._replace(qvel=qvel)), action)

    loop = make_small_loop(dataclasses.replace(backend, step=step), num_envs=8)
    final = run_loop(loop, 50)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(final))
    assert final.collection.stats.divergences.tolist() == [0, 0, 0, 50, 0, 50, 0, 0]
    row = make_metrics_row(compute_health_stats(final), steps=400, logged_names=[])
    assert row["diverged_episodes"] == 100
    assert final.updates > 0


def test_finite_divergence_does_not_affect_return_range():
    backend = make_builtin_backend("InvertedPendulum-v5")

    def step(world, action):
        world, reward, *_ = output = backend.step(world, action)
        motion = world.motion._replace(qvel=world.motion.qvel.at[3].set(3e4))
        return output._replace(world=world._replace(motion=motion), reward=reward.at[3].set(1e6))

    collector = make_small_loop(dataclasses.replace(backend, step=step)).collector
    key = jax.random.key(0)
    after, _ = jax.jit(lambda: collector.step(collector.init(key), jnp.zeros((16, 1)), key))()
    assert after.scales.returns.highest < 100 and after.stats.divergences.sum() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    # At a ReLU's kink, Adam turns a rounding difference into a full step.
    [{}, {"algo": "ppo", "rollout_steps": 4, "activation": "tanh"}],
    ids=["off-policy", "on-policy"],
)
def test_stacked_seeds_match_separate_seeds(overrides, monkeypatch):
    separate = ThreadedSeedExecutor(make_small_loop(seeds=2, precision="float32", **overrides))
    separate.initialize({})
    separate.advance(8)
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "get_platform", lambda: "cuda")
        loop = make_loop(separate.loop.settings, separate.loop.backend)
    stacked = VmappedSeedExecutor(loop, sharding.make_mesh(loop.settings, 1))
    stacked.initialize({})
    stacked.advance(3)
    stacked.resume(stacked.get_checkpoint_states())
    stacked.advance(5)
    for program in separate, stacked:
        program.advance(4)
    first, second = (
        [program.get_seed_state(k).learner.actor.params for k in range(2)] for program in (separate, stacked)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), first, second)
    assert stacked.get_seed_state(1).updates > 0
    assert not np.allclose(*(actor["network"]["dense_0"]["kernel"] for actor in second), atol=0.01)
