"""Holosoma's velocity tracking task for Unitree's G1, with the rewards of its FastSAC preset."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rwtq_envs.parts import signals, symmetry, terrain
from rwtq_envs.robots.g1_robot import DEFAULT_POSE, JOINT_COUNT, PELVIS, SIDES, G1Robot, validate_range
from rwtq_envs.task import Data, Memory, Named, Snapshot

_MAX_OFFSETS = np.array(
    (1.5, 0.6, 0.5, 1.0, 1.2, 0.6) * 2 + (0.4, 0.6, 0.8) + (0.4,) * 14
)  # From the default pose, in rad.
_POSE_WEIGHTS = np.array((0.01, 1, 5, 0.01, 5, 5) * 2 + (50,) * 17)
_ACTION_SCALE = 0.25  # The target offset per unit of Holosoma's action, in rad.
_NOISE_SCALES = {"joint_angles": 0.01, "joint_speeds": 0.1}
_COMMAND_STEPS, _STANDING_PROBABILITY = 500, 0.2
_SWING_HEIGHT, _SOLE_DEPTH, _MIN_FOOT_SPACING = 0.09, 0.037, 0.15  # Meters.
_SPAWN_HEIGHT = 0.8  # Of the pelvis, in m.
_SPAWN_GRID = np.array([(x, y) for x in (-0.1, 0, 0.1, 0.2) for y in (-0.15, -0.08, 0.08, 0.15)])


class G1Velocity(G1Robot):
    """An action is the target angle of each of the 29 joints. Rewards omit Holosoma's factor `dt`."""

    settings = {"algo": "mb-rwtq", "gamma": 0.98}  # noqa: RUF012
    command_ranges = {"forward": (-1.0, 1.0), "sideways": (-1.0, 1.0), "turn": (-1.0, 1.0)}  # noqa: RUF012
    action_range = DEFAULT_POSE - _MAX_OFFSETS, DEFAULT_POSE + _MAX_OFFSETS
    strides_per_second = 1.0  # The mean gait frequency, in Hz.
    scan = np.zeros((1, 2))  # The (forward, left) offsets of the critics' height scan, in m.

    def __init__(
        self, penalty_scale: float = 0.5, push_speed: float = 1.0, noise: float = 1.0, longest_delay: int = 1
    ) -> None:
        """Set multipliers of the penalties and the sensor noise, and the maximum push (m/s) and delay."""
        validate_range(100, penalty_scale=penalty_scale, push_speed=push_speed, noise=noise)
        if longest_delay not in (0, 1):
            raise ValueError(f"longest_delay must be 0 or 1, not {longest_delay}")
        self.penalty_scale, self.longest_delay = penalty_scale, int(longest_delay)
        self.pushes = signals.VelocityPushes(push_speed)
        self.noise = {name: noise * scale for name, scale in _NOISE_SCALES.items()}

    @functools.cached_property
    def foot_bodies(self) -> np.ndarray:
        return np.array([self.model.body(f"{side}_ankle_roll_link").id for side in SIDES])

    def reset(self, key: jax.Array) -> Snapshot:
        keys = iter(jax.random.split(key, 9))
        pose = DEFAULT_POSE * jax.random.uniform(next(keys), (JOINT_COUNT,), minval=0.5, maxval=1.5)
        position = self.ground.start(next(keys), jnp.array(0))
        height = _SPAWN_HEIGHT + self.ground.height(position + _SPAWN_GRID).max()
        qpos = jnp.concatenate([position, jnp.array([height, 1, 0, 0, 0]), pose])
        root_velocity = jax.random.uniform(next(keys), (6,), minval=-0.5, maxval=0.5)
        memory = {
            "key": next(keys),
            "step": 0,
            **self._sample_command(next(keys)),
            "is_steered": False,
            "phase": jax.random.uniform(next(keys)),  # Of the left foot, in gait cycles.
            "last_action": jnp.array(DEFAULT_POSE),
            "delay": jax.random.randint(next(keys), (), 0, self.longest_delay + 1),
            "push": self.pushes.init_state(next(keys)),
            "velocity_error": 0.0,
            "tracking_rewards": jnp.zeros(2),
            "tracking_reward_sums": jnp.zeros(2),
        }
        qvel = jnp.concatenate([root_velocity, jnp.zeros(JOINT_COUNT)])
        return Snapshot(qpos, qvel, memory, self.sample_parameters(next(keys)))

    def with_command(self, memory: Memory, command: jax.Array) -> Memory:
        return memory | {"command": command, "is_steered": True}

    def inputs(self, data: Data, memory: Memory, action: jax.Array) -> Named:
        return {
            "ctrl": jnp.where(memory["delay"] == 0, action, memory["last_action"]),
            "xfrc_applied": self.pushes.compute_forces(memory["push"], self.model),
        }

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        key, command_key, push_key = jax.random.split(memory["key"], 3)
        step = memory["step"] + 1
        resample = (step % _COMMAND_STEPS == 0) & ~memory["is_steered"]
        sampled = self._sample_command(command_key)
        rewards = self._compute_tracking_rewards(data, memory["command"])
        return memory | {
            "key": key,
            "step": step,
            **{name: jnp.where(resample, value, memory[name]) for name, value in sampled.items()},
            "is_steered": False,
            "phase": (memory["phase"] + memory["gait_frequency"] * self.dt) % 1,
            "last_action": action,
            "push": self.pushes.advance_state(memory["push"], push_key, data.qvel[:2], self.dt),
            "velocity_error": _compute_norm(_get_velocity(data)[:2] - memory["command"][:2]),
            "tracking_rewards": rewards,
            "tracking_reward_sums": memory["tracking_reward_sums"] + rewards,
        }

    def observe(self, data: Data, memory: Memory) -> Named:
        angles = 2 * jnp.pi * _compute_foot_phases(memory)
        parts = {
            "gyro": data.qvel[3:6],
            "gravity": -data.xmat[PELVIS, 2],
            "joint_angles": data.qpos[7 : 7 + JOINT_COUNT] - DEFAULT_POSE,
            "joint_speeds": data.qvel[6 : 6 + JOINT_COUNT],
            "command": memory["command"],
            "clock": jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=1),
            "last_action": memory["last_action"] - DEFAULT_POSE,
        }
        return signals.noisy(jax.random.fold_in(memory["key"], 3), parts, self.noise)

    def observe_for_critic(self, data: Data, memory: Memory) -> Named:
        return {
            "velocity": _get_velocity(data),
            "foot_heights": self._compute_foot_heights(data),
            "scan": self.ground.scan(data.qpos, self.scan),
        }

    def mirror(self, parts: Named) -> Named:
        mirror_joints = symmetry.MirroredJoints(self.model, self.joint_names, SIDES)
        joint_groups = "action", "joint_angles", "joint_speeds", "last_action"
        return {
            **{name: mirror_joints(parts[name]) for name in joint_groups},
            **{name: parts[name] * symmetry.VECTOR for name in ("gravity", "velocity")},
            "gyro": parts["gyro"] * symmetry.SPIN,
            "command": parts["command"] * np.array([1, -1, -1]),
            "clock": parts["clock"].reshape(2, 2)[::-1],
            "foot_heights": parts["foot_heights"][::-1],
            "scan": parts["scan"][symmetry.find_mirrored_points(self.scan)],
        }

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        memory, pelvis_axes = before.memory, data.xmat[PELVIS]
        linear_tracking, yaw_tracking = self._compute_tracking_rewards(data, memory["command"])
        rise = 1 - abs(2 * _compute_foot_phases(memory) - 1)
        height_errors = self._compute_foot_heights(data) - _SWING_HEIGHT * rise**2 * (3 - 2 * rise)
        left_foot, right_foot = data.xpos[self.foot_bodies]
        (cos, sin), (x, y) = (
            pelvis_axes[:2, 0] / _compute_norm(pelvis_axes[:2, 0]),
            (left_foot - right_foot)[:2],
        )
        penalties = {
            "roll_pitch_rate": jnp.sum(data.qvel[3:5] ** 2),
            "tilt": 10 * jnp.sum(pelvis_axes[2, :2] ** 2),
            "action_rate": 2 * jnp.sum(((action - memory["last_action"]) / _ACTION_SCALE) ** 2),
            "pose": 0.5 * jnp.sum(_POSE_WEIGHTS * (data.qpos[7 : 7 + JOINT_COUNT] - DEFAULT_POSE) ** 2),
            # The distance is signed, so crossed feet are penalized too.
            "close_feet": 10.0 * (cos * y - sin * x < _MIN_FOOT_SPACING),
            "foot_tilt": 5 * jnp.sum(_compute_norm(data.xmat[self.foot_bodies, 2, :2])),
        }
        return {
            "linear_tracking": linear_tracking,
            "yaw_tracking": yaw_tracking,
            "foot_height": 5 * jnp.exp(-jnp.sum(height_errors**2) / 0.008),
            "alive": jnp.array(10.0),
            **{name: -self.penalty_scale * penalty for name, penalty in penalties.items()},
        }

    def measures(self, data: Data, memory: Memory) -> Named:
        # Holosoma divides an episode's reward sum by the time limit, so a fall lowers it. These values are
        # the increments of `step * sum / episode_steps`, whose mean over an episode is that quotient.
        increments = memory["tracking_reward_sums"] + (memory["step"] - 1) * memory["tracking_rewards"]
        linear_tracking, yaw_tracking = increments / self.episode_steps
        return {
            "velocity_error": memory["velocity_error"],
            "fall_rate": self.terminated(data, memory),
            "linear_tracking_reward": linear_tracking,
            "yaw_tracking_reward": yaw_tracking,
        }

    def _sample_command(self, key: jax.Array) -> Named:
        command_key, frequency_key = jax.random.split(key)
        low, high = 0.8 * self.strides_per_second, 1.2 * self.strides_per_second
        return {
            "command": signals.sample_command(command_key, self.command_ranges, _STANDING_PROBABILITY),
            "gait_frequency": jax.random.uniform(frequency_key, minval=low, maxval=high),
        }

    def _compute_tracking_rewards(self, data: Data, command: jax.Array) -> jax.Array:
        """Return the rewards [2] for the linear velocity and the yaw rate."""
        linear_error, yaw_error = _get_velocity(data)[:2] - command[:2], data.qvel[5] - command[2]
        return jnp.array([2, 1.5]) * jnp.exp(-jnp.array([jnp.sum(linear_error**2), yaw_error**2]) / 0.25)

    def _compute_foot_heights(self, data: Data) -> jax.Array:
        """Return the heights [2] above the terrain of the point on each sole that is under the ankle."""
        points = data.xpos[self.foot_bodies] - _SOLE_DEPTH * data.xmat[self.foot_bodies, :, 2]
        return points[:, 2] - self.ground.height(points)


class G1VelocityRough(G1Velocity):
    """The task on Holosoma's terrain. The policy gets no height scan."""

    scan = np.array([(0, 0), (0.3, 0), (-0.3, 0), (0, 0.3), (0, -0.3)])

    def __init__(self, terrain_scale: float = 0.5, **options: Any) -> None:
        """Set the multiplier of the terrain's heights. Holosoma's thresholds apply at 0.5."""
        super().__init__(**options)
        validate_range(2, terrain_scale=terrain_scale)
        self.ground = terrain.Tiles(terrain_scale)


def _get_velocity(data: Data) -> jax.Array:
    """Return the pelvis's linear velocity [3] in its own frame."""
    return data.qvel[:3] @ data.xmat[PELVIS]


def _compute_foot_phases(memory: Memory) -> jax.Array:
    """Return each foot's phase [2] in cycles: 0.5 at the top of its swing, and 0 under a zero command."""
    is_moving = (abs(memory["command"]) >= 0.01).any()
    return jnp.where(is_moving, (memory["phase"] + np.array([0, 0.5])) % 1, 0)


def _compute_norm(vectors: jax.Array) -> jax.Array:
    """Return the Euclidean norm along the last axis, with a finite gradient at zero."""
    return jnp.sqrt(jnp.sum(vectors**2, axis=-1) + 1e-12)
