"""`make_env`, `make_vec`, `make_sb3`, `check` and `tasks`."""

from typing import TYPE_CHECKING, Any, cast

import rwtq_envs
from mjx_rwtq.config.parsers import parse_options
from mjx_rwtq.config.settings import NUM_ENVS, PHYSICS
from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.user_code.source import TaskSource

if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode

    from mjx_rwtq.sim.backends.batching import Backend
    from mjx_rwtq.sim.wrappers.jax_env import JaxEnv
    from mjx_rwtq.sim.wrappers.sb3_env import Sb3VecEnv
    from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv, PoseRenderer
    from rwtq_envs.gymnasium_task import GymnasiumTask
    from rwtq_envs.task import Task


def tasks() -> dict[str, str]:
    """Return the id and the summary of each built-in task."""
    return {name: entry.summary for name, entry in rwtq_envs.CATALOG.items()}


@use_jax_defaults()
def make_env(task: str | type, num_envs: int = 1, physics: str = "auto", **options: Any) -> "JaxEnv":
    """Make a batch of environments as pure JAX functions.

    Args:
        task: A task id, `file.py:Name` or a `Task` subclass.
        num_envs: The number of parallel environments.
        physics: The backend: "auto", "fused", "mujoco", "jax" or "warp".
        options: The task's options.

    Returns:
        An object with `reset(key)` and `step(state, action)`, which return Brax's `State`.
        Actions are [num_envs, action_size], and `state.obs` is [num_envs, observation_size].
    """
    source, num_envs = _make_task_source(task, options), NUM_ENVS("num_envs", num_envs)
    backend = _make_backend(_add_info_wrapper(source), num_envs, PHYSICS("physics", physics))

    from mjx_rwtq.sim.wrappers.jax_env import JaxEnv

    return JaxEnv(backend, num_envs)


@use_jax_defaults()
def make_vec(
    task: str | type,
    num_envs: int = 1,
    physics: str = "auto",
    autoreset_mode: "AutoresetMode | str" = "NextStep",
    render_mode: str | None = None,
    **options: Any,
) -> "MjxVectorEnv":
    """Make a `gymnasium.vector.VectorEnv`, which always uses the task's full model.

    Args:
        task: A task id, `file.py:Name` or a `Task` subclass.
        num_envs: The number of parallel environments.
        physics: The backend: "auto", "fused", "mujoco", "jax" or "warp".
        autoreset_mode: Gymnasium's "NextStep", "SameStep" or "Disabled".
        render_mode: One of Gymnasium's MuJoCo render modes, or None.
        options: The task's options.
    """
    num_envs, physics = NUM_ENVS("num_envs", num_envs), PHYSICS("physics", physics)
    camera_keywords = rwtq_envs.CAMERA_KEYWORDS if TaskSource.from_name(task).is_gymnasium_task else ()
    camera_options = {name: options.pop(name) for name in camera_keywords if name in options}
    source, mode = _make_task_source(task, options), _parse_autoreset_mode(autoreset_mode)

    from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv

    camera = None if render_mode is None else _make_camera(source, render_mode, camera_options)
    return MjxVectorEnv(_make_backend(_add_info_wrapper(source), num_envs, physics), num_envs, mode, camera)


def make_sb3(
    task: str | type, num_envs: int = 1, physics: str = "auto", render_mode: str | None = None, **options: Any
) -> "Sb3VecEnv":
    """Make a Stable-Baselines3 `VecEnv`. The arguments are those of `make_vec`."""
    if "autoreset_mode" in options:
        raise InputError("Stable-Baselines3 always resets in the same step; remove autoreset_mode")
    try:
        from mjx_rwtq.sim.wrappers.sb3_env import Sb3VecEnv
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing; run `pip install stable-baselines3`") from error
    return Sb3VecEnv(make_vec(task, num_envs, physics, "SameStep", render_mode, **options))


def make_evaluation_envs(source: TaskSource, num_envs: int, physics: str) -> "MjxVectorEnv":
    """Make environments without the info wrapper, so that they share the training kernel."""
    from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv

    return MjxVectorEnv(_make_backend(source.task, num_envs, physics), num_envs)


@use_jax_defaults()
def check(
    task: str | type, physics: str = "auto", num_envs: int | None = None, options: Any = None
) -> dict[str, Any]:
    """Validate a task, compare its backend with C MuJoCo, and measure its speed and memory use.

    Args:
        task: A task id, `file.py:Name` or a `Task` subclass.
        physics: The backend: "auto", "fused", "mujoco", "jax" or "warp".
        num_envs: The number of parallel environments. It defaults to that of `train`.
        options: The task's options, as a mapping.

    Returns:
        The measurements, and what training would use, such as `physics`, `observation_size`, `action_size`,
        `reward_terms` and `memory_bytes`.

    Raises:
        InputError: If the task is invalid.
    """
    source, physics = _make_task_source(task, options or {}), PHYSICS("physics", physics)
    num_envs = None if num_envs is None else NUM_ENVS("num_envs", num_envs)

    from mjx_rwtq.analysis import preflight
    from mjx_rwtq.runtime import hardware

    hardware.initialize_jax()
    return preflight.run_preflight(source, physics, num_envs) | {"options": dict(source.options)}


def _make_task_source(task: str | type, options: Any) -> TaskSource:
    return TaskSource.from_name(task, parse_options("options", options))


def _add_info_wrapper(source: TaskSource) -> "Task":
    from rwtq_envs.gymnasium_task import InfoWrapper

    return InfoWrapper(cast("GymnasiumTask", source.task)) if source.is_gymnasium_task else source.task


def _make_backend(task: "Task", num_envs: int, physics: str) -> "Backend":
    from mjx_rwtq.runtime import hardware
    from mjx_rwtq.sim.backends.selection import make_dynamics, select_backend

    hardware.initialize_jax()
    return select_backend(make_dynamics(task, physics), physics, num_envs=num_envs)


def _parse_autoreset_mode(value: Any) -> "AutoresetMode":
    from gymnasium.vector import AutoresetMode

    for mode in AutoresetMode:
        if value in (mode, mode.value):
            return mode
    raise make_unknown_name_error("autoreset_mode", str(value), [mode.value for mode in AutoresetMode])


def _make_camera(source: TaskSource, mode: str, camera_options: dict[str, Any]) -> "PoseRenderer":
    from mjx_rwtq.evaluation.evaluator import make_gymnasium_env
    from mjx_rwtq.sim.models import load_original_model
    from mjx_rwtq.sim.wrappers.vector_env import RENDER_MODES, PoseRenderer

    if mode not in RENDER_MODES:
        raise make_unknown_name_error("render_mode", str(mode), RENDER_MODES)
    if source.is_gymnasium_task:
        original: Any = make_gymnasium_env(source.id).unwrapped
        camera_options = {
            "default_camera_config": original.mujoco_renderer.default_cam_config
        } | camera_options
    model = source.task.model if source.is_external_env else load_original_model(source.task)
    if model is None:
        raise InputError(f"{source.id} has no MuJoCo model to render; remove render_mode")
    return PoseRenderer(model, mode, **camera_options)
