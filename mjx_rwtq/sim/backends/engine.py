"""The engine interface, the base class of engines with a MuJoCo model, and the external engine."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import batch

from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.sim.checked_task import CheckedTask
from mjx_rwtq.sim.models import count_substeps, require_same_rows
from mjx_rwtq.sim.state import PhysicsState, SimState
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.task_trace import UserEnvAdapter
from rwtq_envs.adapter import ExternalEnvAdapter
from rwtq_envs.task import Data, Memory, Named, Parameters, Snapshot, Task

ReadoutFn = Callable[[Data], Any]  # Computes everything that the caller needs from the simulator's data.
# The next state, the readout, and overflow flags if the engine has fixed-size contact buffers.
EngineOutput = tuple[PhysicsState, Any, jax.Array | None]

# MuJoCo computes these fields only on request.
FORCE_FIELDS = {"cfrc_ext", "cfrc_int", "cacc"}
SUBTREE_FIELDS = {"subtree_linvel", "subtree_angmom"}


class Engine(abc.ABC):
    """The simulator of one environment."""

    checked_task: CheckedTask  # The task's methods, validated for this engine.
    sizes: dict[str, int]  # The lengths of "qpos" and "qvel" in a `PhysicsState`.
    dof_count: int
    model: mujoco.MjModel | None = None  # None for an external environment, which no other engine can run.

    @abc.abstractmethod
    def start(self, snapshot: Snapshot, readout_fn: ReadoutFn) -> tuple[PhysicsState, Any]:
        """Return the initial physics state and the result of `readout_fn`."""

    @abc.abstractmethod
    def step(self, state: SimState, control: jax.Array, readout_fn: ReadoutFn) -> EngineOutput:
        """Simulate one task step, and call `readout_fn` on the result."""

    def compute_derived(self, parameters: Parameters) -> Parameters:
        """Compute `SimState.derived` from the randomized `parameters`."""
        return {}

    def get_coordinates(self, states: SimState) -> tuple[jax.Array, jax.Array]:
        """Return `qpos` and `qvel` of a batch of states."""
        return states.motion.qpos, states.motion.qvel

    @abc.abstractmethod
    def get_mocap_poses(self, state: SimState, control: jax.Array) -> Named:
        """Return `mocap_pos` and `mocap_quat`, if they can differ from the keyframe's."""


class ModelEngine(Engine):
    """An engine that simulates `model`, which is the task's model or a simplified version of it."""

    model: mujoco.MjModel

    def __init__(self, task: Task, model: mujoco.MjModel) -> None:
        self.task, self.model, self.sizes, self.dof_count = task, model, get_state_sizes(model), model.nv
        self.checked_task, self.substep_count = CheckedTask(task, self.sizes), count_substeps(task, model)
        self._shape_data = mujoco.MjData(model)
        self._require_original_rows("qpos", "qvel", "act", "ctrl")

    def get_mocap_poses(self, state: SimState, control: jax.Array) -> Named:
        return self.checked_task.inputs(state.memory, control, state.motion)

    def _compute_inputs(self, memory: Memory, control: jax.Array, data: Data) -> Named:
        inputs = self.checked_task.inputs(memory, control, data)
        self._require_original_rows(*inputs)
        return self._get_default_inputs() | inputs

    def _require_original_rows(self, *fields: str) -> None:
        for name in fields:
            values = (get_data_field(data, name) for data in (self.task.home, self._shape_data))
            require_same_rows(self.task, self.model, name, *(len(np.atleast_1d(x)) for x in values))

    def _get_default_inputs(self) -> Named:
        """Return the keyframe's controls, which apply at a reset and when `Task.inputs` omits them."""
        return {"ctrl": jnp.array(self.task.home.ctrl, jnp.float32)}

    def _make_initial_state(self, snapshot: Snapshot) -> PhysicsState:
        act = jnp.array(self.task.home.act, jnp.float32)
        warm_start, empty = jnp.zeros_like(snapshot.qvel), jnp.zeros(0, jnp.uint32)
        return PhysicsState(snapshot.qpos, snapshot.qvel, act, jnp.zeros(()), warm_start, empty)

    def _trace_readout(self, readout_fn: ReadoutFn) -> tuple[dict[str, np.ndarray], Any]:
        """Return the fields that `readout_fn` reads, with their values in `task.home`, and its shapes."""
        fields: dict[str, np.ndarray] = {}

        def read_field(name: str) -> jax.Array:
            fields[name] = get_data_field(self.task.home, name)
            self._require_original_rows(name)
            return jnp.asarray(fields[name])

        return fields, jax.eval_shape(lambda: readout_fn(DataView(read_field)))


class _CheckedExternalTask(CheckedTask):
    """Here a snapshot holds only a PRNG key, `data` is the task state, and metrics are the reward terms."""

    def get_summed_terms(self, terms: Named) -> Named:
        return self._call("get_reward_summands", terms)

    def _validate_snapshot(self, method: str, snapshot: Snapshot) -> Snapshot:
        return snapshot

    def _make_read_only(self, data: Data) -> Data:
        return data

    def _get_logged_terms(self, terms: dict[str, jax.Array], data: Data) -> dict[str, jax.Array]:
        return self._call("get_logged_terms", data)


class ExternalEngine(Engine):
    """A Brax or MuJoCo Playground environment, which simulates itself. Its state is in the memory."""

    def __init__(self, task: ExternalEnvAdapter) -> None:
        self._task, self._env_name = task, type(task.env).__name__
        is_user_code = isinstance(task, UserEnvAdapter)
        self._hint = "fix it" if is_user_code else "its library may be too old for this JAX; upgrade it"
        self.sizes = {"qpos": 0, "qvel": 0}
        self.checked_task = _CheckedExternalTask(task, self.sizes)
        self.dof_count = getattr(task.model, "nv", 1)

    def start(self, snapshot: Snapshot, readout_fn: ReadoutFn) -> tuple[PhysicsState, Any]:
        with wrap_user_errors(f"{self._env_name}.reset", self._hint):
            env_state = self._task.reset_env(snapshot.memory, snapshot.parameters)
        return PhysicsState(*jnp.zeros((len(PhysicsState._fields), 0))), readout_fn(env_state)

    def step(self, state: SimState, control: jax.Array, readout_fn: ReadoutFn) -> EngineOutput:
        with wrap_user_errors(f"{self._env_name}.step", self._hint):
            env_state = self._task.step_env(state.memory, control, state.parameters)
        return state.motion, readout_fn(env_state), None

    def get_coordinates(self, states: SimState) -> tuple[jax.Array, jax.Array]:
        return jax.vmap(self._task.get_coordinates)(states.memory)

    def get_mocap_poses(self, state: SimState, control: jax.Array) -> Named:
        return self._task.get_mocap(state.memory)


class DataView:
    """The `data` argument of a task's methods. Attribute access calls `read_field`."""

    def __init__(self, read_field: Callable[[str], Any]) -> None:
        self._read_field = read_field

    def __getattr__(self, name: str) -> Any:
        return self._read_field(name)


def get_state_sizes(model: mujoco.MjModel) -> dict[str, int]:
    return {"qpos": model.nq, "qvel": model.nv}


def get_data_field(data: mujoco.MjData, name: str) -> np.ndarray:
    """Return a field of `data` as float32 in MJX's shape. Raise if tasks cannot read it."""
    if name in ("contact", "ncon", "nefc") or name.startswith("efc_"):
        raise InputError(
            f"data.{name} differs between simulators; "
            "read a <touch> or <contact> sensor with self.sensor, or data.cfrc_ext"
        )
    if not hasattr(data, name):
        raise make_unknown_name_error(
            "field of data", name, [field for field in dir(data) if not field.startswith("_")]
        )
    if callable(value := getattr(data, name)):
        raise InputError(
            f"data.{name}(...) is not available in MJX; index a field, as in "
            'data.xpos[self.model.body("torso").id], or use self.sensor(data, "name")'
        )
    if name not in batch.DATA_FIELDS:
        raise InputError(f"data.{name} is internal to MuJoCo; use a different field or a sensor")
    array = np.asarray(value, np.float32)
    return array.reshape(-1, 3, 3) if name.endswith(("xmat", "ximat")) else array
