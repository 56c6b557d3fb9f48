"""Compare the time to a policy that tracks velocity commands without falling with rsl_rl's PPO.

Each run is a CPU process with empty caches that writes a result file. Reuse --output to resume the benchmark.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import map_on_cores, print_table

DISPLAY_NAMES = {"our_robot": "mjx-rwtq", "rsl_rl_ppo": "rsl_rl"}
MAX_ERRORS = {"Go1Joystick-v0": 0.15, "Go1JoystickRough-v0": 0.2, "G1Joystick-v0": 0.25}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Go1Joystick-v0", choices=MAX_ERRORS)
    parser.add_argument("--trainers", nargs="+", default=list(DISPLAY_NAMES), choices=DISPLAY_NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23], help="tuning used lower seeds")
    parser.add_argument("--seconds", type=float, default=1800, help="timeout of each run")
    parser.add_argument("--cores", type=int, help="per parallel run; default: all, one run at a time")
    parser.add_argument("--output", type=Path, default=Path(time.strftime("checkpoints/race-%Y%m%d-%H%M%S")))
    options = parser.parse_args()

    def run_job(job: tuple[str, int], taskset_prefix: list[str]) -> dict[str, Any]:
        trainer, seed = job
        result_path = options.output.absolute() / f"{trainer}-{options.task}-{seed}.json"
        if not result_path.exists():
            shutil.rmtree(result_path.with_suffix(""), ignore_errors=True)  # Otherwise mjx-rwtq would resume.
            arguments = map(str, [options.task, seed, options.seconds, MAX_ERRORS[options.task], result_path])
            command = [*taskset_prefix, sys.executable, "-m", f"benchmarks.baselines.{trainer}", *arguments]
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"MJX_RWTQ_CACHE": cache, "JAX_PLATFORMS": "cpu"}
                subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        result = json.loads(result_path.read_text())
        outcome = "reached" if result["is_met"] else "timeout"
        return {"trainer": DISPLAY_NAMES[trainer], "seed": seed, "target": outcome, **result["curve"][-1]}

    options.output.mkdir(parents=True, exist_ok=True)
    jobs = [(trainer, seed) for trainer in options.trainers for seed in options.seeds]
    print_table(map_on_cores(run_job, jobs, options.cores or sys.maxsize))


if __name__ == "__main__":
    main()
