"""Velocity tracking for legged robots, with domain randomization, sensor noise, action delay and pushes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts import models, servos, signals, symmetry, terrain
from rwtq_envs.parts.feet import Feet
from rwtq_envs.task import Data, Memory, Named, Parameters, Snapshot, Task, is_inherited_from_built_in

_TRUNK = 1  # The body with the free joint.
_NOISE_SCALES = {"gyro": 0.2, "gravity": 0.05, "joint_angles": 0.01, "joint_speeds": 1.0}
_COMMAND_SECONDS, _STANDING_PROBABILITY = 5.0, 0.1
_SERVO_LAG, _MAX_TIMESTEP = 0.03, 0.005  # Seconds.


class Joystick(Task):
    """An action is a target angle for each of the first `joints` hinges. Other joints hold the keyframe."""

    frame_skip = 10
    command_ranges = {"forward": (-1.0, 1.0), "sideways": (-0.5, 0.5), "turn": (-1.0, 1.0)}  # noqa: RUF012
    # A command is reached within one stride, and the action is small relative to the critics' input.
    settings = {"gamma": 0.96, "action_gain": 3}  # noqa: RUF012
    ground = terrain.Flat()
    scan = np.zeros((1, 2))  # The (forward, left) offsets of the critics' height scan, in m.

    joints: int  # The number of controlled joints.
    reach: float | Sequence[float]  # The maximum offset of a target from the keyframe's angle.
    soles: Sequence[Sequence[str]]  # The geom names of each foot.
    sides: Sequence[tuple[str, str]]  # Name prefixes of mirrored joints and soles.
    gait: Sequence[float]  # Each foot's lift-off phase, in [0, 1). Mirrored feet are 0.5 apart.
    strides_per_second: float  # The gait frequency, in Hz.
    foot_lift: float  # The target swing height, in m.
    bend: Sequence[float]  # The offsets of one leg's joint targets that lift its foot by `foot_lift`.
    overreach = 1.0  # Scales the reference action's step length, for soft servos that undershoot.
    fallen_height: float  # An episode terminates below this trunk height, in m.

    def __init__(self, push_speed: float = 0.5, noise: float = 1.0, longest_delay: int = 1) -> None:
        """Set the maximum push in m/s, a multiplier of all sensor noise, and the maximum delay in steps."""
        for name, value in ("push_speed", push_speed), ("noise", noise):
            if not 0 <= value <= 100:
                raise ValueError(f"{name} must be from 0 to 100, not {value}")
        if longest_delay not in (0, 1, 2):
            raise ValueError(f"longest_delay must be 0, 1 or 2, not {longest_delay}")
        self.pushes, self.longest_delay = signals.Pushes(push_speed), int(longest_delay)
        self.noise = {name: noise * scale for name, scale in _NOISE_SCALES.items()}

    def simplify(self, spec: mujoco.MjSpec) -> str:
        models.keep_sole_contacts(spec, self.soles)
        # Keep the model's impratio: a policy trained with more foot slip trips in the original model.
        spec.option.cone = mujoco.mjtCone.mjCONE_PYRAMIDAL
        spec.option.timestep = self.dt / math.ceil(self.dt / _MAX_TIMESTEP - 1e-6)
        return f"only the feet collide with the ground, and a {1000 * spec.option.timestep:.3g} ms timestep"

    @functools.cached_property
    def action_range(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pose - self.reach, self.pose + self.reach

    @functools.cached_property
    def pose(self) -> np.ndarray:
        """The default joint angles [joints], from the keyframe."""
        return self.home.qpos[7 : 7 + self.joints]

    @functools.cached_property
    def feet(self) -> Feet:
        return Feet(self.model, self.soles, self.ground)

    def reset(self, key: jax.Array) -> Snapshot:
        level_key, key = jax.random.split(key)
        return self.start(key, jax.random.randint(level_key, (), 0, self.ground.levels))

    def start(self, key: jax.Array, level: jax.Array) -> Snapshot:
        """Sample an initial state on the terrain difficulty `level`."""
        position_key, pose_key, command_key, delay_key, model_key, key = jax.random.split(key, 6)
        samples = jax.random.uniform(pose_key, (2 + self.joints,), minval=-1)
        position, half_yaw = self.ground.start(position_key, level), jnp.pi / 2 * samples[0]
        qpos = jnp.array(self.home.qpos).at[7 : 7 + self.joints].add(0.05 * samples[2:]).at[:2].set(position)
        qpos = qpos.at[3].set(jnp.cos(half_yaw)).at[6].set(jnp.sin(half_yaw))
        terrain_heights = self.ground.scan(qpos, self.home.geom_xpos[self.feet.geoms.ravel(), :2]) + qpos[2]
        memory = {
            "key": key,
            "level": level,
            "command": self.command(command_key),
            "is_steered": False,
            "stride": (1 + samples[1]) / 2,
            "actions": signals.history(self.pose, 2),
            "delay": jax.random.randint(delay_key, (), 0, self.longest_delay + 1),
            "push": self.pushes.none(),
        }
        qpos = qpos.at[2].add(terrain_heights.max() + 0.02)
        return Snapshot(qpos, jnp.zeros(self.model.nv), memory, self.randomized(model_key))

    def command(self, key: jax.Array) -> jax.Array:
        """Sample a command [3]: forward and lateral velocity in m/s, and yaw rate in rad/s."""
        return signals.sample_command(key, self.command_ranges, _STANDING_PROBABILITY)

    def with_command(self, memory: Memory, command: jax.Array) -> Memory:
        return memory | {"command": command, "is_steered": True}

    def randomized(self, key: jax.Array) -> Parameters:
        """Sample one episode's domain randomization: friction, masses, center of mass and servo gains."""
        model, keys = self.model, iter(jax.random.split(key, 5))

        def sample(low: float, high: float, *shape: int) -> jax.Array:
            return jax.random.uniform(next(keys), shape, minval=low, maxval=high)

        gains = sample(0.9, 1.1, model.nu, 1)
        return {
            "geom_friction": jnp.array(model.geom_friction).at[self.feet.geoms, 0].set(sample(0.5, 1.25)),
            "body_mass": (model.body_mass * sample(0.9, 1.2, model.nbody)).at[_TRUNK].add(sample(-1, 2)),
            "body_ipos": jnp.array(model.body_ipos).at[_TRUNK].add(sample(-0.03, 0.03, 3)),
            "actuator_gainprm": gains * model.actuator_gainprm,
            "actuator_biasprm": gains * model.actuator_biasprm,
        }

    def inputs(self, data: Data, memory: Memory, action: jax.Array) -> Named:
        targets = signals.delayed(action, memory["actions"], memory["delay"])
        return {
            "ctrl": self._compute_ctrl(targets),
            "xfrc_applied": self.pushes.xfrc_applied(memory["push"], self.model, _TRUNK),
        }

    def first_memory(self, memory: Memory, data: Data) -> Memory:
        return memory | {"feet": self.feet.first(data), "error": 0.0, "mean_error": 0.0, "has_fallen": False}

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        key, resample_key, command_key, push_key = jax.random.split(memory["key"], 4)
        resample = (jax.random.uniform(resample_key) < self.dt / _COMMAND_SECONDS) & ~memory["is_steered"]
        error = self.velocity_error(data, memory["command"])
        return memory | {
            "key": key,
            "command": jnp.where(resample, self.command(command_key), memory["command"]),
            "stride": (memory["stride"] + self.strides_per_second * self.dt) % 1,
            "actions": signals.remember(memory["actions"], action),
            "push": self.pushes.after(memory["push"], push_key, self.dt),
            "feet": self.feet.after(memory["feet"], data, self.dt),
            "is_steered": False,
            "has_fallen": (data.xmat[_TRUNK, 2, 2] < 0.5) | (self.clearance(data) < self.fallen_height),
            "error": error,
            "mean_error": memory["mean_error"] + (error - memory["mean_error"]) * self.dt / _COMMAND_SECONDS,
        }

    def observe(self, data: Data, memory: Memory) -> Named:
        angle = 2 * jnp.pi * memory["stride"]
        parts = {
            "gyro": data.qvel[3:6],
            "gravity": -data.xmat[_TRUNK, 2],
            "joint_angles": data.qpos[7 : 7 + self.joints],
            "joint_speeds": data.qvel[6 : 6 + self.joints],
            "command": memory["command"],
            "clock": jnp.array([jnp.sin(angle), jnp.cos(angle)]),
            "last_actions": memory["actions"],
        }
        return signals.noisy(jax.random.fold_in(memory["key"], 4), parts, self.noise)

    def observe_for_critic(self, data: Data, memory: Memory) -> Named:
        return {
            "velocity": self.velocity(data),
            "foot_heights": memory["feet"].heights,
            "scan": self.ground.scan(data.qpos, self.scan),
            "delay": memory["delay"],
        }

    def mirror(self, parts: Named) -> Named:
        names = [self.model.joint(1 + k).name for k in range(self.joints)]
        sole_names = [sole[0] for sole in self.soles]
        for prefix in (prefix for pair in self.sides for prefix in pair):
            if not any(name.startswith(prefix) for name in names + sole_names):
                raise ValueError(f"the case-sensitive prefix {prefix!r} in sides matches no joint or sole")
        joints = symmetry.MirroredJoints(self.model, names, *self.sides)
        feet = symmetry.other_sides(sole_names, *self.sides)
        return {
            **{name: joints(parts[name]) for name in ("action", "joint_angles", "joint_speeds")},
            **{name: parts[name] * symmetry.VECTOR for name in ("gravity", "velocity")},
            "gyro": parts["gyro"] * symmetry.SPIN,
            "command": parts["command"] * np.array([1, -1, -1]),
            "clock": -parts["clock"],
            "last_actions": joints(parts["last_actions"].reshape(-1, self.joints)),
            "foot_heights": parts["foot_heights"][feet],
            "scan": parts["scan"][symmetry.find_mirrored_points(self.scan)],
        }

    def guide(self, parts: Named) -> jax.Array:
        """Step in place, and sweep each leg back and forth in proportion to the command."""
        command, phase = parts["command"], jnp.arctan2(*parts["clock"]) / (2 * jnp.pi)
        phase += _SERVO_LAG * self.strides_per_second
        # The stance phase lasts half a stride, and is centered on the foot's nominal position.
        foot_offsets = -jnp.cos(2 * jnp.pi * (phase - np.array(self.gait))) / (4 * self.strides_per_second)
        sweep = self.overreach * (self.feet.joints_for(self.home)[: self.joints] * command).sum(axis=1)
        return self.stepping(phase, command) + jnp.repeat(foot_offsets, len(self.bend)) * sweep

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        command, phase, gyro = before.memory["command"], before.memory["stride"], data.qvel[3:6]
        feet = self.feet.after(before.memory["feet"], data, self.dt)
        lift_errors = jnp.clip(feet.heights / self.foot_lift, 0, 1.2) - self.lift(phase, command)
        # A reward on the action itself is learned quickly. Without it, some seeds keep a shuffling gait.
        reference = self.stepping(phase + _SERVO_LAG * self.strides_per_second, command)
        tilt, sag = data.xmat[_TRUNK, 2, :2], self.clearance(data) - self.home.qpos[2]
        # Mostly positive terms, so that falling neither pays nor outweighs the gain from a better gait.
        return {
            "velocity": 3 * jnp.exp(-3 * self.velocity_error(data, command)),
            "turn": 1.5 * jnp.exp(-2 * abs(gyro[2] - command[2])),
            "gait": 2 * jnp.exp(-5 * jnp.mean(lift_errors**2)),
            "pose": 3 - 5 * jnp.mean(((action - reference) / np.array(self.reach)) ** 2),
            "level": 0.5 * jnp.exp(-25 * _sum_squares(tilt) - 125 * sag**2 - 0.05 * _sum_squares(gyro[:2])),
            "slip": -0.05 * _sum_squares(feet.velocities[:, :2] * feet.in_contact[:, None]),
            "smooth": -0.25 * _sum_squares(action - before.memory["actions"][0]),
        }

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return memory["has_fallen"]

    def measures(self, data: Data, memory: Memory) -> Named:
        return {"velocity_error": memory["error"], "fall_rate": memory["has_fallen"]}

    def lift(self, stride: jax.Array, command: jax.Array) -> jax.Array:
        """Return each foot's target height [feet], as a fraction of `foot_lift`, at gait phase `stride`."""
        return jnp.maximum(jnp.sin(2 * jnp.pi * (stride - np.array(self.gait))), 0) * command.any()

    def stepping(self, stride: jax.Array, command: jax.Array) -> jax.Array:
        """Return targets [joints] that step in place. Stance legs extend slightly, to carry the weight."""
        self._validate_leg_order()
        return self.pose + jnp.outer(self.lift(stride, command) - 0.25, jnp.array(self.bend)).ravel()

    def velocity(self, data: Data) -> jax.Array:
        """Return the trunk's linear velocity [3] in the trunk frame."""
        return data.qvel[:3] @ data.xmat[_TRUNK]

    def velocity_error(self, data: Data, command: jax.Array) -> jax.Array:
        """Return the distance between the horizontal velocity and the command, in m/s."""
        return jnp.linalg.norm(self.velocity(data)[:2] - command[:2])

    def clearance(self, data: Data) -> jax.Array:
        """Return the trunk's height above the mean terrain height under the feet."""
        return data.qpos[2] - self.ground.height(data.geom_xpos[self.feet.geoms]).mean()

    def _compute_ctrl(self, targets: jax.Array) -> jax.Array:
        """Route each joint's target angle to its servo, whatever the order and the gears of the actuators."""
        indices, scales = np.arange(self.joints), np.ones(self.joints)
        try:
            indices, scales = servos.find_servos(self.model, range(1, 1 + self.joints))
        except ValueError:
            if is_inherited_from_built_in(self, "inputs"):  # An override may convert the targets to torques.
                raise
        if np.array_equal(indices, np.arange(self.joints)) and np.allclose(scales, 1):
            return jnp.concatenate([targets, self.home.ctrl[self.joints :]])
        return jnp.array(self.home.ctrl).at[indices].set(scales * targets)

    def _validate_leg_order(self) -> None:
        """Require the joints to be grouped by leg in the order of `soles`, as `bend` and `gait` assume."""
        model = self.model
        for leg, geom_id in enumerate(self.feet.geoms[:, 0]):
            chain = [model.geom_bodyid[geom_id]]
            while chain[-1]:
                chain.append(model.body_parentid[chain[-1]])
            for joint_id in 1 + leg * len(self.bend) + np.flatnonzero(self.bend):
                if model.jnt_bodyid[joint_id] not in chain:
                    raise ValueError(
                        f"bend applies to joint {model.joint(joint_id).name!r}, which does not move sole "
                        f"{self.soles[leg][0]!r}. The legs' joints must come first, in the order of soles"
                    )


def _sum_squares(values: jax.Array) -> jax.Array:
    return jnp.sum(values**2)
