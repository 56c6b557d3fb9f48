"""Left-right reflections for `Task.mirror`, in a frame with x forward and y to the left."""

from collections.abc import Sequence

import jax
import mujoco
import numpy as np

VECTOR = np.array([1, -1, 1])  # The factors that mirror a linear velocity or a direction.
SPIN = -VECTOR  # The factors that mirror an angular velocity.


def other_sides(names: Sequence[str], *sides: tuple[str, str]) -> np.ndarray:
    """Return the index of each name's mirrored name. `sides` are prefix pairs, such as ("left", "right")."""
    swaps = dict(sides) | {right: left for left, right in sides}
    mirrored_names = [
        next((new + name[len(old) :] for old, new in swaps.items() if name.startswith(old)), name)
        for name in names
    ]
    if sides and mirrored_names == list(names):
        raise ValueError(f"the case-sensitive prefixes in sides {sides} match none of {list(names)}")
    for name, mirrored in zip(names, mirrored_names, strict=True):
        if mirrored not in names:
            raise ValueError(f"sides pair {name!r} with {mirrored!r}, which is not among {list(names)}")
    return np.array([list(names).index(name) for name in mirrored_names])


def find_mirrored_points(grid: np.ndarray) -> np.ndarray:
    """Return the index of each point's reflection in `grid` [n, 2] of (forward, left)."""
    return abs(grid[:, None] - grid * [1, -1]).sum(axis=2).argmin(axis=1)


class MirroredJoints:
    """Mirrors angles, velocities or torques [..., len(names)] of the hinges `names`. See `other_sides`."""

    def __init__(self, model: mujoco.MjModel, names: Sequence[str], *sides: tuple[str, str]) -> None:
        data, self._permutation = mujoco.MjData(model), other_sides(names, *sides)
        mujoco.mj_kinematics(model, data)
        axes = data.xaxis[[model.joint(name).id for name in names]]
        self._signs = np.sign((SPIN * axes * axes[self._permutation]).sum(axis=1))

    def __call__(self, values: jax.Array) -> jax.Array:
        return self._signs * values[..., self._permutation]
