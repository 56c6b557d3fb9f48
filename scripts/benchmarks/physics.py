"""Measure each backend's error against Gymnasium and its throughput, through `make_vec`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco import batch

import mjx_rwtq
import rwtq_envs
from benchmarks import parity
from benchmarks.common import TASKS, measure_throughput, print_table
from mjx_rwtq.evaluation.evaluator import make_gymnasium_env
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv

WARMUP_STEPS = 20


class _TunedEngine(MjxEngine):
    def _put_model(self, model: mujoco.MjModel, device: Any) -> Any:
        model.opt.iterations = model.opt.ls_iterations = 4
        return super()._put_model(model, device)


def make_tuned_backend(task: str) -> batching.Backend:
    """Return plain MJX as a baseline would tune it, with the fewest solver iterations that suffice."""
    return batching.make_jax_backend(Dynamics(rwtq_envs.load(task), engine=_TunedEngine))


def make_mujoco_step_fn(task: str, num_envs: int) -> Callable[[np.ndarray], None]:
    """Return a function that steps C MuJoCo on all cores, without observations or rewards.

    Fallen robots are reset, as in `make_vec`, because their contacts are slower to simulate.
    """
    env = make_gymnasium_env(task).unwrapped
    sims = batch.Batch(env.model, num_envs)
    height_limits = {"Hopper": (1, 0.7), "Walker2d": (1, 0.8), "Humanoid": (2, 1.0), "Ant": (2, 0.2)}
    height_index, min_height = height_limits.get(task[:-3], (1, -np.inf))
    max_pitch = {"Hopper": 0.2, "Walker2d": 1.0}.get(task[:-3], np.inf)

    def step(action: np.ndarray) -> None:
        sims.ctrl = action
        sims.step(nstep=env.frame_skip)
        fallen = (sims.qpos[:, height_index] < min_height) | (abs(sims.qpos[:, 2:3]) > max_pitch).any(axis=1)
        sims.qpos[fallen], sims.qvel[fallen] = env.init_qpos, 0

    return step


def make_envs(task: str, num_envs: int, backend: str) -> Any:
    if backend == "tuned":
        return MjxVectorEnv(make_tuned_backend(task), num_envs)
    return mjx_rwtq.make_vec(task, num_envs, backend)


def measure_errors(task: str, envs: Any, policy: Any = None) -> parity.ParityErrors:
    reference = parity.record_reference_steps(make_gymnasium_env(task), envs.num_envs, policy)
    return parity.compute_errors(envs, reference, parity.count_force_observations(task))


def measure_env_throughput(envs: Any, seconds: float) -> float:
    envs.reset(seed=0)
    return measure_throughput(envs.step, envs.action_space, seconds, WARMUP_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=(*TASKS, "Ant-v5"))
    parser.add_argument("--physics", nargs="+", default=["fused", "jax"], help="fused, and jax or tuned")
    parser.add_argument("--num-envs", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=2, help="for each timing; 0 skips them")
    parser.add_argument("--runs", type=Path, help="directory with one trained run per task name")
    options = parser.parse_args()

    error_rows, rate_rows = [], []
    for task in options.tasks:
        policies: dict[str, Any] = {"random": None}
        if options.runs:
            policies["trained"] = mjx_rwtq.load_policy(options.runs / task)
        rates = {}
        for backend in options.physics:
            envs = make_envs(task, options.num_envs, backend)
            for name, policy in policies.items():
                step_errors = measure_errors(task, envs, policy)._asdict()
                error_rows.append({"task": task, "physics": backend, "policy": name} | step_errors)
            if options.seconds:
                rates[backend] = measure_env_throughput(envs, options.seconds)
        if options.seconds:
            step = make_mujoco_step_fn(task, options.num_envs)
            rates["C MuJoCo"] = measure_throughput(step, envs.action_space, options.seconds, WARMUP_STEPS)
            ratios = {f"fused / {name}": rates["fused"] / rates[name] for name in rates if name != "fused"}
            rate_rows.append({"task": task} | rates | ratios)
    print_table(error_rows)
    if rate_rows:
        print(f"\nSteps/s with {options.num_envs:,} environments\n")
        print_table(rate_rows)


if __name__ == "__main__":
    main()
