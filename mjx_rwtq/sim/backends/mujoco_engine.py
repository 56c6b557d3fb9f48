"""C MuJoCo as a host callback from JAX, with the model's solver and its full float64 state."""

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from mujoco import batch

from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.runtime import machine
from mjx_rwtq.sim.backends.engine import (
    FORCE_FIELDS,
    SUBTREE_FIELDS,
    DataView,
    EngineOutput,
    ModelEngine,
    ReadoutFn,
)
from mjx_rwtq.sim.models import get_field_path, get_model_field
from mjx_rwtq.sim.state import PhysicsState, SimState
from rwtq_envs.task import Named, Parameters, Snapshot, Task

_Arrays = dict[str, np.ndarray]

_FULL_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_ENABLE, _WARNING = mujoco.mjtEnableBit, mujoco.mjtWarning
_UNSTABLE_WARNINGS = [int(getattr(_WARNING, f"mjWARN_BAD{x}")) for x in ("CTRL", "QPOS", "QVEL", "QACC")]
_OVERFLOW_WARNINGS = [int(_WARNING.mjWARN_CONTACTFULL), int(_WARNING.mjWARN_CNSTRFULL)]
# The model fields that FORCE_FIELDS and SUBTREE_FIELDS are computed from.
_OPTIONAL_FIELD_INPUTS = "body_mass", "body_inertia", "body_subtreemass", "gravity"
_simulation_lock = threading.Lock()  # A call uses every core, and MuJoCo's log settings are global.


class MujocoEngine(ModelEngine):
    """Under `vmap`, the whole batch is one host callback."""

    def __init__(self, task: Task, model: mujoco.MjModel) -> None:
        super().__init__(task, model)
        self.simulator = BatchSimulator(model, task.home)

    def start(self, snapshot: Snapshot, readout_fn: ReadoutFn) -> tuple[PhysicsState, Any]:
        home_state = jnp.zeros(self.simulator.state_word_count, jnp.uint32)
        physics = self._make_initial_state(snapshot)._replace(exact=home_state)
        return self._simulate(physics, snapshot.parameters, self._get_default_inputs(), readout_fn, 0)

    def step(self, state: SimState, control: jax.Array, readout_fn: ReadoutFn) -> EngineOutput:
        compute_inputs = functools.partial(self._compute_inputs, state.memory, control)

        def advance(physics: PhysicsState, readout_fn: ReadoutFn, steps: int) -> tuple[PhysicsState, Any]:
            return self._simulate(physics, state.parameters, compute_inputs(physics), readout_fn, steps)

        if not self._trace_readout(compute_inputs)[0]:  # With constant inputs, one callback is enough.
            return *advance(state.motion, readout_fn, self.substep_count), None
        physics, _ = jax.lax.scan(
            lambda carry, _: advance(carry, lambda _: None, 1), state.motion, length=self.substep_count - 1
        )
        return *advance(physics, readout_fn, 1), None

    def _simulate(
        self, physics: PhysicsState, parameters: Parameters, inputs: Named, readout_fn: ReadoutFn, steps: int
    ) -> tuple[PhysicsState, Any]:
        read_fields, state_fields = self._trace_readout(readout_fn)[0], physics._asdict()
        shapes = jax.eval_shape(lambda: read_fields | state_fields)
        simulate = functools.partial(self.simulator.simulate, shapes=shapes, steps=steps)
        fields = _call_on_host(simulate, shapes, state_fields | inputs, parameters)
        physics = PhysicsState(*(fields[name] for name in PhysicsState._fields))
        return physics, readout_fn(DataView(fields.__getitem__))


def _call_on_host(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """Call `function` from traced code. A CPU uses XLA's buffers, as copying costs a small robot's step."""

    def write_results(_: Any, buffers: Any, *arguments: Any) -> None:
        results = function(*arguments)
        jax.tree.map(lambda buffer, result: np.copyto(np.asarray(buffer), result), buffers, results)

    return jax.lax.platform_dependent(
        *arguments,
        cpu=buffer_callback(write_results, shapes, vmap_method="broadcast_all"),
        default=functools.partial(jax.pure_callback, function, shapes, vmap_method="broadcast_all"),
    )


class BatchSimulator:
    """`mujoco.batch` as a pure function of a batch of states, on all CPU cores.

    A state has float32 fields and "exact": the bits of MuJoCo's full float64 state, or zeros for `home`.
    "exact" includes what has no field, such as delay histories, whose timestamps must not be rounded.
    A float32 field overrides "exact" only where it differs from the rounded exact value.
    """

    def __init__(self, model: mujoco.MjModel, home: mujoco.MjData) -> None:
        self._model = disable_hidden_state(model)
        self._home_state = np.empty(mujoco.mj_stateSize(model, _FULL_STATE))
        mujoco.mj_getState(model, home, self._home_state, _FULL_STATE)
        self.state_word_count = self._home_state.view(np.uint32).size
        self.pending_errors: list[Exception] = []  # Host callbacks cannot raise.
        self._batch: Any = None

    def simulate(self, inputs: Any, parameters: Any, shapes: Any, steps: int) -> _Arrays:
        """Return the fields in `shapes` after `steps` physics steps, or after `mj_forward` if that is 0."""
        batch_shape = inputs["time"].shape

        def flatten_batch(arrays: Any) -> _Arrays:
            count, rank = math.prod(batch_shape), len(batch_shape)
            return {name: np.asarray(x).reshape(count, *x.shape[rank:]) for name, x in arrays.items()}

        inputs, parameters = flatten_batch(inputs), flatten_batch(parameters)
        with _simulation_lock, suppress_mujoco_log(), np.errstate(all="ignore"):
            fields = self._simulate_rows(inputs, parameters, set(shapes) - {"exact"}, steps)
            return {k: np.array(fields[k], x.dtype).reshape(batch_shape + x.shape) for k, x in shapes.items()}

    def _simulate_rows(self, inputs: _Arrays, parameters: _Arrays, names: set[str], steps: int) -> _Arrays:
        optional_names, count = names & (FORCE_FIELDS | SUBTREE_FIELDS), len(inputs["time"])
        sims, rows = self._reserve_batch(count, is_persistent=bool(optional_names)), np.arange(count)
        fields = {name: self._bind(name)[:count] for name in names}
        self._set_parameters(parameters, count)
        if sims.persistent and not steps:  # Otherwise the previous episode's forces would remain.
            sims.reset(rows, stage=mujoco.mjtStage.mjSTAGE_NONE)
        sims.warning[:] = 0  # The counters accumulate over calls.
        self._set_states(inputs, count)

        with contextlib.suppress(batch.SimulationError):
            sims.step(rows, steps) if steps else sims.forward(rows)
        if optional_names:
            fields |= self._compute_optional_fields(optional_names, count, has_stepped=steps > 0)
        # MuJoCo resets an unstable simulation, but the caller has to detect the divergence.
        sims.qvel[self._find_failed_rows(count)] = np.nan
        return fields | {"exact": np.ascontiguousarray(sims.state[:count]).view(np.uint32)}

    def _reserve_batch(self, count: int, is_persistent: bool) -> Any:
        """Grow the batch if needed. Calls of all sizes share one, since it holds a copy of the meshes."""
        if previous := self._batch:
            count, is_persistent = max(count, previous.nsim), is_persistent or previous.persistent
        if not previous or (count, is_persistent) != (previous.nsim, previous.persistent):
            self._batch = batch.Batch(self._model, count, machine.get_core_count(), persistent=is_persistent)
            self._bind = functools.cache(self._batch.bind)
            self._has_constants = np.zeros(count, bool)
        return self._batch

    def _set_parameters(self, parameters: _Arrays, count: int) -> None:
        """Write the randomized fields. `mj_setConst` costs a few steps, so only changed rows run it."""
        is_stale = ~self._has_constants[:count]
        for name, values in parameters.items():
            current = self._batch.expand(get_field_path(name))[:count]
            is_stale |= (current != values).reshape(count, -1).any(axis=1)
            current[:] = values
        if parameters and is_stale.any():
            self._has_constants[:count] = True
            try:
                self._batch.set_const(np.flatnonzero(is_stale))
            except batch.SimulationError as error:
                self.pending_errors.append(RunError(f"{error}; fix the parameters that reset samples"))

    def _set_states(self, inputs: _Arrays, count: int) -> None:
        states, exact = self._batch.state[:count], np.ascontiguousarray(inputs.pop("exact"))
        states[:] = exact.view(np.float64)
        states[~exact.any(axis=1)] = self._home_state
        for name, values in inputs.items():
            current = self._bind(name)[:count]
            np.copyto(current, values, where=current.astype(np.float32) != values)

    def _compute_optional_fields(self, names: set[str], count: int, has_stepped: bool) -> _Arrays:
        """Loop over rows, as there is no batched call. As in Gymnasium, only a step computes body forces."""
        model, data = self._scratch
        expanded = {name: self._batch.expanded(get_field_path(name)) for name in _OPTIONAL_FIELD_INPUTS}
        per_row_parameters = {name: values for name, values in expanded.items() if values is not None}
        fields = {name: np.empty((count, *getattr(data, name).shape)) for name in names}
        for row in range(count):
            self._batch.get_data(row, data)
            for name, values in per_row_parameters.items():
                get_model_field(model, name)[:] = values[row]
            if has_stepped and names & FORCE_FIELDS:
                mujoco.mj_rnePostConstraint(model, data)
            if names & SUBTREE_FIELDS:
                mujoco.mj_subtreeVel(model, data)
            for name, values in fields.items():
                values[row] = getattr(data, name)
        return fields

    @functools.cached_property
    def _scratch(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return copy.copy(self._model), mujoco.MjData(self._model)

    def _find_failed_rows(self, count: int) -> np.ndarray:
        """Return the rows that diverged or raised. Running out of memory also records a fatal error."""
        has_warned, has_raised = self._batch.warning[:count, :, 1] > 0, self._batch.status[:count] != 0
        is_unstable = has_warned[:, _UNSTABLE_WARNINGS].any(axis=1)
        has_overflowed = has_warned[:, _OVERFLOW_WARNINGS].any(axis=1)
        for row in np.flatnonzero((has_raised | has_overflowed) & ~is_unstable):
            cause = " ".join(self._batch.error(row).split()) or "its arena is full"
            if not self.pending_errors and ("arena" in cause or "stack" in cause):
                hint = 'increase <size memory="..."/> in the model'
                self.pending_errors.append(RunError(f"C MuJoCo ran out of memory ({cause[:100]}); {hint}"))
        return np.flatnonzero(is_unstable | has_raised)


def disable_hidden_state(model: mujoco.MjModel) -> mujoco.MjModel:
    """Disable sleeping, an optimization whose state cannot be saved. Raise for other unsavable state."""
    flags = model.opt.enableflags
    if flags & _ENABLE.mjENBL_IPC or model.flex_ipc.any():
        raise InputError("the state of ipc contacts cannot be saved or reset; remove ipc from the model")
    if not flags & _ENABLE.mjENBL_SLEEP:
        return model
    if (model.tree_sleep_policy == mujoco.mjtSleepPolicy.mjSLEEP_INIT).any():
        raise InputError('a body\'s sleep state cannot be saved or reset; remove sleep="init" from the model')
    model = copy.copy(model)
    model.opt.enableflags &= ~int(_ENABLE.mjENBL_SLEEP)
    return model


@contextlib.contextmanager
def suppress_mujoco_log() -> Iterator[None]:
    """Stop MuJoCo from logging every divergence to the console and to a file in the working directory."""
    original, silent = mujoco.MjLogConfig.get(), mujoco.MjLogConfig.get()
    silent.logto_console = silent.logto_file = False
    silent.set()
    try:
        yield
    finally:
        original.set()
