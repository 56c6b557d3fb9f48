"""Batched simulation of a task: physics backends, time limits, resets and divergence handling."""

import contextlib
import io
import warnings

# On its first import MJX prints that Warp is missing, and stdout belongs to the caller.
with contextlib.redirect_stdout(io.StringIO()):
    from mujoco import mjx

# These come from MJX's use of NumPy, so users cannot fix them.
warnings.filterwarnings("ignore", category=FutureWarning, module=r"mujoco\.mjx")

__all__ = ["mjx"]
