"""The engines built on MJX: its JAX implementation, that with packed contacts, and its Warp one."""

import contextlib
import copy
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.sim import mjx, mjx_internals
from mjx_rwtq.sim.backends import mjx_features
from mjx_rwtq.sim.backends.engine import (
    FORCE_FIELDS,
    SUBTREE_FIELDS,
    DataView,
    EngineOutput,
    ModelEngine,
    ReadoutFn,
)
from mjx_rwtq.sim.backends.model_constants import compute_constant_offsets
from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError
from mjx_rwtq.sim.models import FRICTION_LOSS_FIELDS, get_field_path
from mjx_rwtq.sim.solver import corrections, newton
from mjx_rwtq.sim.solver.contacts import ContactList
from mjx_rwtq.sim.solver.sensors import fill_contact_sensors
from mjx_rwtq.sim.state import PhysicsState, SimState
from rwtq_envs.task import Named, Parameters, Snapshot, Task

# MJX has no PGS solver, and Newton converges to the same forces. A tighter tolerance is below
# float32's resolution, and plain MJX always runs the maximum number of line-search iterations.
_ITERATIONS, _LINE_SEARCH_ITERATIONS, _TOLERANCE = 12, 8, 1e-6
_ACCELERATION_SENSORS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{name}"))
    for name in ("ACCELEROMETER", "FORCE", "TORQUE", "FRAMELINACC", "FRAMEANGACC")
]
_STATE_FIELDS = [name for name in PhysicsState._fields if name != "exact"]


class MjxEngine(ModelEngine):
    """MJX's JAX implementation, with the patches of `solver.corrections`."""

    def __init__(self, task: Task, model: mujoco.MjModel) -> None:
        super().__init__(task, model)
        mjx_internals.require_tested_version()
        self._require_supported(model)
        # Override lower iteration limits too: MJX needs more iterations than C MuJoCo to converge.
        tuned = copy.copy(model)
        tuned.opt.solver, tuned.opt.tolerance = mujoco.mjtSolver.mjSOL_NEWTON, _TOLERANCE
        tuned.opt.iterations, tuned.opt.ls_iterations = _ITERATIONS, _LINE_SEARCH_ITERATIONS
        with self._patch_mjx():  # MJX's default device may belong to a different process.
            self._mjx_model, data = self._put_model(tuned, jax.local_devices()[0])
        self._template_data = data.replace(
            mocap_pos=np.float32(task.home.mocap_pos), mocap_quat=np.float32(task.home.mocap_quat)
        )

    def compute_derived(self, parameters: Parameters) -> Parameters:
        return compute_constant_offsets(self.model, parameters)

    def start(self, snapshot: Snapshot, readout_fn: ReadoutFn) -> tuple[PhysicsState, Any]:
        fields, physics = set(self._trace_readout(readout_fn)[0]), self._make_initial_state(snapshot)
        if fields.issubset(_STATE_FIELDS):  # Tracing `mjx.forward` takes as long as tracing a step.
            return physics, readout_fn(physics)
        model = self._randomize_model(snapshot.parameters, self.compute_derived(snapshot.parameters))
        data = self._call_mjx(mjx.forward, model, physics, self._get_default_inputs())
        data = data.replace(qpos=physics.qpos)  # MJX normalizes quaternions here, C MuJoCo only in a step.
        # As in Gymnasium, an initial state has body forces only if a sensor needs them.
        if not np.isin(self.model.sensor_type, _ACCELERATION_SENSORS).any():
            fields -= FORCE_FIELDS
        return _extract_state(data), readout_fn(wrap_data(self._fill_optional_fields(model, data, fields)))

    def step(self, state: SimState, control: jax.Array, readout_fn: ReadoutFn) -> EngineOutput:
        fields, shapes = self._trace_readout(readout_fn)
        model = self._request_fields(self._randomize_model(state.parameters, state.derived), set(fields))

        # A readout in every substep is cheaper than carrying all of `mjx.Data` out of the loop.
        def run_substep(carry: EngineOutput, _: None) -> tuple[EngineOutput, None]:
            physics, timestep = carry[0], self.model.opt.timestep
            inputs = self._compute_inputs(state.memory, control, physics)
            data = self._call_mjx(mjx.step, model, physics, inputs)
            # Compute the time from the step count, since a running sum in float32 drifts.
            data = data.replace(time=(jnp.round(physics.time / timestep) + 1) * timestep)
            readout = readout_fn(wrap_data(self._fill_optional_fields(model, data, set(fields))))
            return (_extract_state(data), readout, self._merge_overflow(data, carry[2])), None

        readout, overflow = jax.tree.map(jnp.zeros_like, shapes), self._merge_overflow(self._template_data, 0)
        return jax.lax.scan(run_substep, (state.motion, readout, overflow), length=self.substep_count)[0]

    def _require_supported(self, model: mujoco.MjModel) -> None:
        mjx_features.require_supported(model)

    def _put_model(self, model: mujoco.MjModel, device: Any) -> tuple[mjx.Model, mjx.Data]:
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE  # The kernel compiler finds the sparsity itself.
        return mjx.put_model(model, device, "jax"), mjx.make_data(model, device, "jax")

    def _request_fields(self, model: mjx.Model, fields: set[str]) -> mjx.Model:
        """Configure `model` so that a step computes the optional fields among `fields`."""
        return model

    def _fill_optional_fields(self, model: mjx.Model, data: mjx.Data, fields: set[str]) -> mjx.Data:
        data = mjx.rne_postconstraint(model, data) if fields & FORCE_FIELDS else data
        return mjx.subtree_vel(model, data) if fields & SUBTREE_FIELDS else data

    def _merge_overflow(self, data: mjx.Data, flags: Any) -> jax.Array | None:
        """Add the overflow flags of `data` to `flags`. The JAX implementation cannot overflow."""
        return None

    @contextlib.contextmanager
    def _patch_mjx(self) -> Iterator[None]:
        """Apply the corrections, and convert MJX's errors for unsupported features."""
        try:
            with corrections.apply_corrections(), mjx_internals.cache_math_traces():
                yield
        except NotImplementedError as error:
            raise mjx_features.make_unsupported_error(self.model, error) from error

    def _call_mjx(self, stage: Any, model: mjx.Model, physics: PhysicsState, inputs: Named) -> mjx.Data:
        fields = inputs | {name: getattr(physics, name) for name in _STATE_FIELDS}
        if "eq_active" in inputs:
            mjx_features.require_supported_equalities(self.model)
            fields["eq_active"] = inputs["eq_active"] != 0
        with self._patch_mjx():
            return stage(model, self._template_data.replace(**fields))

    def _randomize_model(self, parameters: Parameters, offsets: Parameters) -> mjx.Model:
        fields = parameters | {name: getattr(self._mjx_model, name) + x for name, x in offsets.items()}
        for name in fields.keys() & FRICTION_LOSS_FIELDS:  # MJX treats a friction loss of zero as infinite.
            fields[name] = jnp.maximum(fields[name], mujoco.mjMINVAL)
        return self._mjx_model.tree_replace({get_field_path(name): value for name, value in fields.items()})


def _extract_state(data: mjx.Data) -> PhysicsState:
    fields = {name: getattr(data, name) for name in _STATE_FIELDS}
    return PhysicsState(**fields, exact=jnp.zeros(0, jnp.uint32))


def wrap_data(data: mjx.Data) -> DataView:
    def read_field(name: str) -> Any:
        for container in data._impl, data:
            if hasattr(container, name):
                return getattr(container, name)
        raise UnsupportedFeatureError(f"MJX does not compute data.{name}")

    return DataView(read_field)


class PackedEngine(MjxEngine):
    """MJX with the packed contacts and the solver of `sim.solver`, for kernels only.

    Between stages, `cfrc_ext` holds the contact forces in the layout of `xfrc_applied`.
    """

    def _put_model(self, model: mujoco.MjModel, device: Any) -> tuple[mjx.Model, mjx.Data]:
        # MJX builds no contact rows here, but would reject an elliptic cone with a frictionless geom.
        cone, model.opt.cone = mjx.ConeType(model.opt.cone), mujoco.mjtCone.mjCONE_PYRAMIDAL
        mjx_model, _ = super()._put_model(model, device)  # Raises for pairs that MJX cannot collide.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        options = {"opt.disableflags": mjx.DisableBit(model.opt.disableflags), "opt.cone": cone}
        return mjx_model.tree_replace(options), mjx.make_data(model, device, "jax")

    @contextlib.contextmanager
    def _patch_mjx(self) -> Iterator[None]:
        namespace = mjx_internals.get_namespace("forward")
        with super()._patch_mjx(), mjx_internals.patch_entries(namespace, {"_forward": _run_packed_forward}):
            yield

    def _fill_optional_fields(self, model: mjx.Model, data: mjx.Data, fields: set[str]) -> mjx.Data:
        if not fields & FORCE_FIELDS:
            data = data.tree_replace({"_impl.cfrc_ext": self._template_data._impl.cfrc_ext})
        forces = data.xfrc_applied + data._impl.cfrc_ext
        filled = super()._fill_optional_fields(model, data.replace(xfrc_applied=forces), fields)
        return filled.replace(xfrc_applied=data.xfrc_applied)


def make_kernel_engine(task: Task, model: mujoco.MjModel) -> MjxEngine:
    return (PackedEngine if can_pack(model) else MjxEngine)(task, model)


def can_pack(model: mujoco.MjModel) -> bool:
    """Return whether `model` has contacts and no capstan friction, which needs MJX's solver."""
    return not model.ncap and bool(mjx_features.get_colliding_pairs(model))


def _run_packed_forward(model: mjx.Model, data: mjx.Data, skip_sensor: bool = False) -> mjx.Data:
    for stage in mjx.fwd_position, mjx.fwd_velocity, mjx.fwd_actuation, mjx.fwd_acceleration:
        data = stage(model, data)
    contacts = ContactList(model, data)
    # The later Runge-Kutta stages skip sensors, and warm-start from the previous stage's solution.
    warm_start = data.qacc if skip_sensor else data.qacc_warmstart
    acceleration, forces = newton.solve_constraints(data, contacts, warm_start)
    data = data.replace(qacc=acceleration, qfrc_constraint=data._impl.M @ acceleration - data.qfrc_smooth)
    data = data.tree_replace({"_impl.efc_force": forces})
    body_forces = contacts.compute_body_forces(acceleration)
    if not skip_sensor:
        sensor_data = data.replace(xfrc_applied=data.xfrc_applied + body_forces)
        for stage in mjx.sensor_pos, mjx.sensor_vel, mjx.sensor_acc:
            sensor_data = stage(model, sensor_data)
        data = fill_contact_sensors(model, sensor_data.replace(xfrc_applied=data.xfrc_applied), contacts)
    return data.tree_replace({"_impl.cfrc_ext": jnp.asarray(body_forces)})


class WarpEngine(MjxEngine):
    """MJX's Warp implementation, which collides all geom types. One contact buffer serves `batch_size`."""

    def __init__(self, task: Task, model: mujoco.MjModel, batch_size: int = 1) -> None:
        if not has_warp():
            raise InputError("--physics warp needs Warp; install it with `pip install 'mujoco-mjx[warp]'`")
        import warp

        warp.config.log_level = warp.LOG_WARNING  # Otherwise it prints a banner, and a line per kernel.
        self._batch_size = batch_size
        super().__init__(task, model)

    def _require_supported(self, model: mujoco.MjModel) -> None:
        """Reject only delays. Warp supports more than MJX's JAX implementation, and is always checked."""
        if model.nhistory:
            raise UnsupportedFeatureError("Warp does not keep the history of delays between steps")

    def _put_model(self, model: mujoco.MjModel, device: Any) -> tuple[mjx.Model, mjx.Data]:
        limits = {"naconmax": self._batch_size * self.task.max_contacts, "njmax": self.task.max_constraints}
        mjx_model = mjx.put_model(model, device, "warp").tree_replace({"opt._impl.warn_overflow": 0})
        return mjx_model, mjx.make_data(model, device, "warp", **limits)

    def _request_fields(self, model: mjx.Model, fields: set[str]) -> mjx.Model:
        for name in fields & SUBTREE_FIELDS:
            raise UnsupportedFeatureError(f"Warp does not compute data.{name}", "read the equivalent sensor")
        return model.tree_replace({"opt._impl.run_rne_postconstraint": bool(fields & FORCE_FIELDS)})

    def _fill_optional_fields(self, model: mjx.Model, data: mjx.Data, fields: set[str]) -> mjx.Data:
        return data

    def _merge_overflow(self, data: mjx.Data, flags: Any) -> jax.Array:
        bits = mjx.warp.mjwp_types.OverflowType
        ignored = bits.ITERATIONS | bits.LS_ITERATIONS | bits.BADQACC  # Divergence is detected separately.
        return flags | (data._impl.overflow & ~int(ignored))


def has_warp() -> bool:
    return importlib.util.find_spec("warp") is not None


def make_overflow_error(task: Task, flags: int) -> RunError:
    bits = mjx.warp.mjwp_types.OverflowType
    limit = "max_constraints" if flags & (bits.NEFC | bits.NJMAX_NNZ) else "max_contacts"
    return RunError(
        f"Warp's buffers overflowed ({bits(flags).name}), which would drop contacts; "
        f"raise {type(task).__name__}.{limit}, which is {getattr(task, limit)}"
    )
