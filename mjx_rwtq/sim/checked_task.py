"""Calls a task's methods during JAX tracing, and validates the types, shapes and names of their results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.runtime.source_location import find_return_location
from mjx_rwtq.sim.models import RANDOMIZABLE_FIELDS, get_model_field
from mjx_rwtq.sim.observations import ObservationGroup, ObservationSpec, get_storage_dtype
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.task_trace import ReadOnlyData, call_task_method
from rwtq_envs.task import Data, Memory, Named, SharedState, SharedStateTask, Snapshot, StepOutcomes, Task

OBSERVE_METHODS = "observe", "observe_for_critic"
_INPUT_FIELDS = "ctrl", "xfrc_applied", "qfrc_applied", "mocap_pos", "mocap_quat", "eq_active"
_STATE_FIELDS = "qpos", "qvel", "act", "time"
_SHAPE_HINTS: dict[tuple[int, ...] | None, str] = {
    None: "a vector; use jnp.ravel and jnp.concatenate",
    (): "a scalar; use jnp.sum, jnp.any or an index",
}


class TaskReadout(NamedTuple):
    memory: Memory
    actor_observation: jax.Array
    privileged_observation: jax.Array

    @property
    def observation(self) -> jax.Array:
        return jnp.concatenate([self.actor_observation, self.privileged_observation])


class TaskOutput(NamedTuple):
    readout: TaskReadout
    reward: jax.Array
    terminated: jax.Array
    terms: Named
    measures: Named


class CheckedTask:
    """A task whose methods raise `InputError`, with the user's source line, on an invalid result."""

    def __init__(self, task: Task, sizes: dict[str, int]) -> None:
        """`sizes` has the lengths of "qpos" and "qvel"."""
        self._task, self._sizes = task, sizes
        self._groups: dict[str, list[ObservationGroup]] = {}  # By method, from the latest trace.

    @property
    def observation_spec(self) -> ObservationSpec:
        """The layout of the latest trace. A privileged group gets a prefix if `observe` also has its name."""
        groups = {group.name: group for group in self._groups["observe"]}
        for group in self._groups["observe_for_critic"]:
            while group.name in groups:
                group = group._replace(name=f"privileged_{group.name}")
            if group.size:
                groups[group.name] = group
        return ObservationSpec(tuple(groups.values()))

    def reset(self, key: jax.Array, shared_state: SharedState = None) -> Snapshot:
        """Sample an initial state. Here and in `restart`, `shared_state` defaults to that of evaluation."""
        return self._apply_shared_state(shared_state, key, lambda key: self._sample_snapshot("reset", key))

    def restart(self, key: jax.Array, ended: Snapshot, shared_state: SharedState = None) -> Snapshot:
        def sample_snapshot(key: jax.Array) -> Snapshot:
            snapshot = self._sample_snapshot("restart", key, ended)
            return self._require_reset_layout("restart", snapshot, jax.eval_shape(self.reset, key))

        return self._apply_shared_state(shared_state, key, sample_snapshot)

    def init_shared_state(self) -> SharedState:
        return self._convert_memory("init_shared_state", self._call("init_shared_state"), "shared state")

    def update_shared_state(self, shared_state: SharedState, outcomes: StepOutcomes) -> SharedState:
        return self._compute_shared_state("update_shared_state", shared_state, outcomes)

    def control(self, action: jax.Array) -> jax.Array:
        shape = self._task.action_bounds[0].shape
        return self._check_shape("control", "controls", self._call("control", action), shape)

    def inputs(self, memory: Memory, control: jax.Array, data: Data) -> Named:
        inputs = self._call("inputs", ReadOnlyData(_StateView(data)), _copy_containers(memory), control)
        return {
            name: self._check_shape("inputs", name, value, getattr(self._task.home, name).shape)
            for name, value in self._check_names("inputs", "input", inputs, _INPUT_FIELDS).items()
        }

    def mirror(self, observation: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        parts = self._split_observation("mirror", observation, action=action)
        mirrored = self._check_names("mirror", "part", self._call("mirror", dict(parts)), list(parts))
        for name, value in mirrored.items():
            parts[name] = self._check_shape("mirror", name, jnp.ravel(jnp.asarray(value)), parts[name].shape)
        *observation_parts, action = parts.values()
        return jnp.concatenate(observation_parts), action

    def guide(self, observation: jax.Array) -> jax.Array:
        action = self._call("guide", self._split_observation("guide", observation))
        return self._check_shape("guide", "an action", action, self._task.action_bounds[0].shape)

    def with_command(self, memory: Memory, command: jax.Array) -> Memory:
        return self._update_memory("with_command", memory, command)

    def compute_initial_readout(self, memory: Memory, data: Data) -> TaskReadout:
        """Return the memory and the observation at an initial state, from the `memory` of `reset`."""
        data = self._make_read_only(data)
        memory = self._convert_memory("first_memory", self._call("first_memory", memory, data))
        return self._compute_readout(data, memory)

    def compute_step_output(self, before: Snapshot, data: Data, control: jax.Array) -> TaskOutput:
        """Call the task's methods on the `data` that results from applying `control` in state `before`."""
        data = self._make_read_only(data)
        memory = self._update_memory("next_memory", before.memory, data, control)
        reward = self._call("reward", before, data, control)
        terms = {
            str(name): self._check_shape("reward", f"a term {name!r}", term, ())
            for name, term in (reward.items() if isinstance(reward, dict) else ())
        }
        total = self._check_shape("reward", "a result", sum(terms.values()) if terms else reward, ())
        terms = self._get_logged_terms(terms, data)
        terminated = self._check_shape("terminated", "a result", self._call("terminated", data, memory), ())
        readout = self._compute_readout(data, memory)
        return TaskOutput(readout, total, terminated != 0, terms, self._compute_measures(data, memory))

    def get_summed_terms(self, terms: Named) -> Named:
        """Return the logged `terms` whose sum is the reward."""
        return terms

    def _validate_snapshot(self, method: str, snapshot: Snapshot) -> Snapshot:
        fields = self._check_names(method, "parameter", snapshot.parameters, RANDOMIZABLE_FIELDS)
        parameters = {
            field: self._check_shape(method, field, value, get_model_field(self._task.model, field).shape)
            for field, value in fields.items()
        }
        qpos = self._check_shape(method, "qpos", snapshot.qpos, (self._sizes["qpos"],))
        qvel = self._check_shape(method, "qvel", snapshot.qvel, (self._sizes["qvel"],))
        return Snapshot(qpos, qvel, self._convert_memory(method, snapshot.memory), parameters)

    def _make_read_only(self, data: Data) -> Data:
        return ReadOnlyData(data)

    def _get_logged_terms(self, terms: Named, data: Data) -> Named:
        return terms

    def _call(self, method: str, *arguments: Any) -> Any:
        return call_task_method(self._task, method, *arguments)

    def _sample_snapshot(self, method: str, key: jax.Array, *arguments: Any) -> Snapshot:
        # The task gets raw key data, which a checkpoint can store if the task keeps it in its memory.
        return self._call_for_snapshot(method, jax.random.key_data(key), *arguments)

    def _call_for_snapshot(self, method: str, *arguments: Any) -> Snapshot:
        snapshot = self._call(method, *_copy_containers(arguments))
        if not isinstance(snapshot, Snapshot):
            raise self._make_error(method, "must return a Snapshot(qpos, qvel, memory)")
        return self._validate_snapshot(method, snapshot)

    def _apply_shared_state(
        self, shared_state: SharedState, key: jax.Array, sample_fn: Callable[[jax.Array], Snapshot]
    ) -> Snapshot:
        """Call `sample_fn` with a key, and pass its result through any `apply_shared_state` of the task."""
        if not isinstance(self._task, SharedStateTask):
            return sample_fn(key)
        if shared_state is None:
            shared_state = self._compute_shared_state("get_evaluation_shared_state")
        sample_key, apply_key = jax.random.split(key)
        method, snapshot = "apply_shared_state", sample_fn(sample_key)
        result = self._call_for_snapshot(method, shared_state, jax.random.key_data(apply_key), snapshot)
        return self._require_reset_layout(method, result, snapshot)

    def _compute_shared_state(self, method: str, *arguments: Any) -> SharedState:
        label, expected = "shared state", self.init_shared_state()
        result = self._convert_memory(method, self._call(method, *_copy_containers(arguments)), label)
        self._require_same_layout(method, label, result, expected, source="init_shared_state")
        return result

    def _require_reset_layout(self, method: str, snapshot: Snapshot, expected: Snapshot) -> Snapshot:
        self._require_same_layout(method, "memory", snapshot.memory, expected.memory)
        self._require_same_layout(method, "parameters", snapshot.parameters, expected.parameters)
        return snapshot

    def _update_memory(self, method: str, memory: Memory, *arguments: Any) -> Memory:
        updated = self._convert_memory(method, self._call(method, _copy_containers(memory), *arguments))
        self._require_same_layout(method, "memory", updated, memory)
        return updated

    def _compute_readout(self, data: Data, memory: Memory) -> TaskReadout:
        vectors = [self._join_groups(method, self._call(method, data, memory)) for method in OBSERVE_METHODS]
        if not vectors[0].size:
            raise self._make_error("observe", "returns no values", "; return at least one")
        return TaskReadout(memory, *vectors)

    def _join_groups(self, method: str, result: Any) -> jax.Array:
        if isinstance(result, dict) and result:
            arrays = [self._to_float32(method, repr(name), value) for name, value in result.items()]
        else:
            arrays, result = [self._check_shape(method, "a result", result, None)], {"observation": result}
        self._groups[method] = [
            ObservationGroup(str(name), array.shape, get_storage_dtype(value), method != "observe")
            for (name, value), array in zip(result.items(), arrays, strict=True)
        ]
        return jnp.concatenate([array.ravel() for array in arrays])

    def _split_observation(self, method: str, observation: jax.Array, **extra_parts: jax.Array) -> Named:
        """Return the non-empty groups of `observation` as vectors, followed by `extra_parts`."""
        groups = [group for source in OBSERVE_METHODS for group in self._groups[source]]
        arrays = jnp.split(observation, np.cumsum([group.size for group in groups[:-1]]))
        items = [(group.name, array) for group, array in zip(groups, arrays, strict=True) if array.size]
        if len(parts := dict(items) | extra_parts) < len(items) + len(extra_parts):
            raise self._make_error(method, "needs a unique name for each part of the observation")
        return parts

    def _compute_measures(self, data: Data, memory: Memory) -> Named:
        result, measures = self._call("measures", data, memory), {}
        for name, value in self._check_names("measures", "measure", result).items():
            scalar = self._check_shape("measures", f"a measure {name!r}", value, ())
            measures[str(name)] = scalar != 0 if jnp.asarray(value).dtype == bool else scalar
        return measures

    def _convert_memory(self, method: str, memory: Memory, label: str = "memory") -> Memory:
        def convert_leaf(leaf: Any) -> jax.Array:
            array = jnp.asarray(leaf)
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                raise TypeError("it holds a typed key; store jax.random.key_data(key)")
            return jax.lax.convert_element_type(array, array.dtype)  # Removes a Python scalar's weak type.

        with wrap_user_errors(
            f"reading the {label} of {self._qualify(method)}", "store only numbers and arrays in it"
        ):
            return jax.tree.map(convert_leaf, memory)

    def _to_float32(self, method: str, label: str, value: Any) -> jax.Array:
        with wrap_user_errors(
            f"reading {label} of {self._qualify(method)}{self._locate(method)}", "return numbers"
        ):
            if value is None:
                raise TypeError("it is None")
            return jnp.asarray(value, jnp.float32)

    def _check_shape(self, method: str, label: str, value: Any, shape: tuple[int, ...] | None) -> jax.Array:
        """Return `value` as float32. A `shape` of None accepts a vector of any length."""
        array = self._to_float32(method, label, value)
        if array.shape == shape or (shape is None and array.ndim == 1):
            return array
        expected = _SHAPE_HINTS.get(shape, f"shape {shape}, as in the model")
        raise self._make_error(method, f"returns {label} of shape {array.shape}", f"; expected {expected}")

    def _check_names(self, method: str, label: str, result: Any, valid_names: Sequence[str] = ()) -> Named:
        """Return `result` as a dictionary. An empty `valid_names` accepts any key."""
        source = f"from {self._qualify(method)}{self._locate(method)}"
        if not isinstance(result, Mapping):
            raise InputError(f"the {label}s {source} must be a dictionary, not a {type(result).__name__}")
        for name in result:
            if valid_names and name not in valid_names:
                raise make_unknown_name_error(f"{label} {source}", str(name), valid_names)
        return dict(result)

    def _require_same_layout(self, method: str, label: str, *trees: Any, source: str = "reset") -> None:
        actual, expected = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", trees)
        # Compared in flattened form, because a dataclass compares its static arrays with ==.
        if jax.tree.flatten(actual) != jax.tree.flatten(expected):
            hint = f"; keep the names, shapes and dtypes of the {label} that {source} returns"
            raise self._make_error(method, f"changes {expected} to {actual}", hint)

    def _make_error(self, method: str, problem: str, hint: str = "") -> InputError:
        return InputError(f"{self._qualify(method)} {problem}{self._locate(method)}{hint}")

    def _qualify(self, method: str) -> str:
        return f"{type(self._task).__name__}.{method}"

    def _locate(self, method: str) -> str:
        return find_return_location(getattr(self._task, method))


class _StateView:
    """Exposes only the state fields of `data`. Before a physics step, the others are not computed yet."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def __getattr__(self, name: str) -> jax.Array:
        if name not in _STATE_FIELDS:
            raise AttributeError(
                f"data has only {', '.join(_STATE_FIELDS)} in inputs, so store data.{name} in next_memory"
            )
        return getattr(self._data, name)


def _copy_containers(tree: Any) -> Any:
    """Rebuild the containers of `tree`, because the task may mutate a dictionary."""
    return jax.tree.map(lambda x: x, tree)
