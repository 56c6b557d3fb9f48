"""Adds `envs/` to `sys.path` in a source checkout, so that the package runs without being installed."""

import sys
from pathlib import Path

_ENVS_PACKAGE = Path(__file__).parents[1] / "envs" / "rwtq_envs"
if _ENVS_PACKAGE.is_dir():
    sys.path.append(str(_ENVS_PACKAGE.parent))
