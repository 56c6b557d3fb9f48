"""JAX's device count is fixed at initialization, so the tests on four devices need a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_multi_device_cases_pass_on_four_virtual_devices():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("multi_device_cases.py")]
    process = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
