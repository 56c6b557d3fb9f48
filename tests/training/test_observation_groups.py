"""Named observation groups: their layout, their storage, and their mapping to the actor and the critics."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.agents import make_agent
from mjx_rwtq.replay import Indices, ReplayBuffer
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training.collector import make_spaces
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from support import SMALL, Slider, make_settings, make_task_backend, read_checkpoint_arrays

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "image_reach.py"
# The columns are speed (0), image (1 to 6), scan (7, 8), and the privileged speed (9) and mass (10).
OBSERVATION = np.float32([[0.1, 0, 1, 2, 253, 254, 255, 0.5, -1.25, 0.3, 0.7]])


class CameraSlider(Slider):
    def observe(self, data, memory):
        image = jnp.full((2, 3), memory, jnp.uint8)
        return {"speed": data.qvel[0], "image": image, "scan": jnp.tile(data.qpos, 2).astype(jnp.float16)}

    def observe_for_critic(self, data, memory):
        return {"speed": data.qvel, "mass": memory > 0}


@functools.cache
def get_dynamics():
    return Dynamics(CameraSlider())


def make_settings_and_spaces(**overrides):
    settings = make_settings(**SMALL | overrides)
    return settings, make_spaces(settings, get_dynamics())


def test_spec_records_names_shapes_and_dtypes():
    spec = get_dynamics().observation_spec
    assert spec.groups == (
        ("speed", (), "float32", False),
        ("image", (2, 3), "uint8", False),
        ("scan", (2,), "float16", False),
        ("privileged_speed", (1,), "float32", True),
        ("mass", (), "float32", True),
    )
    groups = spec.split(OBSERVATION)
    assert groups["image"].tolist() == [[[0, 1, 2], [253, 254, 255]]]
    np.testing.assert_array_equal(spec.join(groups), OBSERVATION)


def test_prefixed_privileged_name_is_unique():
    class AmbiguousSlider(Slider):
        def observe(self, data, memory):
            return {"x": data.qpos, "privileged_x": data.qvel}

        def observe_for_critic(self, data, memory):
            return {"x": data.time}

    assert Dynamics(AmbiguousSlider()).observation_spec.names == [
        "x",
        "privileged_x",
        "privileged_privileged_x",
    ]


def test_observed_values_truncates_only_unprivileged_groups():
    spec = make_settings_and_spaces(observed_values=3)[1].observation
    assert get_dynamics().observation_spec.find_columns(spec).tolist() == [0, 1, 2, 9, 10]


@pytest.mark.parametrize(("compact_replay", "expected_bytes"), [(True, 22), (False, 44)])
def test_buffer_stores_each_group_in_its_dtype_without_loss(compact_replay, expected_bytes):
    buffer = ReplayBuffer(*make_settings_and_spaces(num_envs=1, buffer_size=4, compact_replay=compact_replay))

    @jax.jit
    def store_and_read(observation):
        row = buffer.make_dummy_row()._replace(observation=observation, next_observation=observation)
        state, indices = buffer.add(buffer.init(), row), Indices(jnp.int32([0]), jnp.int32([0]))
        return state.rows, buffer.get_batch(state, indices), buffer.get_window(state, indices, 1)[0]

    rows, batch, window = store_and_read(OBSERVATION)
    assert sum(array.nbytes for array in jax.tree.leaves(rows.observation)) == 4 * expected_bytes
    for actual in batch.observation, batch.next_observation, window.observation[0]:
        np.testing.assert_array_equal(actual, OBSERVATION, strict=True)


@pytest.mark.parametrize("algo", ["sac-rwtq", "ppo"])
def test_networks_depend_only_on_their_groups(algo):
    agent = make_agent(
        *make_settings_and_spaces(algo=algo, actor_groups="scan,speed", critic_groups="mass,scan")
    )

    @jax.jit
    def compute_gradients(observation):
        learner, action = agent.init(jax.random.PRNGKey(0)), jnp.ones((1, 1))
        return (
            jax.grad(lambda x: agent.act(learner, x, jax.random.PRNGKey(0)[None]).sum())(observation),
            jax.grad(lambda x: agent.estimate_values(learner, x, action).sum())(observation),
        )

    assert [np.flatnonzero(x).tolist() for x in compute_gradients(OBSERVATION)] == [[0, 7, 8], [7, 8, 10]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actor_groups": "imag"}, "observation group in actor_groups.*image"),
        ({"actor_groups": "mass"}, "observation group in actor_groups"),
        ({"critic_groups": "goal"}, "observation group in critic_groups"),
        ({"critic_groups": []}, "critic_groups selects no values"),
    ],
)
def test_invalid_group_selection_raises(overrides, message):
    with pytest.raises(InputError, match=message):
        make_settings_and_spaces(**overrides)


@pytest.mark.slow
def test_exported_policy_takes_all_groups_and_ignores_unselected_ones():
    loop = make_loop(make_settings(**SMALL, actor_groups="speed,scan"), make_task_backend(CameraSlider()))
    state, extractor = jax.jit(loop.init)(0), PolicyExtractor(loop)
    policy = extractor(loop.get_policy(state), state.collection)
    expected = jax.jit(extractor.compute_actions)(loop.get_policy(state), state.collection, OBSERVATION)
    for image in OBSERVATION[:, 1:7], np.zeros((1, 6)):
        observation = np.hstack([OBSERVATION[:, :1], image, OBSERVATION[:, 7:9]])
        np.testing.assert_allclose(policy(observation), expected, rtol=1e-4)


@pytest.mark.slow
def test_image_example_learns_and_resumes(tmp_path):
    arguments = {
        "task": f"{EXAMPLE}:ImageReach",
        "algo": f"{EXAMPLE}:ConvSac",
        "run": tmp_path,
        "quiet": True,
    }
    mjx_rwtq.train(**arguments, steps="10k")
    result = mjx_rwtq.train(**arguments, steps="20k")
    assert result.best_return > -8  # An actor that ignores the image cannot exceed about -15.
    image_rows = read_checkpoint_arrays(tmp_path)["buffer_0", "buffer.rows.observation.1"]
    assert (image_rows.dtype, image_rows.shape[2:]) == (np.uint8, (8, 8))
    assert image_rows.any(axis=(2, 3)).all()

    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("compact_replay = true", "compact_replay = false"))
    with pytest.raises(InputError, match=r"buffer\.rows\.observation does not fit"):
        mjx_rwtq.train(**arguments, steps="30k")
