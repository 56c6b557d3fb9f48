"""Measure velocity-tracking gaits in C MuJoCo: shuffling, knee-walking, crossed legs and chatter."""

import argparse
from typing import Any

import mujoco
import numpy as np

import mjx_rwtq
import rwtq_envs
from benchmarks.common import print_table
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env

EPISODE_COUNT, STEP_COUNT = 8, 400
CONTACT_HEIGHT, CHATTER_HERTZ = 0.012, 10  # A foot below 12 mm counts as in contact.
FOOT_RADIUS = (
    0.05  # In metres. A shin may end inside its foot's sphere, so contacts this near are the foot's.
)


def measure_gait(run: str) -> dict[str, Any]:
    policy = mjx_rwtq.load_policy(run)
    task: Any = rwtq_envs.load(policy.metadata["task"])
    envs, data = make_evaluation_env(task, EPISODE_COUNT), mujoco.MjData(task.model)
    observations, _ = envs.reset(seed=0)
    sizes = {part["name"]: part["size"] for part in policy.metadata["observation_parts"]}
    offsets = np.cumsum(list(sizes.values()))
    rows, poses = [], []
    for _ in range(STEP_COUNT):
        actions = policy(observations)
        parts = dict(zip(sizes, np.split(observations, offsets, axis=1), strict=False))
        observations = envs.step(actions)[0]
        rows.append((actions, parts["command"].any(axis=1)))
        poses.extend(envs.get_state()[0])
    actions, is_moving = map(np.array, zip(*rows, strict=True))

    floor, soles = task.model.geom("floor").id, task.feet.geoms.ravel()
    heights, non_foot_contacts, self_contacts = [], [], []
    for data.qpos in poses:
        mujoco.mj_fwdPosition(task.model, data)
        heights.append(task.feet.first(data).heights)
        self_contacts.append((data.contact.geom != floor).all(axis=1).any())
        contact_points = data.contact.pos[(data.contact.geom == floor).any(axis=1)]
        distances = np.linalg.norm(contact_points[:, None] - data.geom_xpos[soles], axis=2)
        non_foot_contacts.append((distances.min(axis=1) > FOOT_RADIUS).any())
    heights = np.reshape(heights, (STEP_COUNT, EPISODE_COUNT, -1))
    touchdowns = (heights[1:] < CONTACT_HEIGHT) & (heights[:-1] >= CONTACT_HEIGHT)
    power = abs(np.fft.rfft((actions - actions.mean(axis=0)).T * np.hanning(STEP_COUNT))) ** 2
    chatter_power = power[..., np.fft.rfftfreq(STEP_COUNT, task.dt) > CHATTER_HERTZ].sum()
    return {
        "task": policy.metadata["task"],
        "steps per stride": float(touchdowns[is_moving[1:]].mean() / task.dt / task.strides_per_second),
        "lift, cm": float(100 * np.percentile(heights[is_moving], 90)),
        "non-foot contact, %": float(100 * np.mean(non_foot_contacts)),
        "self-contact, %": float(100 * np.mean(self_contacts)),
        "chatter, %": float(100 * chatter_power / power.sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="run directories or exported policies")
    print_table(map(measure_gait, parser.parse_args().runs))


if __name__ == "__main__":
    main()
