"""SAC-RWTQ on MuJoCo MJX. Importing this package, or running a policy, does not import JAX."""

from mjx_rwtq import _checkout  # noqa: F401
from mjx_rwtq.api.analysis import bias, report
from mjx_rwtq.api.evaluation import evaluate, play
from mjx_rwtq.api.policies import export, load_policy
from mjx_rwtq.api.simulation import check, make_env, make_sb3, make_vec, tasks
from mjx_rwtq.api.training import train
from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.training.progress import Progress, TrainResult

__all__ = [
    "InputError",
    "Progress",
    "RunError",
    "TrainResult",
    "bias",
    "check",
    "evaluate",
    "export",
    "load_policy",
    "make_env",
    "make_sb3",
    "make_vec",
    "play",
    "report",
    "tasks",
    "train",
]
