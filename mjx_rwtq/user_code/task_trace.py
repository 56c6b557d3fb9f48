"""Calls a task's methods while JAX traces them, and traces them all as one function without a simulator."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from mjx_rwtq.user_code.error_reporting import ReadOnlyError, wrap_user_errors
from mjx_rwtq.user_code.purity import TASK_HINTS, call_with_purity_check
from rwtq_envs.adapter import ExternalEnvAdapter
from rwtq_envs.task import Data, SharedStateTask, Snapshot, StepOutcomes, Task, overrides_method

_OBSERVATION_METHODS = "observe", "observe_for_critic"


class UserEnvAdapter(ExternalEnvAdapter):
    """Adapts a user's own Brax or Playground environment, and checks that `reset` and `step` are pure."""

    def __init__(self, env: Any) -> None:
        hint = "pass the environment without its wrappers"
        with wrap_user_errors(f"unwrapping {type(env).__name__}", hint):
            super().__init__(env)

    def _call_env(self, method: str, *args: Any) -> Any:
        return call_with_purity_check(self.env, method, *args)


class ReadOnlyData:
    """The `data` argument of a task's methods. A write raises, because the simulator would ignore it."""

    __slots__ = ("_data",)

    def __init__(self, data: Data) -> None:
        object.__setattr__(self, "_data", data)

    def __getattr__(self, name: str) -> Any:
        if name in ("replace", "tree_replace", "_replace"):
            raise ReadOnlyError(f"data.{name} cannot change the physics")
        return getattr(self._data, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ReadOnlyError(f"data.{name} is read-only")


class _PlaceholderData:
    """Stands in for `MjData`. Each field is an array of zeros that is tagged with its name in the jaxpr."""

    def __init__(self, task: Task, prefix: str) -> None:
        self._home, self._prefix = task.home, prefix

    def __getattr__(self, name: str) -> jax.Array:
        zeros = jnp.zeros(np.shape(getattr(self._home, name)))
        is_rotation = name.endswith(("xmat", "ximat"))
        return checkpoint_name(zeros.reshape(-1, 3, 3) if is_rotation else zeros, f"{self._prefix} {name}")


def call_task_method(task: Task, method: str, *args: Any) -> Any:
    """Call a method of `task`, raising `InputError` if it fails or is impure."""
    with (
        wrap_user_errors(f"{type(task).__name__}.{method}", is_task=True),
        jax.default_matmul_precision("highest"),  # Disables TF32 on a GPU.
        jax.named_scope("task"),  # Marks the task's operations for the kernel compiler.
    ):
        if type(task).__module__.startswith(("rwtq_envs.", "mjx_rwtq.")):  # Built-in tasks are pure.
            return getattr(task, method)(*args)
        _ = task.home  # Load the model first, so that it does not count as a side effect.
        return call_with_purity_check(task, method, *args, hints=TASK_HINTS)


def trace_task(task: Task, function: Callable[..., Any]) -> tuple[Any, list[tuple[str, tuple[int, ...]]]]:
    """Return the jaxpr of `function(task, key, action)`, and the pytree path and shape of each output."""
    action = np.int32(0) if task.levels else np.zeros(len(task.action_bounds[0]), np.float32)
    function = functools.partial(function, task)
    with wrap_user_errors(type(task).__name__), jax.default_matmul_precision("highest"):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(np.zeros(2, np.uint32), action)
    leaves = jax.tree.leaves_with_path(shapes)
    return jaxpr, [(jax.tree_util.keystr(path, simple=True), leaf.shape) for path, leaf in leaves]


def call_step_methods(task: Task, key: jax.Array, action: jax.Array) -> Any:
    """Call the methods of one reset and one step. The structure of the result is part of the fingerprint.

    `_to_arrays` also copies a memory's containers, which the next method may modify in place.
    """
    if isinstance(task, ExternalEnvAdapter):  # Its methods include the simulator.
        initial = task.reset(key)
        state = task.reset_env(initial.memory, initial.parameters)
        return state, task.step_env(state, action, initial.parameters)
    call = functools.partial(call_task_method, task)

    def compute_observations(data: Data, memory: Any) -> list[Any]:
        results = (call(method, data, memory) for method in _OBSERVATION_METHODS)
        return [
            list(map(jnp.asarray, x.values())) if isinstance(x, dict) else jnp.asarray(x) for x in results
        ]

    initial, control = call("reset", key), jnp.asarray(call("control", action))
    data, next_data = (ReadOnlyData(_PlaceholderData(task, prefix)) for prefix in ("first", "next"))
    memory = call("first_memory", _to_arrays(initial.memory), data)
    before = Snapshot(data.qpos, data.qvel, _to_arrays(memory), _to_arrays(initial.parameters))
    next_memory = _to_arrays(call("next_memory", _to_arrays(memory), next_data, control))
    outcome = call("reward", before, next_data, control), call("terminated", next_data, next_memory)
    outputs = [initial[:2], initial.parameters, control, compute_observations(data, before.memory)]
    outputs += [next_memory, outcome, compute_observations(next_data, next_memory), before.memory]
    ended = Snapshot(next_data.qpos, next_data.qvel, _to_arrays(next_memory), before.parameters)
    optional_methods = {
        "inputs": (data, _to_arrays(memory), control),
        "restart": (key, ended),
        "measures": (next_data, next_memory),
    }
    outputs += [call(name, *args) for name, args in optional_methods.items() if overrides_method(task, name)]
    if isinstance(task, SharedStateTask):
        first = before._replace(memory=_to_arrays(initial.memory))
        outputs += _call_shared_state_methods(task, key, first, before)
    return _to_arrays(outputs)


def _call_shared_state_methods(task: Task, key: jax.Array, first: Snapshot, last: Snapshot) -> list[Any]:
    """`first` and `last` have the structure of a snapshot from `reset`, and of one after a step."""
    call, flag = functools.partial(call_task_method, task), jnp.array(False)
    initial = _to_arrays(call("init_shared_state"))
    outcomes = jax.tree.map(lambda x: jnp.stack([x, x]), StepOutcomes(flag, flag, last))
    return [
        initial,
        call("get_evaluation_shared_state"),
        call("update_shared_state", *_make_placeholders((initial, outcomes))),
        call("apply_shared_state", *_make_placeholders((initial, key, first))),
    ]


def _make_placeholders(tree: Any) -> Any:
    """Tag each leaf with its path, so that the jaxpr distinguishes it from other leaves and constants."""
    return jax.tree.map_with_path(lambda path, x: checkpoint_name(x, jax.tree_util.keystr(path)), tree)


def call_training_method(method: str, task: Task, key: jax.Array, action: jax.Array) -> Any:
    """Call "guide" or "mirror" on placeholder observation parts that are tagged with their names."""
    call = functools.partial(call_task_method, task)
    initial = call("reset", key)
    if isinstance(task, ExternalEnvAdapter):
        data = task.reset_env(initial.memory, initial.parameters)
    else:
        data = ReadOnlyData(_PlaceholderData(task, "first"))
    memory, parts = _to_arrays(call("first_memory", _to_arrays(initial.memory), data)), {}
    for observation in (call(name, data, memory) for name in _OBSERVATION_METHODS):
        named_parts = observation if isinstance(observation, dict) else {"observation": observation}
        for name, part in named_parts.items():
            if size := jnp.asarray(part).size:
                parts[str(name)] = checkpoint_name(jnp.zeros(size), f"part {name}")
    if method == "guide":
        return jnp.asarray(call(method, parts))
    parts["action"] = checkpoint_name(jnp.zeros(len(task.action_bounds[0])), "action")
    return {name: jnp.asarray(part) for name, part in call(method, parts).items()}


def _to_arrays(tree: Any) -> Any:
    return jax.tree.map(jnp.asarray, tree)
