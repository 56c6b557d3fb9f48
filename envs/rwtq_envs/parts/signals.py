"""Random commands, and sim-to-real disturbances: signal history and delay, sensor noise, and pushes."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike


def sample_command(
    key: jax.Array, ranges: Mapping[str, tuple[float, float]], zero_probability: float
) -> jax.Array:
    """Sample a command [len(ranges)] uniformly from `ranges`, or return zeros with `zero_probability`."""
    low, high = np.array(list(ranges.values())).T
    samples = jax.random.uniform(key, (len(ranges) + 1,))
    return jnp.where(samples[len(ranges)] < zero_probability, 0, low + (high - low) * samples[: len(ranges)])


def history(first: ArrayLike, length: int) -> jax.Array:
    """Return a history buffer [length, *first.shape] filled with `first`. Row 0 is the newest."""
    return jnp.stack([jnp.asarray(first, jnp.float32)] * length)


def remember(past: jax.Array, newest: jax.Array) -> jax.Array:
    """Push `newest` [...] onto the history buffer `past` [length, ...], dropping the oldest row."""
    return jnp.concatenate([newest[None], past[:-1]])


def delayed(newest: jax.Array, past: jax.Array, steps: jax.Array) -> jax.Array:
    """Return the value from `steps` steps ago: `newest` [...] for 0, or else `past[steps - 1]`."""
    return jnp.concatenate([newest[None], past])[steps]


def noisy(key: jax.Array, values: dict[str, jax.Array], sizes: dict[str, float]) -> dict[str, jax.Array]:
    """Add uniform noise in [-sizes[name], sizes[name]] to each of the `values` that `sizes` names."""
    for name in sizes.keys() - values.keys():
        raise ValueError(f"sizes has the key {name!r}, which is not in values")
    keys = dict(zip(sizes, jax.random.split(key, len(sizes)), strict=True))
    return {
        name: x + sizes[name] * jax.random.uniform(keys[name], x.shape, minval=-1) if name in sizes else x
        for name, x in values.items()
    }


class Pushes(NamedTuple):
    """Brief horizontal forces in random directions, at random times."""

    speed: float  # The maximum velocity change from one push, in m/s.
    every: float = 5.0  # The mean interval between pushes, in seconds.
    lasts: float = 0.1  # The duration of a push, in seconds.

    def none(self) -> jax.Array:
        """Return the idle push state [3]: the x and y acceleration, and the remaining seconds."""
        return jnp.zeros(3)

    def after(self, push: jax.Array, key: jax.Array, dt: float) -> jax.Array:
        """Advance the state `push` [3] by `dt` seconds, possibly starting a new push."""
        trigger, strength, direction = jax.random.uniform(key, (3,))
        angle, acceleration = 2 * jnp.pi * direction, strength * self.speed / self.lasts
        new = jnp.array([acceleration * jnp.cos(angle), acceleration * jnp.sin(angle), self.lasts])
        starts = trigger < dt / self.every
        return jnp.where(starts, new, jnp.where(push[2] > 1.5 * dt, push.at[2].add(-dt), 0))

    def xfrc_applied(self, push: jax.Array, model: mujoco.MjModel, body: int) -> jax.Array:
        """Return the `xfrc_applied` [nbody, 6] that applies `push` to the body with id `body`."""
        return jnp.zeros((model.nbody, 6)).at[body, :2].set(model.body_subtreemass[body] * push[:2])


class VelocityPushes(NamedTuple):
    """Impulses on all bodies, which replace the horizontal velocity by a uniformly random one in one step."""

    speed: float  # The maximum of each component of the new velocity, in m/s. 0 disables the pushes.
    interval_steps: tuple[int, int] = (250, 500)  # The range of the interval between pushes.

    def init_state(self, key: jax.Array) -> dict[str, jax.Array]:
        """Return the idle state: the acceleration [2], and the steps until the next push."""
        return {
            "acceleration": jnp.zeros(2),
            "remaining_steps": jax.random.randint(key, (), *self.interval_steps),
        }

    def advance_state(
        self, state: dict[str, jax.Array], key: jax.Array, velocity: jax.Array, dt: float
    ) -> dict[str, jax.Array]:
        """Return `state` one step of `dt` seconds later, when the horizontal velocity is `velocity` [2]."""
        if not self.speed:
            return state
        samples, (low, high) = jax.random.uniform(key, (3,)), self.interval_steps
        steps, interval = state["remaining_steps"] - 1, low + ((high - low) * samples[2]).astype(int)
        return {
            "acceleration": jnp.where(steps == 0, (self.speed * (2 * samples[:2] - 1) - velocity) / dt, 0),
            "remaining_steps": jnp.where(steps == 0, interval, steps),
        }

    def compute_forces(self, state: dict[str, jax.Array], model: mujoco.MjModel) -> jax.Array:
        """Return the `xfrc_applied` [nbody, 6] that gives every body the acceleration in `state`."""
        return jnp.pad(model.body_mass[:, None] * state["acceleration"], ((0, 0), (0, 4)))
