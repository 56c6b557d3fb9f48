"""The batched simulation behind Gymnasium's `VectorEnv` interface."""

import contextlib
import copy
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from mjx_rwtq.config.parsers import IntegerParser
from mjx_rwtq.errors import InputError, RunError, make_unknown_name_error
from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.runtime.mujoco_state import set_pose
from mjx_rwtq.sim import numerical_errors
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.episodes import AutoResetState, EnvState, SharedTaskState, TimeStep, select_envs, step_envs
from mjx_rwtq.sim.packed_state import unpack_state, wrap_packed_backend
from mjx_rwtq.sim.state import SimState
from rwtq_envs.gymnasium_task import Info
from rwtq_envs.task import Memory, Snapshot, overrides_method

RENDER_MODES = ("rgb_array", "depth_array")
_MAX_UNOPTIMIZED_ENVS = 64  # Up to this batch size, the call to C MuJoCo dominates the time of a step.
_IMAGE_SIZE_PARSER = IntegerParser(1, 4096)


class MjxVectorEnv(VectorEnv):
    """A batch of environments that takes and returns NumPy arrays, without the privileged observations.

    `info["diverged"]` marks environments that were truncated because their physics diverged.
    `info["reward_NAME"]` is a reward term, and `info["measure_NAME"]` is a measure. A reward or an
    observation that is not finite while the physics is stable raises `RunError`.
    """

    def __init__(
        self,
        backend: Backend,
        num_envs: int,
        autoreset_mode: AutoresetMode | None = None,
        renderer: "PoseRenderer | None" = None,
    ) -> None:
        """An `autoreset_mode` of None is for evaluation: `NEXT_STEP`, with a constant shared state."""
        is_evaluation, autoreset_mode = autoreset_mode is None, autoreset_mode or AutoresetMode.NEXT_STEP
        task, backend = backend.dynamics.task, wrap_packed_backend(backend)
        self.metadata = {"autoreset_mode": autoreset_mode, "render_modes": list(RENDER_MODES)}
        if renderer:
            self.render_mode, self.metadata["render_fps"] = renderer.mode, round(1 / task.dt)
        self.num_envs, self.physics, self.autoreset_mode = num_envs, backend.name, autoreset_mode
        self.max_episode_steps = task.episode_steps
        self._backend, self._choice_count, self._renderer = backend, len(task.levels), renderer
        is_host_bound = backend.name == "mujoco" and num_envs <= _MAX_UNOPTIMIZED_ENVS
        jit = hardware.jit_unoptimized if is_host_bound else jax.jit
        self._reset_fn = jit(functools.partial(_reset_batch, backend, is_evaluation))
        self._step_fn = jit(functools.partial(_step_batch, backend, autoreset_mode))
        self._start_fn = jax.jit(backend.start)
        self._poses_fn = jax.jit(functools.partial(_compute_poses, backend))
        self._command_fn = jax.jit(jax.vmap(backend.dynamics.checked_task.with_command))
        self._state: AutoResetState | None = None
        self._needs_reset = np.zeros(num_envs, bool)
        # Kept even if it is None, because any other value would make JAX trace the physics again.
        self._device = jax.config.values["jax_default_device"]
        self._divergence_monitor = numerical_errors.DivergenceMonitor(1)
        self._divergence_count = self._episode_count = 0

        self._actor_size = size = backend.dynamics.actor_observation_size
        self.single_observation_space = Box(-np.inf, np.inf, (size,), np.float32)
        self.single_action_space = Discrete(len(task.levels)) if task.levels else Box(*task.action_bounds)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._last_actions = self._validate_actions(np.zeros(self.action_space.shape or ()))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all environments, or those in the boolean `options["reset_mask"]` of shape [num_envs].

        `seed` is one integer, or a list with one for each environment. A masked environment whose episode has
        ended uses the task's `restart`, as in an autoreset. Without a mask, any shared state is
        reinitialized too. Returns the observations and `info`.
        """
        shared = None
        mask, restart_mask = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        if options and "reset_mask" in options:
            mask = self._to_batch("reset_mask", options["reset_mask"]).astype(bool)
            restart_mask = mask & self._needs_reset & overrides_method(self._backend.dynamics.task, "restart")
            shared = self._state.shared if self._state else None
        reset_mask = mask & ~restart_mask
        previous = None if reset_mask.all() else self._get_current_state().env_state
        env_keys = self._apply_seed(seed)
        with self._restore_jax_config():
            key = jax.random.PRNGKey(self.np_random.integers(2**32))
            self._state, observation, info = self._reset_fn(
                key, env_keys, previous, shared, reset_mask, restart_mask
            )
        self._needs_reset = self._needs_reset & ~mask
        self._episode_count += int(mask.sum())
        return np.array(observation)[:, : self._actor_size], _mask_info(info, mask)

    def step(self, actions: ArrayLike) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Apply `actions`, of shape [num_envs, action_size] or, if discrete, [num_envs]."""
        if self.autoreset_mode == AutoresetMode.DISABLED and self._needs_reset.any():
            raise gymnasium.error.ResetNeeded('an episode ended; call reset(options={"reset_mask": ended})')
        state, self._last_actions = self._get_current_state(), self._validate_actions(actions)
        with self._restore_jax_config():
            self._state, results = self._step_fn(state, self._needs_reset, self._last_actions)
        step, observation, step_info, reset_info = jax.tree.map(np.array, results)
        self._check_step(step)
        was_stepped, done = ~self._needs_reset, step.done
        is_same_step = self.autoreset_mode == AutoresetMode.SAME_STEP
        was_reset = done if is_same_step else self._needs_reset
        if not is_same_step:
            self._needs_reset = done

        metrics, is_continuing = step.metrics, was_stepped & ~was_reset
        info = _mask_info(step_info, is_continuing) | _mask_info(metrics, is_continuing, keep_empty=True)
        for name, values in _mask_info(reset_info, was_reset).items():
            info[name] = info[name] + values if name in info else values  # The two masks are disjoint.
        diverged = _mask_info({"diverged": step.diverged}, step.diverged)
        if is_same_step and done.any():
            info["final_obs"], info["_final_obs"] = np.full(self.num_envs, None, object), done.copy()
            for index in np.flatnonzero(done):
                info["final_obs"][index] = step.observation[index, : self._actor_size]
            info["final_info"] = _mask_info(step_info | metrics, done) | diverged
            info["_final_info"] = done.copy()
        info |= diverged
        return observation[:, : self._actor_size], step.reward, step.terminated, step.truncated, info

    def render(self) -> tuple[Any, ...] | None:
        """Return an image of each environment, or None if there is no `render_mode`."""
        if self._renderer is None:
            gymnasium.logger.warn('render_mode is None; pass render_mode="rgb_array" to make_vec')
            return None
        return tuple(map(self._renderer.render_pose, self.get_poses()))

    def close_extras(self, **_: Any) -> None:
        if self._renderer:
            self._renderer.close()

    def get_state(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `qpos`, of shape [num_envs, nq], and `qvel`, of shape [num_envs, nv]."""
        states = self._get_current_state().env_state.world
        with self._restore_jax_config():
            qpos, qvel = numerical_errors.get_coordinates(self._backend.dynamics, states)
        return np.array(qpos), np.array(qvel)

    def set_state(self, qpos: ArrayLike, qvel: ArrayLike) -> np.ndarray:
        """Set `qpos` [num_envs, nq] and `qvel` [num_envs, nv], and return the new observations."""
        states, dynamics = self._get_current_state().env_state.world, self._backend.dynamics
        if dynamics.model is None:
            raise InputError("the state of a Brax or Playground environment cannot be set")
        qpos = self._to_batch("qpos", qpos, dynamics.model.nq)
        qvel = self._to_batch("qvel", qvel, dynamics.model.nv)
        memory = _extract_reset_memory(states.memory, dynamics.input_shapes[0].memory)
        with self._restore_jax_config():
            states = self._start_fn(Snapshot(jnp.asarray(qpos), jnp.asarray(qvel), memory, states.parameters))
        self._set_sim_states(states)
        self._needs_reset = np.zeros_like(self._needs_reset)
        return np.array(states.observation)[:, : self._actor_size]

    def set_command(self, commands: ArrayLike) -> None:
        """Set `commands` [num_envs, len(command_ranges)] for the next step. The task may resample them."""
        states, ranges = self._get_current_state().env_state.world, self._backend.dynamics.task.command_ranges
        if not ranges:
            raise InputError("this task takes no command; define command_ranges and with_command")
        commands = self._to_batch("commands", commands, len(ranges))
        _require_finite("commands", commands, "pass values within the task's command_ranges")
        with self._restore_jax_config():
            self._set_sim_states(states._replace(memory=self._command_fn(states.memory, commands)))

    def get_poses(self) -> np.ndarray:
        """Return each environment's `qpos`, `mocap_pos` and `mocap_quat`, concatenated into one row."""
        with self._restore_jax_config():
            return np.array(self._poses_fn(self._get_current_state().env_state.world, self._last_actions))

    @contextlib.contextmanager
    def _restore_jax_config(self) -> Iterator[None]:
        """Use the JAX settings and the device of the constructor, which the caller may have changed."""
        with use_jax_defaults(), jax.default_device(self._device):
            yield

    def _get_current_state(self) -> AutoResetState:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self._state

    def _set_sim_states(self, states: SimState) -> None:
        state = self._get_current_state()
        self._state = state._replace(env_state=state.env_state._replace(world=states))

    def _apply_seed(self, seed: Any) -> np.ndarray | None:
        """Seed `np_random`. For a list of seeds, also return a raw key for each environment."""
        seed = seed.tolist() if isinstance(seed, np.ndarray) else seed
        is_list = isinstance(seed, Sequence)
        explicit_seeds = [value for value in (seed if is_list else [seed]) if value is not None]
        if not all(isinstance(value, numbers.Integral) and int(value) >= 0 for value in explicit_seeds):
            raise InputError(f"seed must be a non-negative integer, or a list of them, not {seed!r}")
        if not is_list:
            super().reset(seed=None if seed is None else int(seed))
            return None
        if len(seed) != self.num_envs:
            raise InputError(f"a list of seeds must have length num_envs ({self.num_envs}), not {len(seed)}")
        if explicit_seeds:
            self.np_random = np.random.default_rng(explicit_seeds)
        generators = (self.np_random if value is None else np.random.default_rng(value) for value in seed)
        return np.array([generator.integers(2**32, size=2) for generator in generators], np.uint32)

    def _check_step(self, step: TimeStep) -> None:
        """Raise an error of the backend or the task, and warn about frequent divergences."""
        self._backend.raise_if_failed()
        if step.error_code.any():
            message = numerical_errors.describe_error_code(int(step.error_code.max()), list(step.metrics))
            raise RunError(f"{message}; {numerical_errors.INVALID_VALUE_HINT}")
        self._divergence_count += int(step.diverged.sum())
        self._divergence_monitor.record_totals(self._divergence_count, self._episode_count)
        self._episode_count += int(step.done.sum())

    def _validate_actions(self, actions: ArrayLike) -> np.ndarray:
        if not self._choice_count:
            batch = self._to_batch("actions", actions, self._backend.dynamics.action_size)
            batch[self._needs_reset] = 0  # The step that resets an environment ignores its action.
            _require_finite("actions", batch, "check the policy's outputs and its weights")
            return batch
        indices = self._to_batch("actions", actions)
        if not np.isin(indices, range(self._choice_count)).all():
            raise InputError(f"actions must be integers from 0 to {self._choice_count - 1}")
        return indices.astype(np.int32)

    def _to_batch(self, name: str, values: ArrayLike, *shape: int) -> np.ndarray:
        try:
            array = np.array(values, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a numeric array of shape {(self.num_envs, *shape)}") from error
        if array.shape != (self.num_envs, *shape):
            raise InputError(f"{name} must have shape {(self.num_envs, *shape)}, not {array.shape}")
        return array


class PoseRenderer:
    """Renders poses with Gymnasium's `MujocoRenderer`. `options` are Gymnasium's other camera keywords."""

    def __init__(
        self, model: mujoco.MjModel, mode: str, width: int = 480, height: int = 480, **options: Any
    ) -> None:
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        width, height = _IMAGE_SIZE_PARSER("width", width), _IMAGE_SIZE_PARSER("height", height)
        _validate_camera(model, options.get("camera_id"), options.get("camera_name"))
        self.mode, self._model = mode, copy.copy(model)
        self._model.vis.global_.offwidth, self._model.vis.global_.offheight = width, height
        self._data, camera_config = mujoco.MjData(self._model), options.pop("default_camera_config", None)
        self._renderer = MujocoRenderer(self._model, self._data, camera_config, width, height, **options)

    def render_pose(self, pose: np.ndarray) -> Any:
        set_pose(self._data, pose)
        mujoco.mj_fwdPosition(self._model, self._data)
        try:
            return self._renderer.render(self.mode)
        except (RuntimeError, ImportError, mujoco.FatalError) as error:
            raise RunError(
                f"rendering needs OpenGL ({' '.join(str(error).split())[:150]}); "
                "without a display, install EGL or OSMesa and set MUJOCO_GL to egl or osmesa"
            ) from error

    def close(self) -> None:
        self._renderer.close()


def _validate_camera(model: mujoco.MjModel, camera_id: Any, camera_name: Any) -> None:
    """MuJoCo aborts the process on an invalid `camera_id`, and Gymnasium ignores an invalid `camera_name`."""
    if camera_id is not None and camera_name is not None:
        raise InputError("camera_id and camera_name are mutually exclusive; remove one")
    if camera_id not in (None, *range(-1, model.ncam)):
        raise InputError(f"camera_id must be below {model.ncam}, or -1 for a free camera, not {camera_id!r}")
    names = [model.camera(index).name for index in range(model.ncam)]
    if camera_name not in (None, *names):
        if not names:
            raise InputError("the model defines no camera; remove camera_name")
        raise make_unknown_name_error("camera_name", str(camera_name), names)


def _require_finite(name: str, values: np.ndarray, hint: str) -> None:
    if not (is_valid := abs(values) < mujoco.mjMAXVAL).all():
        row, column = np.argwhere(~is_valid)[0]
        raise InputError(
            f"{name}[{row}, {column}] is {values[row, column]:g}, but {name} must be finite and below "
            f"{mujoco.mjMAXVAL:.0e} in magnitude; {hint}"
        )


def _extract_reset_memory(memories: Memory, reset_shapes: Memory) -> Memory:
    """Return the leaves of a batch of memories that `reset` creates, without those of `first_memory`."""
    leaves = dict(jax.tree.leaves_with_path(memories))

    def get_leaf(path: Any, expected: jax.ShapeDtypeStruct) -> jax.Array:
        leaf = leaves.get(path)
        if leaf is None or (leaf.shape[1:], leaf.dtype) != (expected.shape, expected.dtype):
            raise InputError(
                f"set_state needs the memory{jax.tree_util.keystr(path)} that reset returns, "
                "but first_memory removes or reshapes it"
            )
        return leaf

    return jax.tree.map_with_path(get_leaf, reset_shapes)


def _mask_info(info: dict[str, Any], mask: Any, keep_empty: bool = False) -> dict[str, Any]:
    """Batch `info` as Gymnasium does: zeros outside `mask`, the mask under `_name`, and no empty entries."""
    if not (info and (keep_empty or mask.any())):
        return {}
    masked, excluded_indices = {}, np.flatnonzero(~mask)
    for name, values in info.items():
        masked[name], masked[f"_{name}"] = np.array(values), mask.copy()
        if len(excluded_indices):
            masked[name][excluded_indices] = 0
    return masked


def _compute_poses(backend: Backend, states: SimState, actions: jax.Array) -> jax.Array:
    dynamics, home = backend.dynamics, backend.dynamics.task.home

    def compute_pose(qpos: jax.Array, state: SimState, action: jax.Array) -> jax.Array:
        inputs = dynamics.engine.get_mocap_poses(state, dynamics.checked_task.control(action))
        mocap = (jnp.ravel(inputs.get(name, getattr(home, name))) for name in ("mocap_pos", "mocap_quat"))
        return jnp.concatenate([qpos, *mocap])

    qpos, _ = numerical_errors.get_coordinates(dynamics, states)
    return jax.vmap(compute_pose)(qpos, unpack_state(states), actions)


def _reset_batch(
    backend: Backend,
    is_evaluation: bool,
    key: jax.Array,
    env_keys: jax.Array | None,
    previous: EnvState | None,
    shared: SharedTaskState | None,
    reset_mask: jax.Array,
    restart_mask: jax.Array,
) -> tuple[AutoResetState, jax.Array, Info]:
    shared = None if is_evaluation else shared or SharedTaskState.create(backend)
    state = AutoResetState.create(backend, key, len(reset_mask), env_keys, shared)
    if previous is not None:
        state = state._replace(env_state=select_envs(reset_mask, state.env_state, previous))
        if overrides_method(backend.dynamics.task, "restart"):
            state = state.reset_masked(backend, restart_mask)
    return state, state.env_state.world.observation, state.compute_reset_info(backend)


def _step_batch(
    backend: Backend, mode: AutoresetMode, state: AutoResetState, needs_reset: jax.Array, action: jax.Array
) -> tuple[AutoResetState, tuple[TimeStep, jax.Array, Info, Info]]:
    """Return the next state, and (step, observation after autoreset, `info` before it, `info` after it)."""
    env_state, step = step_envs(backend, state.env_state, action)
    if overrides_method(backend.dynamics.task, "restart"):  # It needs the previous step's final state.
        env_state = select_envs(needs_reset, state.env_state, env_state)
    state = state._replace(env_state=env_state)
    info = state.compute_info(backend)
    if mode == AutoresetMode.DISABLED:
        return state.update_shared_state(backend, step), (step, step.observation, info, {})
    step = select_envs(needs_reset, jax.tree.map(jnp.zeros_like, step), step)
    mask = step.done if mode == AutoresetMode.SAME_STEP else needs_reset
    state = state.update_shared_state(backend, step).reset_masked(backend, mask)
    observation = select_envs(mask, state.env_state.world.observation, step.observation)
    return state, (step, observation, info, state.compute_reset_info(backend))
