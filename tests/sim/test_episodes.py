"""Resets, time limits and divergence, in the collector and in the vector environment."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from mjx_rwtq.training.collector import Collector
from support import Slider, make_builtin_backend, make_settings, make_task_backend


@pytest.fixture(scope="module")
def slider_backend():
    return make_task_backend(Slider())


@pytest.fixture(scope="module")
def rollout(slider_backend):
    """Return `qpos` before each of 30 steps, and the transitions, of 2 environments with time limit 3."""
    collector = Collector(make_settings(num_envs=2, stagger_episodes=False), slider_backend)

    def step(state, key):
        next_state, transition = collector.step(state, jnp.zeros((2, 1)), key)
        return next_state, (state.episodes.world.motion.qpos, transition)

    initial_state = jax.jit(collector.init)(jax.random.key(0))
    return jax.device_get(jax.lax.scan(step, initial_state, jax.random.split(jax.random.key(1), 30))[1])


@pytest.mark.slow
def test_collector_samples_new_initial_state_for_each_episode(rollout):
    assert len(np.unique(rollout[0][::3])) == 20


def test_collector_keeps_final_observation_and_resets_memory(rollout):
    transitions = rollout[1]
    pairs = np.hstack([transitions.observation[:4, 0], transitions.next_observation[:4, 0]])
    assert pairs.tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]


def test_reward_shift_affects_transitions_but_not_statistics(slider_backend):
    gamma, key = 0.5, jax.random.key(0)
    collector = Collector(
        make_settings(num_envs=2, reward_shift=-4, gamma=gamma, episode_steps=1), slider_backend
    )
    next_state, transition = jax.jit(collector.step)(jax.jit(collector.init)(key), jnp.zeros((2, 1)), key)
    assert transition.reward.tolist() == [-3, -3]
    assert next_state.scales.returns.highest == pytest.approx(-3 / (1 - gamma))
    assert next_state.stats.latest[:, 0].tolist() == [1, 1]


class PenalizedSlider(Slider):
    def reward(self, before, data, action):
        return {"gain": 3.0, "effort": -4.0, "wear": -4.0}


def test_penalty_ramp_scales_learned_reward_but_not_statistics():
    backend = batching.make_mujoco_backend(selection.make_dynamics(PenalizedSlider(), "mujoco"))
    key = jax.random.key(0)
    collector = Collector(make_settings(num_envs=2, penalty_ramp=4, stagger_episodes=False), backend)
    state, step, rewards = jax.jit(collector.init)(key), jax.jit(collector.step), []
    for _ in range(4):
        state, transition = step(state, jnp.zeros((2, 1)), key)
        rewards.append(transition.reward[0])
    assert rewards == [3, 1, -5, -5] and state.stats.latest[:, 0].tolist() == [-15, -15]


def test_penalty_ramp_rejects_reward_without_terms(tmp_path):
    with pytest.raises(InputError, match="penalty_ramp needs a reward that is a dictionary"):
        mjx_rwtq.train(Slider, penalty_ramp=4, run=tmp_path / "run")


def test_timeout_is_not_termination(rollout):
    assert rollout[1].done[:4, 0].tolist() == [False, False, True, False]
    assert not rollout[1].terminated.any()


@pytest.mark.parametrize(
    ("limits", "outputs", "expected"), [("-.4 .4", [1, 0.5, -1], [0.4, 0.2, -0.4]), ("0 2", [0], [1])]
)
def test_collector_maps_actions_to_control_range(limits, outputs, expected):
    task = Slider()
    task.actuator = f'<motor joint="rail" ctrlrange="{limits}"/>'
    actual = Collector(make_settings(), make_task_backend(task)).to_task_action(jnp.array(outputs)[:, None])
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1e-6)


def test_vector_env_autoresets_on_next_step(slider_backend):
    envs = MjxVectorEnv(slider_backend, 2)
    envs.reset(seed=0)
    steps = [[part[0].item() for part in envs.step(np.zeros((2, 1)))[:4]] for _ in range(8)]
    episode = [[1, 1, False, False], [2, 1, False, False], [3, 1, False, True], [0, 0, False, False]]
    assert steps == episode * 2


@pytest.mark.slow
def test_vector_env_supports_seed_reset_mask_and_gymnasium_wrapper():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(mjx_rwtq.make_vec("invertedpendulum", 4))
    first, repeated, other = envs.reset(seed=1)[0], envs.reset(seed=1)[0], envs.reset()[0]
    assert (first == repeated).all() and (first != other).all()
    assert first in envs.observation_space
    partial, _ = envs.unwrapped.reset(options={"reset_mask": np.array([True, False, False, False])})
    assert (partial[0] != other[0]).all() and (partial[1:] == other[1:]).all()
    infos = [envs.step(np.ones((4, 1)))[4] for _ in range(20)]
    assert any("episode" in info and info["episode"]["r"].max() > 0 for info in infos)


@pytest.fixture(scope="module")
def hopper_envs():
    return MjxVectorEnv(make_builtin_backend("Hopper-v5"), 8)


@pytest.mark.slow
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e30])
def test_divergence_affects_only_its_environment(hopper_envs, invalid_value):
    envs, results = hopper_envs, []
    for is_invalid in False, True:
        envs.reset(seed=0)
        qpos, qvel = envs.get_state()
        qvel[3, 2] = invalid_value if is_invalid else 0
        envs.set_state(qpos, qvel)
        results.append(envs.step(np.zeros((8, 3))))
    reference, (observation, reward, terminated, truncated, info) = results
    is_valid = np.arange(8) != 3
    assert (observation[is_valid] == reference[0][is_valid]).all()
    assert (info["diverged"] == ~is_valid).all() and (truncated == ~is_valid).all() and not terminated.any()
    assert np.isfinite(reward).all() and np.isfinite(observation).all()
    assert abs(envs.step(np.zeros((8, 3)))[0][3, 0] - 1.25) < 0.01  # The height after a reset.


class AnchoredSlider(Slider):
    """`reset` samples the goal, and `first_memory` reads the anchor from `data`."""

    def reset(self, key):
        return super().reset(key)._replace(memory={"goal": jax.random.normal(key)})

    def first_memory(self, memory, data):
        return memory | {"anchor": data.qpos[0]}

    def next_memory(self, memory, data, action):
        return memory

    def observe(self, data, memory):
        return jnp.array([memory["anchor"], memory["goal"]])


def test_set_state_keeps_reset_memory_and_reruns_first_memory():
    envs, positions = MjxVectorEnv(make_task_backend(AnchoredSlider()), 40), np.arange(40.0)
    goals = envs.reset(seed=0)[0][:, 1]
    assert (envs.set_state(positions[:, None], np.zeros((40, 1))) == np.c_[positions, goals]).all()


class ReshapingSlider(AnchoredSlider):
    def first_memory(self, memory, data):
        return {"anchor": data.qpos[0], "goal": memory["goal"] * jnp.ones(2)}

    def observe(self, data, memory):
        return memory["goal"]


def test_set_state_rejects_reshaped_reset_memory():
    envs = MjxVectorEnv(make_task_backend(ReshapingSlider()), 2)
    envs.reset(seed=0)
    with pytest.raises(InputError, match=r"memory\['goal'\].*removes or reshapes"):
        envs.set_state(np.zeros((2, 1)), np.zeros((2, 1)))


def test_vector_env_rejects_invalid_calls():
    envs = MjxVectorEnv(make_builtin_backend("InvertedPendulumDiscrete-v0"), 2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step([0, 0])
    envs.reset(seed=0)
    with pytest.raises(InputError, match="from 0 to 4"):
        envs.step([0, 5])
    with pytest.raises(InputError, match=r"qvel must have shape \(2, 2\), not \(2,\)"):
        envs.set_state(np.zeros((2, 2)), np.zeros(2))
