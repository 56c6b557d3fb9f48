"""Builds the vector environment that evaluates a task which Gymnasium does not provide."""

from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.jax_internals import enable_compilation_cache
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from rwtq_envs.task import Task


def make_evaluation_env(task: Task, num_envs: int, training_backend: Backend | None = None) -> MjxVectorEnv:
    """Make environments on the CPU. An external environment reuses a `training_backend` that is there too."""
    if training_backend and training_backend.dynamics.model is None and hardware.get_platform() == "cpu":
        return MjxVectorEnv(training_backend, num_envs)
    with hardware.use_cpu_device():  # A vector environment stays on the device that it was created on.
        return MjxVectorEnv(make_evaluation_backend(task), num_envs)


def make_evaluation_backend(task: Task) -> Backend:
    """Return C MuJoCo on the unsimplified model, or an external environment's own simulator."""
    dynamics = Dynamics(task, engine=MujocoEngine)
    if dynamics.model is not None:
        return batching.make_mujoco_backend(dynamics)
    enable_compilation_cache()
    return selection.select_backend(dynamics, "auto", num_envs=None)
