"""Motion tracking for Unitree's G1, with observations, rewards and terminations after BeyondMimic's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rwtq_envs.parts import clip_files, motions, signals
from rwtq_envs.robots.g1_robot import DEFAULT_POSE, JOINT_COUNT, PELVIS, SIDES, G1Robot, validate_range
from rwtq_envs.task import Data, Memory, Named, SharedState, SharedStateTask, Snapshot, StepOutcomes

_END_LINKS, _OTHER_LINKS = ("ankle_roll", "wrist_yaw"), ("hip_roll", "knee", "shoulder_roll", "elbow")
_BODY_NAMES = "torso_link", *(f"{s}_{x}_link" for x in _END_LINKS + _OTHER_LINKS for s in SIDES), "pelvis"
_ANCHOR, _ANCHOR_AND_LIMB_ENDS = 0, slice(0, 5)  # Indices of `_BODY_NAMES`.
# The maximum offsets of the targets from the reference, in rad: legs, waist and arms.
_MAX_OFFSETS = np.array((1, 0.6, 0.6, 1, 1, 0.6) * 2 + (0.6, 1, 1) + (0.8, 0.8, 0.6, 0.6, 0.4, 0.4, 0.4) * 2)
_ACTION_SCALE = 0.5  # The unit of the action rate penalty, in rad.
_SOFT_LIMIT = 0.9  # The fraction of a joint's range that is free of penalty.
_MAX_HEIGHT_ERROR, _MAX_TILT_COSINE_ERROR = 0.25, 0.8
_NOISE_SCALES = {
    "anchor_position": 0.25,
    "anchor_orientation": 0.05,
    "velocity": 0.5,
    "gyro": 0.2,
    "joint_angles": 0.01,
    "joint_speeds": 0.5,
}
# The half-widths of the uniform noise on the initial state of a training episode.
_QPOS_NOISE = np.array((0.05, 0.05, 0.01) + (0.03,) * 4 + (0.1,) * JOINT_COUNT)
_QVEL_NOISE = np.array((0.5, 0.5, 0.2, 0.52, 0.52, 0.78) + (0,) * JOINT_COUNT)


class G1Tracking(SharedStateTask, G1Robot):
    """An action is the offset of each joint's target from its angle in the reference's next frame.

    The end of a clip is not a termination: the reference holds its final pose until the time limit.
    """

    settings = {"algo": "mb-rwtq", "gamma": 0.98, "episode_steps": 150}  # noqa: RUF012
    action_range = -_MAX_OFFSETS, _MAX_OFFSETS

    def __init__(self, clips: str = "", push_speed: float = 0.5, noise: float = 1.0) -> None:
        """Load the file or directory `clips`. Set the maximum push in m/s, and a sensor noise multiplier."""
        if not clips:
            raise ValueError(
                "motion tracking needs clips; pass --option clips=PATH, a .npz file or a directory"
            )
        validate_range(100, push_speed=push_speed, noise=noise)
        self.pushes = signals.Pushes(push_speed)
        self.noise = {name: noise * scale for name, scale in _NOISE_SCALES.items()}
        self.bodies = np.array([self.model.body(name).id for name in _BODY_NAMES])
        loaded = clip_files.load_clips(Path(clips).expanduser(), self.model)
        self.data_hash = motions.hash_clips(loaded)
        self.motions = motions.Motions(loaded, self.model, self.bodies, self.dt)
        self.episode_steps = int(self.motions.lengths.max()) - 1

    def reset(self, key: jax.Array) -> Snapshot:
        """Start at the first frame of a clip, as in evaluation. Training replaces the frame."""
        clip_key, model_key, key = jax.random.split(key, 3)
        frame, last_frame = self.motions.sample_clip_start(clip_key)
        memory = {
            "key": key,
            "frame": frame,
            "last_frame": last_frame,
            "last_action": jnp.zeros(JOINT_COUNT),
            "push": self.pushes.none(),
            "tracked_steps": 0,
            "position_error_sum": 0.0,
        }
        reference = self._get_reference(memory)
        return Snapshot(reference.qpos, reference.qvel, memory, self.sample_parameters(model_key))

    def init_shared_state(self) -> SharedState:
        return {"failures": self.motions.init_failures(), "is_training": True}

    def get_evaluation_shared_state(self) -> SharedState:
        return self.init_shared_state() | {"is_training": False}

    def update_shared_state(self, shared_state: SharedState, outcomes: StepOutcomes) -> SharedState:
        memory = outcomes.snapshot.memory
        frames = jnp.minimum(memory["frame"], memory["last_frame"])
        failures = self.motions.update_failures(
            shared_state["failures"], frames, outcomes.done, outcomes.terminated
        )
        return shared_state | {"failures": failures}

    def apply_shared_state(self, shared_state: SharedState, key: jax.Array, snapshot: Snapshot) -> Snapshot:
        frame_key, qpos_key, qvel_key = jax.random.split(key, 3)
        is_training, memory = shared_state["is_training"], snapshot.memory
        frame, last_frame = self.motions.sample_start(frame_key, shared_state["failures"])
        memory = memory | {
            "frame": jnp.where(is_training, frame, memory["frame"]),
            "last_frame": jnp.where(is_training, last_frame, memory["last_frame"]),
        }
        reference = self._get_reference(memory)
        qpos = reference.qpos + is_training * _QPOS_NOISE * jax.random.uniform(
            qpos_key, _QPOS_NOISE.shape, minval=-1
        )
        qvel = reference.qvel + is_training * _QVEL_NOISE * jax.random.uniform(
            qvel_key, _QVEL_NOISE.shape, minval=-1
        )
        return snapshot._replace(
            qpos=qpos.at[3:7].divide(jnp.linalg.norm(qpos[3:7])), qvel=qvel, memory=memory
        )

    def inputs(self, data: Data, memory: Memory, action: jax.Array) -> Named:
        return {
            "ctrl": self._get_reference(memory, 1).qpos[7:] + action,
            "xfrc_applied": self.pushes.xfrc_applied(memory["push"], self.model, PELVIS),
        }

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        key, push_key = jax.random.split(memory["key"])
        is_in_clip = memory["frame"] < memory["last_frame"]
        error = self._compute_mean_distance(data, self._get_reference(memory, 1))
        return memory | {
            "key": key,
            "frame": memory["frame"] + 1,
            "last_action": action,
            "push": self.pushes.after(memory["push"], push_key, self.dt),
            "tracked_steps": memory["tracked_steps"] + is_in_clip,
            "position_error_sum": memory["position_error_sum"] + is_in_clip * error,
        }

    def observe(self, data: Data, memory: Memory) -> Named:
        reference, anchor = self._get_reference(memory, 1), self.bodies[_ANCHOR]
        parts = {
            "reference_angles": reference.qpos[7:] - DEFAULT_POSE,
            "reference_speeds": reference.qvel[6:],
            "anchor_position": (reference.positions[_ANCHOR] - data.xpos[anchor]) @ data.xmat[anchor],
            "anchor_orientation": _compute_axes(reference.quaternions[_ANCHOR])[:2] @ data.xmat[anchor],
            "velocity": data.qvel[:3] @ data.xmat[PELVIS],
            "gyro": data.qvel[3:6],
            "gravity": -data.xmat[PELVIS, 2],
            "joint_angles": data.qpos[7:] - DEFAULT_POSE,
            "joint_speeds": data.qvel[6:],
            "last_action": memory["last_action"],
        }
        return signals.noisy(jax.random.fold_in(memory["key"], 2), parts, self.noise)

    def observe_for_critic(self, data: Data, memory: Memory) -> Named:
        reference, anchor = self._get_reference(memory), self.bodies[_ANCHOR]
        position_errors, _ = self._compute_body_errors(data, reference)
        return {
            "anchor_error": (reference.positions[_ANCHOR] - data.xpos[anchor]) @ data.xmat[anchor],
            "velocity_error": (reference.qvel[:3] - data.qvel[:3]) @ data.xmat[PELVIS],
            "limb_errors": position_errors[_ANCHOR_AND_LIMB_ENDS] @ data.xmat[anchor],
        }

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        reference, anchor = self._get_reference(before.memory, 1), self.bodies[_ANCHOR]
        position_errors, squared_angles = self._compute_body_errors(data, reference)
        anchor_distance = jnp.sum((reference.positions[_ANCHOR] - data.xpos[anchor]) ** 2)
        anchor_angle = _compute_squared_angles(reference.quaternions[_ANCHOR], data.xquat[anchor])
        speed_errors = (reference.qvel - data.qvel) ** 2
        low, high = self.model.jnt_range[1:].T
        limit_excess = abs(data.qpos[7:] - (low + high) / 2) - _SOFT_LIMIT * (high - low) / 2
        return {
            "anchor_position": 0.5 * jnp.exp(-anchor_distance / 0.3**2),
            "anchor_orientation": 0.5 * jnp.exp(-anchor_angle / 0.4**2),
            "body_position": jnp.exp(-jnp.sum(position_errors**2, axis=1).mean() / 0.3**2),
            "body_orientation": jnp.exp(-squared_angles.mean() / 0.4**2),
            "linear_velocity": jnp.exp(-speed_errors[:3].sum()),
            "angular_velocity": jnp.exp(-(speed_errors[3:6].sum() + speed_errors[6:].mean()) / np.pi**2),
            "action_rate": -0.1 * jnp.sum(((action - before.memory["last_action"]) / _ACTION_SCALE) ** 2),
            "joint_limits": -10 * jnp.sum(jnp.maximum(limit_excess, 0)),
        }

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        reference = self._get_reference(memory)
        height_errors = (reference.positions[:, 2] - data.xpos[self.bodies, 2])[_ANCHOR_AND_LIMB_ENDS]
        tilt_error = (
            _compute_axes(reference.quaternions[_ANCHOR])[2, 2] - data.xmat[self.bodies[_ANCHOR], 2, 2]
        )
        return (abs(height_errors).max() > _MAX_HEIGHT_ERROR) | (abs(tilt_error) > _MAX_TILT_COSINE_ERROR)

    def measures(self, data: Data, memory: Memory) -> Named:
        is_past_end, is_at_end = (
            memory["frame"] > memory["last_frame"],
            memory["frame"] == memory["last_frame"],
        )
        # Past the clip's end, repeating the mean error keeps the episode's mean equal to the clip's.
        mean_error = memory["position_error_sum"] / jnp.maximum(memory["tracked_steps"], 1)
        error = self._compute_mean_distance(data, self._get_reference(memory))
        return {
            "success_rate": is_past_end | (is_at_end & ~self.terminated(data, memory)),
            "body_position_error": jnp.where(is_past_end, mean_error, error),
        }

    def _get_reference(self, memory: Memory, steps_ahead: int = 0) -> motions.Frame:
        return self.motions.get_frame(memory["frame"] + steps_ahead, memory["last_frame"])

    def _compute_body_errors(self, data: Data, reference: motions.Frame) -> tuple[jax.Array, jax.Array]:
        """Return position errors [bodies, 3] and squared angles [bodies], without the drift of the anchor.

        The reference is first moved to the horizontal position and the heading of the robot's anchor.
        """
        positions, quaternions = data.xpos[self.bodies], data.xquat[self.bodies]
        # The twist about the vertical axis of the rotation from the reference's anchor to the robot's.
        anchor, reference_anchor = quaternions[_ANCHOR], reference.quaternions[_ANCHOR]
        twist = jnp.array([anchor @ reference_anchor, anchor @ _multiply_by_k(reference_anchor)])
        w, z = twist / jnp.sqrt(twist @ twist + 1e-12)
        cos, sin = w * w - z * z, 2 * w * z
        offsets = (reference.positions - reference.positions[_ANCHOR])[:, :2] @ jnp.array(
            [[cos, sin], [-sin, cos]]
        )
        targets = jnp.column_stack([positions[_ANCHOR, :2] + offsets, reference.positions[:, 2]])
        target_quaternions = w * reference.quaternions + z * _multiply_by_k(reference.quaternions)
        return targets - positions, _compute_squared_angles(target_quaternions, quaternions)

    def _compute_mean_distance(self, data: Data, reference: motions.Frame) -> jax.Array:
        position_errors, _ = self._compute_body_errors(data, reference)
        return jnp.sqrt(jnp.sum(position_errors**2, axis=1) + 1e-12).mean()  # Its gradient is finite at zero.


def _multiply_by_k(quaternions: jax.Array) -> jax.Array:
    """Return the product of the quaternion (0, 0, 0, 1) and `quaternions` [..., 4]."""
    return quaternions[..., ::-1] * np.array([-1, -1, 1, 1])


def _compute_squared_angles(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return `(2 sin(angle / 2))**2` between unit quaternions, a smooth approximation of `angle**2`."""
    return 4 * (1 - jnp.sum(first * second, axis=-1) ** 2)


def _compute_axes(quaternion: jax.Array) -> jax.Array:
    """Return the x, y and z axes of the rotation `quaternion` as the rows of a matrix [3, 3]."""
    w, vector = quaternion[0], quaternion[1:]
    return (
        (2 * w * w - 1) * jnp.eye(3) + 2 * jnp.outer(vector, vector) + 2 * w * jnp.cross(vector, jnp.eye(3))
    )
