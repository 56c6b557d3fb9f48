"""Evaluate policies in the simplified physics that the `fast` preset trains on, and in Gymnasium."""

import argparse
from pathlib import Path

import mjx_rwtq
import rwtq_envs
from benchmarks.common import print_table
from mjx_rwtq.evaluation.evaluator import GymnasiumEvaluator, evaluate_vector_env
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="+", type=Path)
    parser.add_argument("--task", default="Humanoid-v5")
    parser.add_argument("--episodes", type=int, default=32)
    options = parser.parse_args()

    dynamics = selection.make_dynamics(rwtq_envs.load(options.task), "fused", simplified=True)
    envs = MjxVectorEnv(batching.make_fused_backend(dynamics, hardware.get_platform()), options.episodes)
    evaluator = GymnasiumEvaluator(options.task, options.episodes, first_seed=0)
    rows = []
    for path in options.policies:
        policy, row = mjx_rwtq.load_policy(path), {"policy": str(path)}
        results = {
            "simplified": evaluate_vector_env(policy, envs, 0),
            "gymnasium": evaluator.evaluate(policy),
        }
        for name, result in results.items():
            fall_count = sum(length < dynamics.task.episode_steps for length in result.lengths)
            row |= {name: result.mean_return, f"{name} falls": fall_count}
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
