"""Divergence criteria and render poses. Evaluation workers import this module, so it must not need JAX."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

MAX_SPEED = 1e4  # Bound on |qvel|. It detects a divergence before its rewards dominate the reward scale.
_WARNING, _STATE = mujoco.mjtWarning, mujoco.mjtState
_INSTABILITY_WARNINGS = slice(int(_WARNING.mjWARN_BADQPOS), int(_WARNING.mjWARN_BADCTRL) + 1)
_POSE_FIELDS = _STATE.mjSTATE_QPOS | _STATE.mjSTATE_MOCAP_POS | _STATE.mjSTATE_MOCAP_QUAT


def has_diverged(data: mujoco.MjData) -> bool:
    """Return whether the simulation is unstable, or MuJoCo has auto-reset it since `mj_resetData`."""
    return any(data.warning.number[_INSTABILITY_WARNINGS].tolist()) or not abs(data.qvel).max() < MAX_SPEED


def rank_evaluation(metrics: Mapping[str, Any]) -> tuple[bool, float, bool]:
    """Return the sort key for the best policy. A return is unreliable if most episodes diverged."""
    diverged = metrics.get("eval_diverged_episodes", 0)
    return 2 * diverged <= metrics.get("eval_episodes", diverged), metrics["eval_return"], not diverged


def get_pose(data: mujoco.MjData) -> np.ndarray:
    """Return the state that rendering needs: `qpos`, `mocap_pos` and `mocap_quat`, concatenated."""
    pose = np.empty(mujoco.mj_stateSize(data.model, _POSE_FIELDS))
    mujoco.mj_getState(data.model, data, pose, _POSE_FIELDS)
    return pose


def set_pose(data: mujoco.MjData, pose: np.ndarray) -> None:
    mujoco.mj_setState(data.model, data, np.asarray(pose, float), _POSE_FIELDS)
