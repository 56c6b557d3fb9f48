"""Writes 20 motion clips for G1Tracking-v0 from keyframes, alternately in Holosoma's and mjlab's layout."""

import argparse
from pathlib import Path

import mujoco
import numpy as np

from rwtq_envs.robots.g1_robot import SIDES
from rwtq_envs.robots.g1_velocity import G1Velocity

FPS = 50
# A keyframe holds offsets from the default pose, in m and rad. Its keys are upper-body joints; "height",
# "pitch" and "yaw" of the pelvis; the center of pressure "support_x" and "support_y"; and "SIDE_lift".
Keyframe = dict[str, float]
Timeline = list[tuple[float, Keyframe]]  # The seconds that each transition takes, and its final keyframe.


def pose_arms(sides: tuple[str, ...] = SIDES, **offsets: float) -> Keyframe:
    """Return the left arm's joint `offsets` for `sides`, mirrored for the right arm."""
    return {
        f"{side}_{joint}": -value if side == "right" and joint.endswith(("roll", "yaw")) else value
        for side in sides
        for joint, value in offsets.items()
    }


def make_steps(
    sides: tuple[str, ...], lift: float, swing_seconds: float, arm_swing: float = 0, lean: float = 0
) -> Timeline:
    """Lift each foot in `sides` by `lift` m in turn. The torso leans toward the stance foot by `lean` rad."""
    timeline = []
    for side in sides:
        sign = 1 if side == "left" else -1
        stance = {"support_y": -0.118 * sign, "height": -0.02}
        swing = {f"{side}_lift": lift, "waist_roll": sign * lean, "left_shoulder_pitch": sign * arm_swing}
        swing["right_shoulder_pitch"] = -sign * arm_swing
        timeline += [(0.3, stance), (swing_seconds / 2, stance | swing), (swing_seconds / 2, stance)]
    return [(0.3, {}), *timeline]


def make_wave(*sides: str) -> Timeline:
    raised = pose_arms(sides, shoulder_pitch=-1.5, shoulder_roll=0.5, elbow=-0.8)
    inward, outward = (raised | pose_arms(sides, shoulder_yaw=angle) for angle in (-0.2, 0.7))
    return [(1.2, inward), *[(0.5, outward), (0.5, inward)] * 2]


def make_timelines() -> dict[str, Timeline]:
    reach, spread = pose_arms(shoulder_pitch=-1.4, elbow=0.7), pose_arms(shoulder_roll=1.2, elbow=0.7)
    squat, deep_squat = {"height": -0.14, "pitch": 0.3}, {"height": -0.28, "pitch": 0.65}
    bow = {"pitch": 0.6, "waist_pitch": 0.2} | pose_arms(shoulder_pitch=-0.5)
    left_turn, right_turn = {"yaw": 0.3, "waist_yaw": 0.7}, {"yaw": -0.3, "waist_yaw": -0.7}
    elbows_out = pose_arms(shoulder_roll=0.4, elbow=-0.6)
    left_punch, right_punch = (pose_arms((side,), shoulder_pitch=-1.5, elbow=0.8) for side in SIDES)
    return {
        "squat": [(1, squat | elbows_out), (1, {}), (1, squat | elbows_out)],
        "deep_squat": [(1.6, deep_squat | reach), (1.4, deep_squat | reach)],
        "squat_and_turn": [(1.3, squat | spread | left_turn), (1.8, squat | spread | right_turn)],
        "shift_sideways": [(0.8, {"support_y": y, "height": -0.02}) for y in (0.1, -0.1, 0.1, -0.1)],
        "shift_forward": [(0.8, {"support_x": x}) for x in (0.04, -0.03, 0.04, -0.03)],
        "wave_left": make_wave("left"),
        "wave_right": make_wave("right"),
        "wave_both": make_wave(*SIDES),
        "bow": [(1.5, bow), (1.2, bow)],
        "bow_to_both_sides": [
            (1.2, bow | {"waist_yaw": 0.4} | spread),
            (1.8, bow | {"waist_yaw": -0.4} | spread),
        ],
        "turn_torso": [(1, left_turn | elbows_out), (1.5, right_turn | elbows_out), (1, elbows_out)],
        "bend_sideways": [(1.1, spread | {"waist_roll": angle}) for angle in (0.35, -0.35, 0.35)],
        "raise_arms": [(1, spread), (1.2, pose_arms(shoulder_pitch=-2.6, shoulder_roll=0.2)), (1, reach)],
        "punch": [(0.8, left_punch | {"waist_yaw": -0.4}), (0.8, right_punch | {"waist_yaw": 0.4})] * 2,
        "flap_arms": [(0.8, spread | {"height": -0.08}), (0.8, pose_arms(shoulder_roll=0.2))] * 2,
        "step_slowly": make_steps(SIDES * 2, 0.06, 0.55),
        "step_quickly": make_steps(SIDES[::-1] * 2 + ("right",), 0.04, 0.44),
        "march": make_steps(SIDES * 2, 0.1, 0.65, arm_swing=0.3),
        "lift_left_knee": make_steps(("left",) * 2, 0.14, 1.1, lean=0.35),
        "lift_right_knee": make_steps(("right",) * 2, 0.14, 1.1, lean=0.35),
    }


def interpolate_keyframes(timeline: Timeline) -> dict[str, np.ndarray]:
    """Return each key's value in every frame. The clip starts and ends at rest, in the default pose."""
    durations, keyframes = zip((0, {}), (0.3, {}), *timeline, (1.2, {}), (0.3, {}), strict=True)
    times = np.cumsum(durations)
    indices = np.arange(len(times))
    progress = np.interp(np.arange(round(times[-1] * FPS) + 1) / FPS, times, indices)
    progress -= np.sin(2 * np.pi * progress) / (2 * np.pi)  # Zero velocity and acceleration at keyframes.
    names = {"height", "pitch", "yaw", "support_x", "support_y", "left_lift", "right_lift"}.union(*keyframes)
    return {name: np.interp(progress, indices, [x.get(name, 0) for x in keyframes]) for name in names}


def solve_poses(timeline: Timeline, home: mujoco.MjData) -> np.ndarray:
    """Return `qpos` [frames, nq]. Inverse kinematics sets the legs and the pelvis's horizontal position."""
    model, curves = home.model, interpolate_keyframes(timeline)
    # A linear inverted pendulum with this center of mass has the keyframes' center of pressure.
    differences = np.diff(np.eye(len(curves["height"])), axis=0) * FPS
    pendulum = np.eye(len(curves["height"])) + home.subtree_com[1, 2] / 9.81 * differences.T @ differences
    supports = np.column_stack([curves["support_x"], curves["support_y"]])
    centers = home.subtree_com[1, :2] + np.linalg.solve(pendulum, supports)
    feet = {side: model.body(f"{side}_ankle_roll_link").id for side in SIDES}
    data, poses, free_dofs = mujoco.MjData(model), [], [0, 1, *range(6, 18)]
    data.qpos = home.qpos
    for frame, center in enumerate(centers):
        data.qpos[2] = home.qpos[2] + curves["height"][frame]
        mujoco.mju_euler2Quat(data.qpos[3:7], [curves["yaw"][frame], curves["pitch"][frame], 0], "zyx")
        for name in (
            name for name in curves if name.startswith("waist") or "shoulder" in name or "elbow" in name
        ):
            data.joint(f"{name}_joint").qpos = home.joint(f"{name}_joint").qpos + curves[name][frame]
        for _ in range(4):  # Newton's method.
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            jacobian = np.zeros((5, 3, model.nv))
            mujoco.mj_jacSubtreeCom(model, data, jacobian[0], 1)
            errors = [np.append(center - data.subtree_com[1, :2], 0)]
            jacobian[0, 2] = 0
            for row, (side, foot) in zip((1, 3), feet.items(), strict=True):
                mujoco.mj_jacBody(model, data, jacobian[row], jacobian[row + 1], foot)
                target = home.xpos[foot] + [0, 0, curves[f"{side}_lift"][frame]]
                errors += [target - data.xpos[foot], -2 * data.xquat[foot, 1:]]
            step = np.zeros(model.nv)
            step[free_dofs] = np.linalg.lstsq(np.vstack(jacobian)[:, free_dofs], np.concatenate(errors))[0]
            mujoco.mj_integratePos(model, data.qpos, step, 1)
        poses.append(data.qpos.copy())
    return np.array(poses)


def make_fields(
    qpos: np.ndarray, model: mujoco.MjModel, layout: str, fps: float = FPS
) -> dict[str, np.ndarray]:
    """Return the arrays of a clip file for the trajectory `qpos`, in the `layout` "holosoma" or "mjlab"."""
    data, rows = mujoco.MjData(model), []
    for frame in range(len(qpos)):
        before, after = max(frame - 1, 0), min(frame + 1, len(qpos) - 1)
        data.qpos = qpos[frame]
        mujoco.mj_differentiatePos(model, data.qvel, (after - before) / fps, qpos[before], qpos[after])
        for compute_stage in mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel:
            compute_stage(model, data)
        angular = data.cvel[:, :3].copy()
        linear = data.cvel[:, 3:] + np.cross(angular, data.xpos - data.subtree_com[1])
        rows.append((qpos[frame], data.qvel.copy(), data.xpos.copy(), data.xquat.copy(), linear, angular))
    names = "joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"
    fields = {name: np.array(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}
    if layout == "mjlab":  # It omits the root's coordinates, the world body and the names.
        starts = zip(names, (7, 6, 1, 1, 1, 1), strict=True)
        fields = {name: fields[name][:, start:].astype(np.float32) for name, start in starts}
    else:
        fields["joint_names"] = np.array([model.joint(index).name for index in range(1, model.njnt)])
        fields["body_names"] = np.array([model.body(index).name for index in range(model.nbody)])
    return fields | {"fps": np.array([fps])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory, home = parser.parse_args().output_directory, G1Velocity().home
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, (name, timeline) in enumerate(make_timelines().items()):
        fields = make_fields(solve_poses(timeline, home), home.model, ("holosoma", "mjlab")[index % 2])
        np.savez(output_directory / f"{name}.npz", allow_pickle=False, **fields)


if __name__ == "__main__":
    main()
