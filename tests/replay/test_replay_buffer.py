"""The replay buffer: n-step returns, windows, sampling and sample weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mjx_rwtq.replay import Indices, ReplayBuffer, ReplayState, Transition, apply_weights
from support import make_settings, make_spaces

ROW_COUNT = 8


def make_buffer(buffer_size=ROW_COUNT, recency=1, **overrides) -> ReplayBuffer:
    sizes = {"buffer_size": buffer_size, "num_envs": 1, "batch_size": 1, "warmup_steps": 0}
    return ReplayBuffer(make_settings(recency=recency, **sizes, **overrides), make_spaces(1))


BUFFER = make_buffer(n_step=3, gamma=0.5)
add_row, get_batch = jax.jit(BUFFER.add), jax.jit(BUFFER.get_batch)
get_window = jax.jit(BUFFER.get_window, static_argnums=2)


def fill_buffer(endings) -> ReplayState:
    """Step k goes from observation k to k + 0.5 with reward 1. Endings: x terminated, t truncated, b both."""
    state = BUFFER.init()
    for k, ending in enumerate(endings, start=1):
        observation = jnp.full((1, 1), float(k))
        flags = jnp.array([ending in "xb"]), jnp.array([ending != "."])
        state = add_row(state, Transition(observation, observation, jnp.ones(1), observation + 0.5, *flags))
    return state


def list_stored_steps(endings):
    """Return the 0-based numbers of the stored steps, repeated to `ROW_COUNT`, and their indices."""
    steps = len(endings) - 1 - np.arange(ROW_COUNT) % min(len(endings), ROW_COUNT)
    return steps.tolist(), Indices(steps % ROW_COUNT, np.zeros(ROW_COUNT, int))


def find_last_step(endings, first, length):
    last = first
    while last < min(first + length, len(endings)) - 1 and endings[last] == ".":
        last += 1
    return last


@pytest.mark.parametrize(
    ("endings", "n_step", "gamma", "value", "expected", "next_observation"),
    [
        ("t.", 1, 0.99, 10, 10.9, 1.5),
        ("x.", 1, 0.99, 10, 1, 1.5),
        ("b.", 1, 0.99, 10, 1, 1.5),
        ("....", 3, 0.9, 20, 17.29, 3.5),
        (".x..", 3, 0.9, 20, 1.9, 2.5),
        (".t..", 3, 0.9, 20, 18.1, 2.5),
        ("..", 3, 0.9, 20, 18.1, 2.5),  # The return stops at the write head.
    ],
)
def test_get_batch_stops_at_episode_end_and_write_head(
    endings, n_step, gamma, value, expected, next_observation
):
    first_step = Indices(jnp.array([0]), jnp.array([0]))
    batch = make_buffer(n_step=n_step, gamma=gamma).get_batch(fill_buffer(endings), first_step)
    assert (batch.reward + batch.discount * value)[0] == pytest.approx(expected)
    assert (batch.observation[0, 0], batch.next_observation[0, 0]) == (1, next_observation)


@pytest.mark.parametrize(("count", "expected"), [(12, range(5, 13)), (3, range(1, 4))])
def test_sample_covers_exactly_the_stored_rows(count, expected):
    state = fill_buffer("." * count)
    batch = make_buffer(n_step=1).sample(state, jax.random.key(0), (500,))
    assert np.unique(batch.observation).tolist() == list(expected)
    np.testing.assert_array_equal(state.rows.observation[batch.indices], batch.observation)


@given(st.text(".....xt", min_size=1, max_size=20))
def test_get_batch_matches_reference_across_wraparound(endings):
    steps, indices = list_stored_steps(endings)
    batch = jax.device_get(get_batch(fill_buffer(endings), indices))
    for index, first in enumerate(steps):
        last = find_last_step(endings, first, 3)
        assert batch.reward[index] == sum(0.5**k for k in range(last - first + 1))
        assert batch.discount[index] == (0 if endings[last] == "x" else 0.5 ** (last - first + 1))
        assert batch.next_observation[index, 0] == last + 1.5


@given(st.text(".....xt", min_size=1, max_size=20), st.sampled_from([3, ROW_COUNT + 2]))
def test_get_window_masks_steps_after_episode_end_and_write_head(endings, length):
    steps, indices = list_stored_steps(endings)
    window, mask = jax.device_get(get_window(fill_buffer(endings), indices, length))
    for index, first in enumerate(steps):
        expected = range(first + 1, find_last_step(endings, first, length) + 2)
        assert window.observation[index, mask[index], 0].tolist() == list(expected)


def test_recency_samples_half_from_newest_eighth():
    buffer = make_buffer(1000, recency=3, n_step=1)
    rows = buffer.init().rows._replace(reward=jnp.arange(1000.0)[:, None])
    state = ReplayState(rows, jnp.int32(0), jnp.int32(1000))
    rewards = buffer.sample(state, jax.random.key(0), (20_000,)).reward
    assert (rewards >= 875).mean() == pytest.approx(0.5, abs=0.02) and rewards.min() < 10


@pytest.mark.parametrize(("weights", "expected"), [([1, 3], 5), ([10, 30], 5), ([0, 0], 0)])
def test_apply_weights_gives_weighted_mean(weights, expected):
    assert apply_weights(jnp.array([2.0, 6.0]), jnp.array(weights)).mean() == pytest.approx(expected)
