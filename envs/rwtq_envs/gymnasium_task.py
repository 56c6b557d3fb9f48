"""Base classes for the ports of Gymnasium's MuJoCo environments, and a wrapper that computes their `info`.

Users' subclasses call and override the reward and termination helpers, so even private names are stable.
"""

import abc
import contextlib
import math
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from rwtq_envs.task import Data, Memory, Snapshot, Task, find_model_file, is_built_in_class, load_spec

Range = tuple[float, float]
Info = dict[str, jax.Array]

# Gymnasium's keyword arguments whose `Task` attribute has another name.
_OPTION_ATTRIBUTES = {
    "xml_file": "model_file",
    "reset_noise_scale": "reset_noise",
    "max_episode_steps": "episode_steps",
}
_UNSUPPORTED_OPTIONS = {
    "xml_file": "a run would not detect changes to that file; subclass the task and set model_file",
    "uph_cost_weight": "Gymnasium accepts it but never applies it; remove it",
}
_RESET_INFO_KEYS = (
    *("x_position", "y_position", "distance_from_origin", "z_distance_from_origin"),
    *("tendon_length", "tendon_velocity"),
)


class GymnasiumTask(Task):
    """Accepts the Gymnasium environment's keyword arguments. Class attributes hold their defaults."""

    keywords: tuple[str, ...] = ()  # The names of the accepted options.
    info_keys: tuple[str, ...] = ()  # The keys of the `info` that Gymnasium's `step` returns.
    is_v4 = False
    has_normal_velocities = False  # Whether the initial velocity noise is Gaussian, not uniform.
    # Settings that change the episodes, observations or rewards that the learner sees. They were validated
    # only on the unmodified task, so a subclass or a changed option does not get them.
    unmodified_settings: Mapping[str, Any] = {}

    def __init__(self, **options: Any) -> None:
        defaults = self.default_options()
        for name, value in options.items():
            if name not in defaults:
                raise TypeError(f"{type(self).__name__} has no option {name!r}")
            if name in _UNSUPPORTED_OPTIONS and value != defaults[name]:
                raise ValueError(f"the option {name} cannot be changed: {_UNSUPPORTED_OPTIONS[name]}")
            _validate_option(name, value)
            setattr(self, _OPTION_ATTRIBUTES.get(name, name), value)
        has_default_options = all(value == defaults[name] for name, value in options.items())
        if self.unmodified_settings and has_default_options and is_built_in_class(type(self)):
            self.settings = {**self.settings, **self.unmodified_settings}

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        names = (*cls.keywords, "max_episode_steps", *(() if cls.is_v4 else ("frame_skip", "xml_file")))
        return {name: getattr(cls, _OPTION_ATTRIBUTES.get(name, name)) for name in names}

    def spec(self) -> mujoco.MjSpec:
        """Load `model_file` from the directory of the subclass that sets it, or from Gymnasium's assets."""
        assets = Path(str(resources.files("gymnasium")), "envs", "mujoco", "assets")
        paths = [assets / self.model_file]
        with contextlib.suppress(OSError, TypeError):  # A class from an interactive session has no file.
            paths.insert(0, find_model_file(self))
        return load_spec(next(filter(Path.is_file, paths), paths[0]))

    def reset(self, key: jax.Array) -> Snapshot:
        if not self.has_normal_velocities:
            return super().reset(key)
        position_key, velocity_key = jax.random.split(key)
        qvel = self.reset_noise * jax.random.normal(velocity_key, (self.model.nv,))
        return super().reset(position_key)._replace(qvel=qvel)

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        """Return the values that `info` needs. `last` is the previous step's result, or empty at a reset."""
        return {}

    def info(self, qpos: jax.Array, measured: Info) -> Info:
        """Return at least the `info_keys`. Unlike `data.qpos` in a step, this `qpos` is not recentered."""
        return measured


class FreeRootTask(GymnasiumTask):
    """A task whose robot can translate freely over the floor."""

    keywords: tuple[str, ...] = (
        "ctrl_cost_weight",
        "reset_noise_scale",
        "exclude_current_positions_from_observation",
    )
    floor_axes = 2  # The number of leading horizontal coordinates in `qpos`. The height follows them.
    free_axes: tuple[int, ...] = (0, 1)
    ctrl_cost_weight = 0.1
    exclude_current_positions_from_observation = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not self.exclude_current_positions_from_observation:
            self.free_axes = ()

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return {"reward_ctrl": -self._control_cost(action)}

    def info(self, qpos: jax.Array, measured: Info) -> Info:
        height = qpos[self.floor_axes] - self.model.qpos0[self.floor_axes]
        return measured | make_position_info(qpos[: self.floor_axes]) | {"z_distance_from_origin": height}

    def _observed_positions(self, data: Data) -> jax.Array:
        return data.qpos[self.floor_axes * self.exclude_current_positions_from_observation :]

    def _control_cost(self, action: jax.Array) -> jax.Array:
        return self.ctrl_cost_weight * jnp.sum(action**2)


class LocomotionTask(FreeRootTask):
    """Rewards the velocity along x, and staying healthy."""

    keywords = (*FreeRootTask.keywords, "forward_reward_weight")
    forward_reward_weight = 1.0
    healthy_reward = 0.0
    terminate_when_unhealthy = True

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        position = self._get_floor_position(data)
        velocity = (position - last.get("position", position)) / self.dt
        return super().measure(last, data, action) | {
            "position": position - self._get_recentering_offset(data.qpos),  # In the next step's frame.
            **dict(zip(("x_velocity", "y_velocity"), velocity, strict=False)),
            "reward_forward": self.forward_reward_weight * velocity[0],
            "reward_survive": self._reward_for_health(data, ()),
        }

    def _get_floor_position(self, data: Data) -> jax.Array:
        """Return the horizontal position of the point whose velocity is rewarded."""
        return data.qpos[: self.floor_axes]

    def _get_recentering_offset(self, qpos: jax.Array) -> jax.Array:
        return qpos[: self.floor_axes] * bool(self.free_axes)

    def _reward_for_health(self, data: Data, memory: Memory) -> jax.Array:
        if self.terminate_when_unhealthy:  # Before v5, the terminal step counted as healthy.
            return self.healthy_reward * (self.is_v4 | ~self.terminated(data, memory))
        return self.healthy_reward * self._is_healthy(data)

    def _is_healthy(self, data: Data) -> jax.Array:
        return jnp.array(True)


class TerminatingLocomotionTask(LocomotionTask):
    """A locomotion task that terminates when the robot becomes unhealthy."""

    keywords = (*LocomotionTask.keywords, "healthy_reward", "terminate_when_unhealthy", "healthy_z_range")
    healthy_reward = 1.0
    healthy_z_range: Range

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return ~self._is_healthy(data) if self.terminate_when_unhealthy else jnp.array(False)

    @property
    def can_terminate(self) -> bool:
        return self.terminate_when_unhealthy

    def _is_healthy(self, data: Data) -> jax.Array:
        return is_within(data.qpos[self.floor_axes], *self.healthy_z_range)


class BodyVelocityTask(TerminatingLocomotionTask):
    """Rewards the velocity of a point that is not in `qpos`. The memory is its x offset from the root."""

    info_keys: tuple[str, ...] = (
        *("x_position", "y_position", "distance_from_origin", "x_velocity", "y_velocity"),
        *("reward_forward", "reward_ctrl", "reward_survive"),
    )

    def first_memory(self, memory: Memory, data: Data) -> Memory:
        return self._position(data) - data.qpos[0]

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return self.first_memory(memory, data)

    @abc.abstractmethod
    def _position(self, data: Data, axis: int = 0) -> jax.Array:
        """Return one coordinate of that point, from the last kinematics pass, which lags `qpos` slightly."""

    def _get_floor_position(self, data: Data) -> jax.Array:
        return jnp.array([self._position(data, axis) for axis in range(self.floor_axes)])

    def _reward_for_speed(self, before: Snapshot, data: Data) -> jax.Array:
        velocity = (self._position(data) - (before.qpos[0] + before.memory)) / self.dt
        return apply_weight(self.forward_reward_weight, velocity)


class InfoWrapper(Task):
    """Adds Gymnasium's `info` to a task. It is separate so that training does not compute `info`.

    Its memory is a pair: the task's memory, and the result of the task's `measure` in the last step.
    """

    def __init__(self, task: GymnasiumTask) -> None:
        self._task = task
        self.frame_skip, self.episode_steps = task.frame_skip, task.episode_steps
        self.free_axes, self.levels = task.free_axes, task.levels
        self.reset_keys = [key for key in task.info_keys if key in _RESET_INFO_KEYS and not task.is_v4]

    def info(self, qpos: jax.Array, memory: Memory) -> Info:
        """Return the `info` of the last step. After a reset, only the `reset_keys` are valid."""
        info = self._task.info(qpos, memory[1])
        return {key: info[key] for key in self._task.info_keys}

    def spec(self) -> mujoco.MjSpec:
        return self._task.spec()

    def reset(self, key: jax.Array) -> Snapshot:
        return self._task.reset(key)

    def first_memory(self, memory: Memory, data: Data) -> Memory:
        return self._task.first_memory(memory, data), self._task.measure({}, data, jnp.zeros(self.model.nu))

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return self._task.next_memory(memory[0], data, action), self._task.measure(memory[1], data, action)

    def observe(self, data: Data, memory: Memory) -> jax.Array | dict[str, jax.Array]:
        return self._task.observe(data, memory[0])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array | dict[str, jax.Array]:
        return self._task.reward(before._replace(memory=before.memory[0]), data, action)

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return self._task.terminated(data, memory[0])


def is_within(value: jax.Array, low: float, high: float) -> jax.Array:
    return ((low < value) & (value < high)).all()


def apply_weight(weight: float, value: jax.Array) -> jax.Array:
    """Multiply, unless `weight` is 1, which would add an operation to kernels and to fingerprints."""
    return value if weight == 1 else weight * value


def make_position_info(position: jax.Array) -> Info:
    coordinates = dict(zip(("x_position", "y_position"), position, strict=False))
    return coordinates | {"distance_from_origin": jnp.linalg.norm(position)}


def _validate_option(name: str, value: Any) -> None:
    if name.endswith("_range"):
        if len(value) != 2 or not value[0] <= value[1]:
            raise ValueError(f"the option {name} must be [low, high] with low <= high, not {list(value)}")
    elif name in ("frame_skip", "max_episode_steps"):
        if not 0 < value < 2**31:
            raise ValueError(f"the option {name} must be from 1 to {2**31 - 1:,}, not {value}")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"the option {name} must be finite, not {value}")
    elif name == "reset_noise_scale" and value < 0:
        raise ValueError(f"the option {name} must be at least 0, not {value}")


# Former names, which users' subclasses and copies of the built-in tasks import.
Robot, Runner, Faller, BodyRunner = FreeRootTask, LocomotionTask, TerminatingLocomotionTask, BodyVelocityTask
within, weighted, place_info = is_within, apply_weight, make_position_info
