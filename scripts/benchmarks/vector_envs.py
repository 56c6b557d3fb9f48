"""Compare the throughput of `make_env`, `make_vec` and `make_sb3` with Gymnasium's vector environments."""

import argparse
import contextlib
import functools
import multiprocessing
import os
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.utils import batch_space

import mjx_rwtq
from benchmarks.common import measure_throughput, print_table
from mjx_rwtq.evaluation.evaluator import make_gymnasium_env

WARMUP_STEPS = 20
SCAN_LENGTH = 16
MAX_PROCESSES = 16  # `AsyncVectorEnv` starts one process per environment, and 1,000 do not fit in memory.


def measure_env(envs: Any, space: gymnasium.Space[Any], seconds: float) -> float:
    with contextlib.closing(envs):
        envs.reset()
        return measure_throughput(envs.step, space, seconds, WARMUP_STEPS)


def measure_scan(task: str, space: gymnasium.Space[Any], num_envs: int, seconds: float) -> float:
    env = mjx_rwtq.make_env(task, num_envs)
    state = env.reset(jax.random.key(0))
    scan = jax.jit(lambda *inputs: jax.lax.scan(lambda *args: (env.step(*args), None), *inputs)[0])

    def run_scan(actions: np.ndarray) -> None:
        nonlocal state
        state = jax.block_until_ready(scan(state, actions))

    return num_envs * measure_throughput(run_scan, batch_space(space, SCAN_LENGTH), seconds, warmup_steps=2)


def measure_all(task: str, num_envs: int, seconds: float) -> dict[str, float]:
    envs = mjx_rwtq.make_vec(task, num_envs)
    space, env_fns = envs.action_space, [functools.partial(make_gymnasium_env, task)] * num_envs
    throughputs = {
        "make_env": measure_scan(task, space, num_envs, seconds),
        "make_vec": measure_env(envs, space, seconds),
        "make_sb3": measure_env(mjx_rwtq.make_sb3(task, num_envs), space, seconds),
        "SyncVectorEnv": measure_env(SyncVectorEnv(env_fns), space, seconds),
    }
    # Use a fork server, because forking this process would copy the locks of JAX's threads.
    multiprocessing.set_forkserver_preload(["__main__", "gymnasium.envs.mujoco"])
    async_envs = AsyncVectorEnv(env_fns[:MAX_PROCESSES], context="forkserver")
    return throughputs | {"AsyncVectorEnv": measure_env(async_envs, async_envs.action_space, seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["Hopper-v5", "HalfCheetah-v5"])
    parser.add_argument("--num-envs", type=int, nargs="+", default=[8, 256])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    options = parser.parse_args()

    print(f"Steps/s on {len(os.sched_getaffinity(0))} cores.", end=" ")
    print(f"AsyncVectorEnv has at most {MAX_PROCESSES} environments.\n")
    print_table(
        {"Task": task, "Environments": num_envs} | measure_all(task, num_envs, options.seconds)
        for task in options.tasks
        for num_envs in options.num_envs
    )


if __name__ == "__main__":
    main()
