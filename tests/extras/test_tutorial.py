"""Runs the code blocks of the tutorial unchanged, except for a smaller step budget."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mjx_rwtq.storage.metrics import read_rows
from robot_models import find_menagerie_root

PAGE = Path(__file__).parents[2] / "docs" / "go1.md"


@pytest.mark.slow
def test_tutorial_policy_walks_in_plain_mujoco(tmp_path):
    commands, walk, _, porter, finetune = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in ("walk.py", walk), ("porter.py", porter):
        (tmp_path / name).write_text(text)
    flags = "--eval-episodes 2 --eval-every 1M"
    script = (
        commands.replace("--run go1", f"--run go1 --steps 1M {flags}").replace(
            "eval go1", "eval go1 --episodes 2"
        )
        + "python walk.py\n"
        # The first run tests the kernel. Compiling a second one would take longer than these few steps.
        + finetune.replace(
            "--run porter", f"--run porter --steps 2k --episode-steps 8 --physics mujoco {flags}"
        )
    )
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MENAGERIE_ROOT": find_menagerie_root("unitree_go1"),
        "XLA_FLAGS": "",  # Compile with optimizations, as users do.
    }
    process = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "velocity_error" in process.stdout
    rows = re.findall(r"did \[ *(\S+).* at height ([\d.]+)", process.stdout)
    (forwards, height), (backwards, _), _, _ = (map(float, row) for row in rows)
    assert forwards > 0.2 and backwards < -0.1 and height > 0.2
    assert read_rows(tmp_path / "porter" / "metrics.jsonl")[-1]["reward_effort"] < 0
