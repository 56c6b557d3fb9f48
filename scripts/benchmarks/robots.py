"""Run `check` and `train` on Menagerie scenes, and compare the throughput with `mujoco.batch`.

MENAGERIE_ROOT is the path of a copy of MuJoCo Menagerie. Every command starts with empty caches.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco import batch

from benchmarks import models
from benchmarks.common import print_table, run_cli
from mjx_rwtq.runtime import machine

SCENES = """
    unitree_go1/scene.xml unitree_g1/scene.xml unitree_g1/scene_mjx.xml unitree_h1/scene.xml
    booster_t1/scene.xml berkeley_humanoid/scene.xml boston_dynamics_spot/scene.xml apptronik_apollo/scene.xml
    franka_emika_panda/scene.xml franka_emika_panda/mjx_single_cube.xml aloha/scene.xml
    leap_hand/scene_right.xml
""".split()  # noqa: SIM905
NUM_ENVS, CONTROL_SECONDS, EPISODE_STEPS, EPISODE_COUNT = 128, 0.02, 100, 3
TASK_TEMPLATE = """
import jax.numpy as jnp
from rwtq_envs.task import Task

class Robot(Task):
    model_file, keyframe = {path!r}, {keyframe!r}
    frame_skip, episode_steps = {frame_skip}, {episode_steps}

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, before, data, action):
        return -jnp.mean((data.qpos - self.home.qpos) ** 2)
"""


def measure_mujoco_throughput(model: mujoco.MjModel, frame_skip: int) -> float:
    """Return steps/s over one episode of random actions, without observations or rewards."""
    simulations, home = batch.Batch(model, NUM_ENVS, machine.get_core_count()), mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, home, 0)
    simulations.qpos = np.tile(home.qpos, (NUM_ENVS, 1))
    low, high = model.actuator_ctrlrange.T
    controls = np.random.default_rng(0).uniform(low, high, (EPISODE_STEPS, NUM_ENVS, model.nu))
    start_time = time.perf_counter()
    for simulations.ctrl in controls:
        simulations.step(nstep=frame_skip)
    return NUM_ENVS * EPISODE_STEPS / (time.perf_counter() - start_time)


def measure_scene(scene: str, directory: Path, frame_skip: int | None) -> dict[str, Any]:
    def run_uncached(name: str, *arguments: object) -> dict[str, Any]:
        environment = os.environ | {"MJX_RWTQ_CACHE": str(directory / name)}
        return run_cli(
            name, f"{directory}/robot.py:Robot", "--num-envs", NUM_ENVS, *arguments, env=environment
        )

    path = str(Path(os.environ["MENAGERIE_ROOT"], scene))
    model = mujoco.MjModel.from_xml_path(path)
    frame_skip = frame_skip or round(CONTROL_SECONDS / model.opt.timestep)
    keyframe = model.key(0).name if model.nkey else None
    (directory / "robot.py").write_text(
        TASK_TEMPLATE.format(path=path, keyframe=keyframe, frame_skip=frame_skip, episode_steps=EPISODE_STEPS)
    )
    start_time = time.monotonic()
    run_uncached("check")
    check_seconds = time.monotonic() - start_time
    # The warm-up is minimal, so nearly every step includes the cost of its updates.
    steps = NUM_ENVS * EPISODE_STEPS * EPISODE_COUNT
    training = run_uncached("train", "--run", directory / "run", "--steps", steps, "--warmup-steps", 1024)
    throughput = training["steps"] / training["train_seconds"]
    return {
        "scene": scene.removesuffix(".xml"),
        "DoF": model.nv,
        "backend": training["physics"],
        "check s": round(check_seconds),
        "ready s": round(training["startup_seconds"]),
        "backend / batch": f"{float(models.measure_model(path, 'auto')['speedup']):.0%}",
        "training steps/s": int(float(f"{throughput:.2g}")),
        "training / batch": f"{throughput / measure_mujoco_throughput(model, frame_skip):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=SCENES)
    parser.add_argument("--frame-skip", type=int, help="default: the value that gives a 20 ms control step")
    options, rows = parser.parse_args(), []
    for scene in options.scenes:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_scene(scene, Path(directory), options.frame_skip))
        print(*rows[-1].values(), sep=" | ", flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
