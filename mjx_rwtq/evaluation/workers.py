"""Evaluates Gymnasium's tasks in worker processes, so that evaluation keeps up with training on a GPU.

It does not use `multiprocessing`, which would either rerun the user's script or fork JAX's threads.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from typing import Any

import numpy as np

from mjx_rwtq.errors import RunError
from mjx_rwtq.evaluation.evaluator import EvaluationResult, GymnasiumEvaluator
from mjx_rwtq.policy.policy import PolicyLike
from mjx_rwtq.user_code.source import TaskOptions

_SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerPoolEvaluator:
    """An `Evaluator` that runs each episode separately, so results do not depend on the number of workers."""

    def __init__(
        self, task: str, episodes: int, first_seed: int, worker_count: int, options: TaskOptions | None = None
    ) -> None:
        self.episodes, self._first_seed = episodes, first_seed
        variables = _SINGLE_THREADED | {"PYTHONPATH": os.pathsep.join(sys.path), "MUJOCO_GL": "disable"}
        self._processes: list[Any] = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, task, json.dumps(dict(options or {}))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables,
                start_new_session=True,  # Ctrl-C goes only to the trainer, which waits for pending results.
            )
            for _ in range(worker_count)
        ]

    def evaluate(self, policy: PolicyLike, seed_offset: int = 0) -> EvaluationResult:
        seeds = self._first_seed + seed_offset + np.arange(self.episodes)
        shards, result = np.array_split(seeds, len(self._processes)), EvaluationResult([], [])
        try:
            for process, shard in zip(self._processes, shards, strict=True):
                pickle.dump((policy, shard.tolist()), process.stdin)
                process.stdin.flush()
            for process in self._processes:
                result += pickle.load(process.stdout)
        except (BrokenPipeError, EOFError) as error:
            raise RunError(
                f"an evaluation worker ended with code {process.wait()}. "
                "The checkpoints are intact; run the same command again to resume"
            ) from error
        return result

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()


def _serve_requests(task: str, options: TaskOptions) -> None:
    """Evaluate each (policy, seeds) from stdin until it closes, which also happens if the trainer dies."""
    # A job scheduler sends these signals to every process of a job.
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(signal_number, signal.SIG_IGN)
    result_pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # MuJoCo prints warnings to stdout.
    evaluator = GymnasiumEvaluator(task, episodes=1, first_seed=0, options=options)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            policy, seeds = pickle.load(sys.stdin.buffer)
            results = (evaluator.evaluate(policy, seed) for seed in seeds)
            pickle.dump(sum(results, EvaluationResult([], [])), result_pipe)


if __name__ == "__main__":
    _serve_requests(sys.argv[1], json.loads(sys.argv[2]))
