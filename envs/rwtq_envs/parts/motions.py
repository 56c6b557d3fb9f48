"""Reference motions: clips as lookup tables at the control rate, and the sampling of their start frames."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts.clip_files import Clip

_BIN_FRAMES = 50  # The resolution of the failure counts, and the maximum lead of a start before a failure.
_MIN_WINDOW_EPISODES, _WINDOW_EPISODES_PER_BIN = 1000, 4  # The time constant of the failure counts.
_UNIFORM_WEIGHT = 0.1  # At this failure rate, half of the start frames are sampled uniformly.


class Frame(NamedTuple):
    """The state of the reference, and the world poses of its tracked bodies."""

    qpos: jax.Array
    qvel: jax.Array
    positions: jax.Array  # [bodies, 3]
    quaternions: jax.Array  # [bodies, 4]


class Motions:
    """All frames of `clips`, resampled to a period of `dt` and concatenated. `bodies` are body ids."""

    def __init__(self, clips: Sequence[Clip], model: mujoco.MjModel, bodies: np.ndarray, dt: float) -> None:
        trajectories = [_resample_clip(clip, model, dt) for clip in clips]
        self.lengths = np.array([len(qpos) for qpos in trajectories], np.int32)
        self.last_frames = np.cumsum(self.lengths, dtype=np.int32) - 1
        self.first_frames = self.last_frames - self.lengths + 1
        self.frame_count = int(self.lengths.sum())
        self._tables = [
            np.concatenate(arrays, dtype=np.float32)
            for arrays in zip(
                *(_compute_frames(qpos, model, bodies, dt) for qpos in trajectories), strict=True
            )
        ]

    def get_frame(self, frame: jax.Array, last_frame: jax.Array) -> Frame:
        """Look up `frame`. Beyond its clip's `last_frame`, the reference holds the final pose."""
        index = jnp.minimum(frame, last_frame)
        row = Frame(*(jnp.asarray(table)[index] for table in self._tables))
        return row._replace(qvel=jnp.where(frame > last_frame, 0, row.qvel))

    def sample_clip_start(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the first and last frame of a clip. Under `vmap`, the batch covers the clips evenly."""
        clip_count = len(self.lengths)
        clip = jnp.minimum((clip_count * _stratify(jax.random.uniform(key))).astype(int), clip_count - 1)
        return jnp.asarray(self.first_frames)[clip], jnp.asarray(self.last_frames)[clip]

    def init_failures(self) -> jax.Array:
        """Return zero failure counts, one for each bin of frames."""
        return jnp.zeros(-(-self.frame_count // _BIN_FRAMES))

    def update_failures(
        self, failures: jax.Array, frames: jax.Array, done: jax.Array, failed: jax.Array
    ) -> jax.Array:
        """Decay `failures` once for each episode that is `done`, and count the `frames` [n] that `failed`."""
        decay = jnp.exp(-done.sum() / _get_window_episodes(failures))
        return (decay * failures).at[frames // _BIN_FRAMES].add(failed.astype(float))

    def sample_start(self, key: jax.Array, failures: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a start frame, shortly before a frame that is weighted by `failures`, and its last frame."""
        bin_sample, frame_sample, lead_sample = jax.random.uniform(key, (3,))
        sizes = np.minimum(self.frame_count - _BIN_FRAMES * np.arange(len(failures)), _BIN_FRAMES)
        weights = failures + _UNIFORM_WEIGHT * _get_window_episodes(failures) * sizes / self.frame_count
        totals = jnp.cumsum(weights)
        bin_index = jnp.searchsorted(totals, bin_sample * totals[-1])
        frame = _BIN_FRAMES * bin_index + (frame_sample * jnp.asarray(sizes)[bin_index]).astype(int)
        clip = jnp.searchsorted(self.last_frames, frame)
        start = frame - 1 - (lead_sample * _BIN_FRAMES).astype(int)
        return jnp.maximum(start, jnp.asarray(self.first_frames)[clip]), jnp.asarray(self.last_frames)[clip]


def hash_clips(clips: Sequence[Clip]) -> str:
    """Hash the frame rates and the poses of `clips`, in order. Their paths are not hashed."""
    digest = hashlib.sha256()
    for clip in clips:
        digest.update(f"{clip.fps} {clip.qpos.shape}".encode() + clip.qpos.tobytes())
    return digest.hexdigest()[:16]


def _get_window_episodes(failures: jax.Array) -> int:
    return max(_MIN_WINDOW_EPISODES, _WINDOW_EPISODES_PER_BIN * len(failures))


@jax.custom_batching.custom_vmap
def _stratify(sample: jax.Array) -> jax.Array:
    """Return the uniform `sample`. Under `vmap`, return evenly spaced samples with one random offset."""
    return sample


@_stratify.def_vmap
def _(size: int, is_mapped: Sequence[bool], samples: jax.Array) -> tuple[jax.Array, bool]:
    return (jnp.arange(size) + samples[0]) / size, True


def _resample_clip(clip: Clip, model: mujoco.MjModel, dt: float) -> np.ndarray:
    """Return `qpos` [frames, nq] every `dt` seconds. The root's orientation is interpolated by slerp."""
    source, stride = clip.qpos.copy(), clip.fps * dt
    source[:, 3:7] /= np.linalg.norm(source[:, 3:7], axis=1, keepdims=True)
    times = stride * np.arange(int((len(source) - 1) / stride + 1e-6) + 1)  # In frames of the clip.
    if len(times) < 2:
        raise ValueError(f"the clip {clip.path} is invalid: at its fps, joint_pos lasts less than {dt:g} s")
    indices = np.minimum(times.astype(int), len(source) - 2)
    result, difference = source[indices], np.zeros(model.nv)
    for qpos, index, fraction in zip(result, indices, times - indices, strict=True):
        if fraction:
            mujoco.mj_differentiatePos(model, difference, 1, qpos, source[index + 1])
            mujoco.mj_integratePos(model, qpos, difference, fraction)
    return result


def _compute_frames(
    qpos: np.ndarray, model: mujoco.MjModel, bodies: np.ndarray, dt: float
) -> tuple[np.ndarray, ...]:
    """Return the fields of `Frame` for the trajectory `qpos`. Velocities are central differences."""
    count, data = len(qpos), mujoco.MjData(model)
    qvel = np.zeros((count, model.nv))
    positions, quaternions = (np.zeros((count, len(bodies), width), np.float32) for width in (3, 4))
    for index in range(count):
        before, after = max(index - 1, 0), min(index + 1, count - 1)
        mujoco.mj_differentiatePos(model, qvel[index], (after - before) * dt, qpos[before], qpos[after])
        data.qpos = qpos[index]
        mujoco.mj_kinematics(model, data)
        positions[index], quaternions[index] = data.xpos.take(bodies, 0), data.xquat.take(bodies, 0)
    return qpos, qvel, positions, quaternions
