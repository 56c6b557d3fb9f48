"""Extraction and export of the policy of an agent with a custom actor."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor, _describe_interface
from support import SMALL, Slider, make_builtin_backend, make_settings

pytestmark = pytest.mark.slow

RUN_METADATA = {"seed": 0, "steps": 7, "algo": "mine.py:Mine", "task_options": {"reset_noise_scale": 0.5}}


class ResidualActor(nn.Module):
    output_size: int
    width: int = 8
    depth: int = 1
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width, dtype=self.dtype)(nn.BatchNorm(use_running_average=True)(x))
        for _ in range(self.depth):
            x += nn.Dense(self.width, dtype=self.dtype)(nn.silu(nn.LayerNorm(dtype=self.dtype)(x)))
        return nn.Dense(self.output_size)(nn.LayerNorm()(x))


class CustomActorAgent:
    """The minimal agent for an extractor. Its learner state is the actor's variables."""

    default_actor = None

    def __init__(self, actor, input_size, output):
        self.policy_outputs, self.output = actor.apply, output
        self._actor, self._input_size = actor, input_size

    def init(self, key):
        rng = np.random.default_rng(0)  # Flax's initializers are slow to compile.
        shapes = jax.eval_shape(self._actor.init, key, jnp.zeros((1, self._input_size)))
        return jax.tree.map(
            lambda x: np.float32(
                rng.normal(size=x.shape) / len(x) ** 0.5 if x.ndim > 1 else rng.uniform(0.1, 1, x.shape)
            ),
            shapes,
        )

    def get_policy(self, learner):
        return learner


def make_loop_and_collector_state(task, **overrides):
    # The tests replace the agent. With `SMALL`, its network kernels are those that other tests compile.
    settings = make_settings(**SMALL | {"task": task, "num_envs": 2} | overrides)
    loop = make_loop(settings, make_builtin_backend(task))
    collector_state = jax.jit(loop.collector.init)(jax.random.PRNGKey(0))
    statistics = jax.tree.map(
        lambda x: x + np.linspace(0.1, 0.7, len(x)), collector_state.scales.observations
    )
    return loop, collector_state._replace(scales=collector_state.scales._replace(observations=statistics))


@pytest.fixture(scope="module")
def pendulum():
    return make_loop_and_collector_state("InvertedPendulum-v5", observed_values=3)


def make_extractor(loop, actor, output="tanh"):
    loop = copy.copy(loop)
    loop.agent = CustomActorAgent(actor, loop.collector.spaces.observation_size, output)
    return PolicyExtractor(loop), loop.agent.init(jax.random.PRNGKey(0))


def export_and_load(policy, directory):
    """Export to .npz and .onnx, and return each loaded policy with its maximum error on the probes."""
    (directory / "last.npz").write_bytes(policy.to_bytes())
    results = [
        mjx_rwtq.export(directory / "last.npz", directory / name) for name in ("policy.npz", "policy.onnx")
    ]
    return [(mjx_rwtq.load_policy(result["output"]), result["max_error"]) for result in results]


def test_extractor_exports_bfloat16_actor_in_float32(pendulum, tmp_path):
    loop, collector_state = pendulum
    extract, variables = make_extractor(loop, ResidualActor(2, dtype=jnp.bfloat16))
    policy = extract(variables, collector_state, **RUN_METADATA)
    observations = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    observations[0] = 1000  # Exceeds observation_clip.
    inputs = loop.collector.normalize(collector_state.scales, observations[:, :3])
    expected = 3 * np.tanh(jax.jit(ResidualActor(2).apply)(variables, inputs)[:, :1])
    assert expected.std() > 0.1

    for loaded, _ in export_and_load(policy, tmp_path):
        np.testing.assert_allclose(loaded(observations), expected, atol=1e-5)
        assert loaded.metadata.items() >= (RUN_METADATA | {"format_version": 2}).items()
    actions = policy(observations)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(policy))(observations), actions)  # For workers.


def test_extractor_uses_new_weights_without_recompiling(pendulum, caplog):
    loop, collector_state = pendulum
    extract, variables = make_extractor(loop, nn.WeightNorm(nn.Dense(2)))
    with jax.log_compiles():
        first = extract(variables, collector_state)
        assert caplog.records
        caplog.clear()
        second = extract(jax.tree.map(lambda x: x / 2, variables), collector_state)
        assert not caplog.records
    probes, expected = second.arrays["probe_observations"], second.arrays["probe_actions"]
    np.testing.assert_allclose(second(probes), expected, atol=1e-5)
    assert abs(first(probes) - expected).max() > 0.1


def test_large_actor_export_error_is_far_below_tolerance(pendulum, tmp_path):
    loop, collector_state = pendulum
    extract, variables = make_extractor(loop, ResidualActor(2, width=512, depth=12))
    policy = extract(variables, collector_state, **RUN_METADATA)
    assert np.median(abs(policy.arrays["probe_actions"])) < 2.9  # A saturated `tanh` would mask errors.
    assert all(error < 1e-5 * 6 for _, error in export_and_load(policy, tmp_path))


class TwoMotorSlider(Slider):
    option, frame_skip = '<option timestep="0.005"/>', 4
    actuator = '<motor name="push" joint="rail" ctrlrange="-1 1"/><motor joint="rail" ctrlrange="-1 1"/>'

    def observe(self, data, memory):
        return {"speed": data.qvel, "history": jnp.zeros((2, 3))}


def test_interface_keeps_observation_order_and_defaults_to_joint_names():
    assert _describe_interface(Dynamics(TwoMotorSlider(), engine=MujocoEngine)) == {
        "control_period": 0.02,
        "actuators": ["push", "rail"],
        "observation_parts": [{"name": "speed", "size": 1}, {"name": "history", "size": 6}],
    }


def test_extractor_exports_discrete_actor(tmp_path):
    loop, collector_state = make_loop_and_collector_state("InvertedPendulumDiscrete-v0", algo="dqn")
    extract, variables = make_extractor(
        loop, ResidualActor(loop.collector.spaces.discrete_action_count), "argmax"
    )
    policy = extract(variables, collector_state, **RUN_METADATA)
    assert len(set(policy.arrays["probe_actions"])) > 1
    for loaded, error in export_and_load(policy, tmp_path):
        assert error == 0
        assert type(loaded(np.zeros(4))) is np.int64
    assert mjx_rwtq.export(tmp_path / "last.npz", tmp_path / "policy.c")["max_error"] == 0


def test_extractor_rejects_unexportable_actor_on_construction(pendulum):
    actor = nn.Sequential([nn.Dense(4), lambda x: jnp.sort(x), nn.Dense(2)])
    with pytest.raises(InputError, match=r"the operation 'sort' at test_extract.py line \d+"):
        make_extractor(pendulum[0], actor)
