"""Select a backend for each model, and compare its accuracy and throughput with `mujoco.batch`.

The default models are from Gymnasium, MJX and Brax. An argument may also be the path of any MJCF file.
"""

import argparse
import time
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from benchmarks.common import print_table
from mjx_rwtq.runtime import machine
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.validation.backend_check import BackendComparison
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler
from rwtq_envs.task import Task

MODEL_DIRECTORIES = {
    "gymnasium": ("gymnasium", "envs/mujoco/assets"),
    "mjx": ("mujoco", "mjx/test_data"),
    "brax": ("brax", "test_data"),
}
# One model per feature. Gymnasium's others are built-in tasks, which `physics.py` measures. Models that
# are singular or unstable in C MuJoCo itself are excluded.
MODELS = """
    gymnasium/point.xml
    mjx/pendula.xml mjx/constraints.xml mjx/quadratic_frictionloss.xml mjx/convex.xml
    mjx/actuator/arm21.xml mjx/actuator/arm26.xml
    mjx/actuator/tendon_force_clamp.xml
    mjx/tendon/tendon.xml mjx/tendon/armature.xml mjx/tendon/pulley_fixed_site_wrap.xml
    mjx/sensor/sensor.xml
    mjx/barkour_v0/assets/barkour_v0_mjx.xml mjx/shadow_hand/scene_right.xml
    mjx/humanoid/humanoid.xml mjx/humanoid/02_humanoids.xml mjx/humanoid/10_humanoids.xml
    brax/capsule.xml brax/colour_objects.xml brax/fluid_box.xml
    brax/fluid_ellipsoid.xml brax/prismaversal_3dof_joint.xml brax/single_pendulum_position_frclimit.xml
    brax/single_pendulum_velocity.xml brax/single_spherical_pendulum_position.xml
    brax/world_self_collision.xml
""".split()  # noqa: SIM905
NUM_ENVS = 128


class ModelTask(Task):
    """Observes the state and sensors. Adds an actuator and control ranges if the model has none."""

    frame_skip = 5

    def __init__(self, path: Path) -> None:
        self._path = path

    def spec(self) -> mujoco.MjSpec:
        spec = mujoco.MjSpec.from_file(str(self._path))
        if not spec.actuators:
            joint = spec.joints[0]
            joint.name = joint.name or "driven"
            spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        for actuator in spec.actuators:
            if not actuator.ctrlrange.any() and not actuator.inheritrange:
                actuator.ctrlrange = -1, 1
        return spec

    def observe(self, data: Any, memory: Any) -> jax.Array:
        return jnp.concatenate([data.qpos, data.qvel, data.sensordata])

    def reward(self, before: Any, data: Any, action: jax.Array) -> jax.Array:
        return jnp.zeros(())


def resolve_model_path(name: str) -> Path:
    source, _, relative_path = name.partition("/")
    if source not in MODEL_DIRECTORIES:
        return Path(name).absolute()
    package, directory = MODEL_DIRECTORIES[source]
    return Path(str(resources.files(package)), directory, relative_path)


def measure_model(name: str, physics: str) -> dict[str, Any]:
    task, start_time = ModelTask(resolve_model_path(name)), time.monotonic()
    backend = selection.select_backend(selection.make_dynamics(task, physics), physics, NUM_ENVS)
    seconds = time.monotonic() - start_time
    comparison = BackendComparison(
        backend, ReferenceSampler(batching.make_mujoco_backend(backend.dynamics)).sample_rollouts(), NUM_ENVS
    )
    throughput = comparison.measure_throughput()
    return {
        "model": name.removesuffix(".xml"),
        "DoF": task.model.nv,
        "backend": backend.name,
        "seconds": round(seconds),
        "error": "{:.0e}, {:.0e}".format(*comparison.compute_state_errors()),
        "steps/s": int(float(f"{throughput:.2g}")),
        "speedup": f"{throughput / comparison.measure_mujoco_throughput(machine.get_core_count()):.2f}",
        "reason": backend.fallback_reason,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--physics", default="auto")
    options, rows = parser.parse_args(), []
    for name in options.models:
        rows.append(measure_model(name, options.physics))
        print(*rows[-1].values(), sep=" | ", flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
