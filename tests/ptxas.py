"""Finds `ptxas`, NVIDIA's PTX assembler."""

import importlib.util
import shutil
from pathlib import Path


def find_ptxas():
    """Return the path of `ptxas` in an NVIDIA wheel or on PATH, or None."""
    wheel = importlib.util.find_spec("nvidia")
    directories = wheel.submodule_search_locations if wheel else []
    return next(
        (path for directory in directories for path in Path(directory).glob("*/bin/ptxas")),
        shutil.which("ptxas"),
    )
