"""Compare SAC, TD3 and PPO with Stable-Baselines3 or SBX at the `paper` preset's settings.

These baselines are not dependencies. Install them in any environment and pass its interpreter:

    pip install stable-baselines3 sbx-rl "gymnasium[mujoco]"
    scripts/benchmark peers --peer-python /path/to/that/python
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import fmean

from benchmarks.common import print_table, run_cli

TASK, STEPS, EPISODE_COUNT = "HalfCheetah-v5", 100_000, 10


def train_mjx_rwtq(algo: str, seed: int, directory: Path) -> dict[str, object]:
    run = directory / f"{algo}-{seed}"
    settings = "--preset", "paper", "--steps", STEPS, "--eval-every", STEPS, "--seed", seed
    run_cli("train", TASK, "--algo", algo, *settings, "--run", run)
    return run_cli("eval", run, "--which", "last", "--episodes", EPISODE_COUNT)


def train_baseline(algo: str, seed: int, directory: Path, python: str) -> dict[str, object]:
    """Train the baseline with the config of the mjx-rwtq run, unless its result file exists."""
    result = directory / f"{algo}-{seed}-peer.json"
    if not result.exists():
        trainer = Path(__file__).parent / "baselines" / "sb3_trainer.py"
        config = directory / f"{algo}-{seed}" / "config.toml"
        subprocess.run([python, trainer, config, result], check=True)
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--algos", nargs="+", default=["sac", "td3", "ppo"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/peers"))
    options = parser.parse_args()

    rows = []
    for algo in options.algos:
        pairs = [
            (
                train_mjx_rwtq(algo, seed, options.output),
                train_baseline(algo, seed, options.output, options.peer_python),
            )
            for seed in range(options.seeds)
        ]
        for results in zip(*pairs, strict=True):
            returns = [result["mean_return"] for result in results]
            trainer = results[0].get("trainer", "mjx-rwtq")
            per_seed = ", ".join(f"{value:.0f}" for value in returns)
            rows.append({"algo": algo, "trainer": trainer, "mean": fmean(returns), "seeds": per_seed})
    print_table(rows)


if __name__ == "__main__":
    main()
