"""Finds the position servos of joints, and converts torque motors to position servos."""

from collections.abc import Sequence

import mujoco
import numpy as np
from numpy.typing import ArrayLike

_JOINT_TRANSMISSIONS = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)
_DIRECT_DYNAMICS = [
    int(getattr(mujoco.mjtDyn, f"mjDYN_{name}")) for name in ("NONE", "FILTER", "FILTEREXACT")
]


def find_servos(model: mujoco.MjModel, joint_ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return two vectors [len(joint_ids)]: indices in `ctrl`, and factors from target angle to control."""
    stiffness = -model.actuator_biasprm[:, 1]
    gain = np.where(
        model.actuator_gaintype == mujoco.mjtGain.mjGAIN_PID, stiffness, model.actuator_gainprm[:, 0]
    )
    is_affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE
    is_servo = _find_joint_actuators(model) & is_affine & (gain != 0) & (stiffness > 0)
    indices, scales = [], []
    for joint_id in joint_ids:
        actuators = np.flatnonzero(is_servo & (model.actuator_trnid[:, 0] == joint_id))
        if len(actuators) != 1:
            raise ValueError(
                f"joint {model.joint(joint_id).name or joint_id!r} needs one position servo, and has "
                f"{len(actuators)}. For torque motors, call rwtq_envs.parts.servos.convert_motors(spec, "
                "stiffness, damping) in the task's spec"
            )
        (actuator,) = actuators
        indices.append(model.actuator_ctrladr[actuator])
        gear = model.actuator_gear[model.actuator_outadr[actuator], 0]
        scales.append(gear * stiffness[actuator] / gain[actuator])
    return np.array(indices), np.array(scales)


def convert_motors(spec: mujoco.MjSpec, stiffness: ArrayLike, damping: ArrayLike) -> None:
    """Replace the joint torque motors in `spec`, in place, by PD servos with the same torque limits.

    `stiffness` and `damping` are scalars or vectors [motors]. Keyframe controls become the joint angles.
    """
    model = spec.copy().compile()
    is_unbiased = model.actuator_biastype == mujoco.mjtBias.mjBIAS_NONE
    has_fixed_gain = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED
    motors = np.flatnonzero(_find_joint_actuators(model) & is_unbiased & has_fixed_gain)
    gains = (np.broadcast_to(gain, motors.shape) for gain in (stiffness, damping))
    for index, motor_stiffness, motor_damping in zip(motors, *gains, strict=True):
        actuator, ctrl_index = spec.actuators[index], model.actuator_ctrladr[index]
        limits = np.array([-np.inf, np.inf])
        if model.actuator_ctrllimited[ctrl_index]:
            limits = actuator.ctrlrange * actuator.gainprm[0]
        if model.actuator_forcelimited[index]:
            limits = limits.clip(*actuator.forcerange)
        actuator.forcelimited = is_limited = bool(np.isfinite(limits).all())
        actuator.forcerange = np.sort(limits * actuator.gear[0]) if is_limited else (0, 0)
        actuator.ctrllimited, actuator.ctrlrange, actuator.gear[0] = False, (0, 0), 1
        actuator.biastype, actuator.gainprm[0] = mujoco.mjtBias.mjBIAS_AFFINE, motor_stiffness
        actuator.biasprm[:3] = 0, -motor_stiffness, -motor_damping
        model.key_ctrl[:, ctrl_index] = model.key_qpos[:, model.jnt_qposadr[model.actuator_trnid[index, 0]]]
    for key, ctrl in zip(spec.keys, model.key_ctrl, strict=False):
        key.ctrl = ctrl
    if spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:  # It integrates servo damping explicitly.
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST


def _find_joint_actuators(model: mujoco.MjModel) -> np.ndarray:
    is_on_joint = np.isin(model.actuator_trntype, _JOINT_TRANSMISSIONS)
    return is_on_joint & np.isin(model.actuator_dyntype, _DIRECT_DYNAMICS)
