"""Compare the legged robots' kernels with `mujoco.batch`, and measure start-up time with empty caches."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import batch

import rwtq_envs
from benchmarks.common import print_table, run_cli
from mjx_rwtq.runtime import machine
from mjx_rwtq.sim import episodes, packed_state
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.sim.models import count_substeps
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv

LEGGED_TASKS = "Go1Joystick-v0", "Go1JoystickRough-v0", "G1Joystick-v0"
NUM_ENVS, STEPS = 128, 30  # Few enough steps that the robots have not fallen.
ROUND_COUNT = 9


def measure_cold_start(name: str) -> dict[str, float]:
    """Time the first update, and the end of a minimal run, which also compiles the evaluation."""
    with tempfile.TemporaryDirectory() as directory:
        settings = "--steps", 256, "--warmup-steps", 128, "--eval-episodes", 1
        environment = os.environ | {"MJX_RWTQ_CACHE": f"{directory}/cache"}
        start_time = time.monotonic()
        training = run_cli("train", name, "--run", f"{directory}/run", *settings, env=environment)
        total_seconds = time.monotonic() - start_time
        return {"cold start s": training["startup_seconds"], "with evaluation s": total_seconds}


def make_timers(name: str) -> dict[str, Callable[[], float]]:
    """Return functions that measure steps/s from the task's initial states with the same random actions."""
    task: Any = rwtq_envs.load(name)
    dynamics = selection.make_dynamics(task, "fused", simplified=True)
    backend = selection.select_backend(dynamics, "fused", NUM_ENVS)
    envs, kernel = MjxVectorEnv(backend, NUM_ENVS), packed_state.wrap_packed_backend(backend)
    actions = task.pose + np.random.default_rng(0).normal(0, 0.1, (STEPS, NUM_ENVS, task.joints))

    def time_steps(step: Any) -> float:
        start_time = time.perf_counter()
        for action in actions:
            step(action)
        return STEPS * NUM_ENVS / (time.perf_counter() - start_time)

    initial_states = jax.jit(lambda: episodes.init_envs(kernel, jax.random.key(0), NUM_ENVS).world)()

    @jax.jit
    def rollout(start: Any) -> Any:
        return jax.lax.scan(lambda state, action: (kernel.step(state, action).world, None), start, actions)

    def time_kernel() -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(rollout(initial_states))
        return STEPS * NUM_ENVS / (time.perf_counter() - start_time)

    def time_vector_env() -> float:
        envs.reset(seed=0)
        return time_steps(envs.step)

    def time_mujoco(model: mujoco.MjModel) -> float:
        def step(action: np.ndarray) -> None:
            simulations.ctrl[:, : task.joints] = action
            simulations.step(nstep=count_substeps(task, model))

        simulations = batch.Batch(model, NUM_ENVS, machine.get_core_count())
        envs.reset(seed=0)
        simulations.qpos, simulations.ctrl = envs.get_state()[0], np.tile(task.home.ctrl, (NUM_ENVS, 1))
        return time_steps(step)

    return {
        "kernel": time_kernel,
        "through make_vec": time_vector_env,
        "C, training model": lambda: time_mujoco(dynamics.model),
        "C, original model": lambda: time_mujoco(task.model),
    }


def measure_throughputs(names: list[str]) -> dict[str, dict[str, float]]:
    """Interleave the timers, so that drift in the machine's speed does not bias their ratios."""
    timers = {(name, variant): timer for name in names for variant, timer in make_timers(name).items()}
    rounds = [{key: timer() for key, timer in timers.items()} for _ in range(ROUND_COUNT)]
    throughputs: dict[str, dict[str, float]] = {name: {} for name in names}
    for name, variant in timers:
        throughputs[name][variant] = statistics.median(sample[name, variant] for sample in rounds)
    return throughputs


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")  # C MuJoCo runs on the CPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=(*LEGGED_TASKS, "PandaLift-v0", "Walker2d-v5"))
    names = parser.parse_args().tasks
    throughputs = measure_throughputs([name for name in names if name in LEGGED_TASKS])
    print_table({"task": name} | measure_cold_start(name) | throughputs.get(name, {}) for name in names)


if __name__ == "__main__":
    main()
