"""The wheel holds all that the commands need."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from support import SMALL, format_flags


@pytest.mark.slow
def test_wheel_trains_exports_evaluates_and_reports(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    (entry_points,) = (tmp_path / "site").glob("*.dist-info/entry_points.txt")
    assert "mjx-rwtq = mjx_rwtq.cli.main:main" in entry_points.read_text()

    # -S skips the .pth file that points at the checkout, so only the wheel's code can be found.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": path, "MJX_RWTQ_CACHE": str(tmp_path / "cache")}

    def run(*arguments):
        command = [sys.executable, "-S", "-m", "mjx_rwtq", *arguments, "--json"]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    trained = run("train", *format_flags(SMALL))
    assert trained["physics"] == "fused" and Path(trained["run"]).parent.name == "checkpoints"
    run("export", trained["run"], "--output", "policy.onnx")
    assert run("eval", "policy.onnx", "--episodes", "3")["episodes"] == 3
    assert run("report", "checkpoints", "--output", "report")["results"][0]["steps"] == 3200


def test_checkout_runs_without_installation():
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-m", "mjx_rwtq", "tasks"]
    assert b"Hopper-v5" in subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
