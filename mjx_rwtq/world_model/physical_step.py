"""One environment's step through a predicted physical state and the task's own methods."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.interpreters import partial_eval

from mjx_rwtq.sim.backends import kinematics
from mjx_rwtq.sim.backends.engine import FORCE_FIELDS, DataView, get_data_field
from mjx_rwtq.sim.dynamics import Dynamics, scale_action
from mjx_rwtq.sim.state import PhysicsState, SimState
from mjx_rwtq.world_model.base import Target
from mjx_rwtq.world_model.contacts import ContactGeometry
from mjx_rwtq.world_model.coordinates import Coordinates
from mjx_rwtq.world_model.surrogate import Smoothing, evaluate_with_surrogates
from rwtq_envs.task import Memory, Named, Parameters, Snapshot

_INPUT_FIELDS = {"ctrl", "xfrc_applied", "qfrc_applied", "eq_active"}
_CONTACT_FIELDS = {"geom_xpos", "geom_xmat"}


class Motion(NamedTuple):
    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    time: jax.Array

    @staticmethod
    def create(physics: PhysicsState) -> "Motion":
        return Motion(physics.qpos, physics.qvel, physics.act, physics.time)


class TaskState(NamedTuple):
    motion: Motion
    memory: Memory
    parameters: Parameters  # Only those that the task or the kinematics read.


def list_predicted_fields(dynamics: Dynamics) -> list[str]:
    """Return the fields of `data` that the task reads, and that the state alone does not determine."""
    assert dynamics.model
    names = dynamics.read_fields - kinematics.KINEMATIC_FIELDS - _INPUT_FIELDS - set(Motion._fields)
    return sorted(
        names - {"sensordata"} if kinematics.find_kinematic_readings(dynamics.model).all() else names
    )


class PhysicalStep:
    """A prediction holds the changes of `qpos`, `qvel` and `act`, the predicted fields, and their logits.

    A logit says whether its element is nonzero. A regression alone would never predict a contact force of
    exactly zero, which tasks test for.
    """

    def __init__(self, dynamics: Dynamics) -> None:
        assert dynamics.model
        self._task, self._checked_task, self._model = dynamics.task, dynamics.checked_task, dynamics.model
        self._engine = kinematics.KinematicsEngine(self._task, self._model)
        self._contacts = ContactGeometry(self._model)
        self._coordinates = Coordinates(self._model, self._contacts.uses_world_pose)
        self._defaults = {
            name: get_data_field(self._task.home, name) for name in sorted(dynamics.read_fields)
        }
        self._masks = {
            name: np.ones(self._defaults[name].shape, bool) for name in list_predicted_fields(dynamics)
        }
        if "sensordata" in self._masks:
            self._masks["sensordata"] = ~kinematics.find_kinematic_readings(self._model)
        self.logit_size = sum(int(mask.sum()) for mask in self._masks.values())
        self.value_size = 2 * self._model.nv + self._model.na + self.logit_size
        self._computed_fields = dynamics.read_fields & {*kinematics.KINEMATIC_FIELDS, "sensordata"}
        self._compute_kinematics = jax.jit(self._compute_lagged_fields)  # Its callers share one trace.

        _, state, control = dynamics.input_shapes
        self._all_parameters = state.parameters
        self._parameter_names = kinematics.list_kinematic_parameters(self._computed_fields)
        self._parameter_names |= self._find_read_parameters(state, control)
        self._task_jaxpr, results = jax.make_jaxpr(self._call_task, return_shape=True)(
            self.select_state(state), self._defaults, control
        )
        self._result_structure = jax.tree.structure(results)

    def select_state(self, state: SimState) -> TaskState:
        parameters = {name: x for name, x in state.parameters.items() if name in self._parameter_names}
        return TaskState(Motion.create(state.motion), state.memory, parameters)

    def count_margins(self) -> int:
        def compute_margins(*arguments: jax.Array) -> jax.Array:
            return evaluate_with_surrogates(self._task_jaxpr, arguments, None)[1]

        return jax.eval_shape(compute_margins, *self._task_jaxpr.in_avals).size

    def compute_features(self, state: TaskState, action: jax.Array) -> jax.Array:
        control = self._compute_control(action)
        motion, inputs = state.motion, self._checked_task.inputs(state.memory, control, state.motion)
        fields = self._compute_kinematics(motion, state.parameters, inputs)
        features = [
            *self._coordinates.compute_features(motion.qpos, motion.qvel),
            *self._contacts.compute_features(fields["geom_xpos"], fields["geom_xmat"]),
            *(self._compute_input_features(name, value, motion.qpos) for name, value in inputs.items()),
            self._compute_limb_features(state, inputs, fields["geom_xpos"]),
            motion.act,
        ]
        return jnp.concatenate([jnp.ravel(x) for x in features])

    def advance_motion(self, motion: Motion, prediction: jax.Array) -> Motion:
        coordinates, nv = self._coordinates, self._model.nv
        residual, change = (
            coordinates.globalize_tangent(motion.qpos, prediction[k : k + nv]) for k in (0, nv)
        )
        qpos = coordinates.add(motion.qpos, self._task.dt * motion.qvel + residual)
        act = motion.act + prediction[2 * nv : 2 * nv + self._model.na]
        return Motion(qpos, motion.qvel + change, act, motion.time + self._task.dt)

    def compute_target(self, motion: Motion, next_motion: Motion, fields: Named) -> Target:
        """Return the prediction that leads from `motion` to `next_motion` and the recorded `fields`."""
        coordinates, qpos = self._coordinates, motion.qpos
        residual = coordinates.subtract(next_motion.qpos, qpos) - self._task.dt * motion.qvel
        changes = [coordinates.localize_tangent(qpos, x) for x in (residual, next_motion.qvel - motion.qvel)]
        values, labels = [*changes, next_motion.act - motion.act], [jnp.zeros(0)]
        for name, mask in self._masks.items():
            values.append(self._rotate_forces(name, fields[name], coordinates.to_root_frame, qpos)[mask])
            labels.append(jnp.float32(values[-1] != 0))
        is_nonzero = jnp.concatenate(labels)
        is_relevant = jnp.pad(is_nonzero, (self.value_size - self.logit_size, 0), constant_values=1)
        return Target(jnp.concatenate(values), is_relevant, is_nonzero)

    def run_task(
        self, state: TaskState, action: jax.Array, prediction: jax.Array, smoothing: Smoothing
    ) -> tuple[TaskState, Named, jax.Array]:
        """Return the next state, the results of the task's methods, and the margins of their thresholds."""
        motion, control = self.advance_motion(state.motion, prediction), self._compute_control(action)
        inputs = self._checked_task.inputs(state.memory, control, motion)
        fields = self._defaults | inputs | self._compute_kinematics(motion, state.parameters, inputs)
        fields |= motion._asdict() | self._decode_fields(fields, state.motion.qpos, prediction)
        arguments = state, {name: jnp.asarray(fields[name]) for name in self._defaults}, control
        outputs, margins = evaluate_with_surrogates(self._task_jaxpr, jax.tree.leaves(arguments), smoothing)
        memory, results = jax.tree.unflatten(self._result_structure, outputs)
        return TaskState(motion, memory, state.parameters), results, margins

    def _compute_control(self, action: jax.Array) -> jax.Array:
        return self._checked_task.control(scale_action(self._task, action))

    def _call_task(self, state: TaskState, fields: Named, control: jax.Array) -> tuple[Memory, Named]:
        before = Snapshot(state.motion.qpos, state.motion.qvel, state.memory, state.parameters)
        if missing := self._all_parameters.keys() - state.parameters.keys():  # The task ignores their values.
            zeros = {name: jnp.zeros_like(self._all_parameters[name]) for name in missing}
            before = before._replace(parameters=state.parameters | zeros)
        output = self._checked_task.compute_step_output(before, DataView(fields.__getitem__), control)
        return output.readout.memory, {
            "observation": output.readout.observation,
            "reward": output.reward,
            "penalty": sum((jnp.maximum(-term, 0) for term in output.terms.values()), jnp.zeros(())),
            "terminated": jnp.float32(output.terminated),
        }

    def _find_read_parameters(self, state: SimState, control: Any) -> set[str]:
        if not state.parameters:
            return set()

        def call_task(parameters: Parameters, motion: Motion, memory: Memory, *arguments: Any) -> Any:
            return self._call_task(TaskState(motion, memory, parameters), *arguments)

        arguments = state.parameters, Motion.create(state.motion), state.memory, self._defaults, control
        jaxpr = jax.make_jaxpr(call_task)(*arguments).jaxpr
        _, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return {name for name, flag in zip(sorted(state.parameters), is_used, strict=False) if flag}

    def _compute_lagged_fields(self, motion: Motion, parameters: Parameters, inputs: Named) -> Named:
        """After `mj_step`, derived fields describe the start of the last substep, except with RK4."""
        options = self._model.opt
        lag = 0 if options.integrator == mujoco.mjtIntegrator.mjINT_RK4 else options.timestep
        qpos = self._coordinates.add(motion.qpos, -lag * motion.qvel)
        physics = PhysicsState(
            qpos, motion.qvel, motion.act, motion.time - lag, 0 * motion.qvel, jnp.zeros(0)
        )
        names = sorted(self._computed_fields | _CONTACT_FIELDS)
        return self._engine.compute_fields(names, physics, parameters, inputs)

    def _compute_limb_features(self, state: TaskState, inputs: Named, positions: jax.Array) -> jax.Array:
        """Return the position and velocity of each body that can touch the ground, in the root's frame."""
        (qpos, qvel, *_), timestep = state.motion, self._model.opt.timestep
        earlier = state.motion._replace(qpos=self._coordinates.add(qpos, -timestep * qvel))
        velocities = (
            positions - self._compute_kinematics(earlier, state.parameters, inputs)["geom_xpos"]
        ) / timestep
        vectors = jnp.stack([positions - self._coordinates.get_origin(qpos), velocities])
        return self._coordinates.to_root_frame(qpos, vectors[:, self._contacts.limb_geoms])

    def _compute_input_features(self, name: str, value: jax.Array, qpos: jax.Array) -> jax.Array:
        model, coordinates = self._model, self._coordinates
        if name == "ctrl":  # A position servo's error is far smaller than its target or its angle.
            gains, stiffness = model.actuator_gainprm[:, 0], -model.actuator_biasprm[:, 1]
            is_servo = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT) & (gains * stiffness > 0)
            factors = (
                model.actuator_gear[model.actuator_outadr[is_servo], 0]
                * stiffness[is_servo]
                / gains[is_servo]
            )
            angles = qpos[model.jnt_qposadr[model.actuator_trnid[is_servo, 0]]]
            return value.at[model.actuator_ctrladr[is_servo]].add(-factors * angles)
        if name == "xfrc_applied":  # Most rows are always zero, so each kinematic tree gets their sum.
            trees = np.unique(model.body_rootid[model.dof_bodyid])[:, None] == model.body_rootid
            return coordinates.to_root_frame(qpos, (trees[..., None] * value).sum(axis=1).reshape(-1, 3))
        if name == "mocap_pos":
            return coordinates.to_root_frame(qpos, value - coordinates.get_root_pose(qpos)[0])
        return coordinates.localize_tangent(qpos, value) if name == "qfrc_applied" else value

    def _decode_fields(self, computed: Named, qpos: jax.Array, prediction: jax.Array) -> Named:
        magnitudes, logits = jnp.split(prediction[self.value_size - self.logit_size :], 2)
        probabilities = jax.nn.sigmoid(logits)
        values = magnitudes * ((logits > 0) + probabilities - jax.lax.stop_gradient(probabilities))
        fields = {}
        for name, mask in self._masks.items():
            part, values = jnp.split(values, [int(mask.sum())])
            field = jnp.asarray(computed[name]).at[np.nonzero(mask) if mask.ndim else ...].set(part)
            fields[name] = self._rotate_forces(name, field, self._coordinates.to_world_frame, qpos)
        return fields

    @staticmethod
    def _rotate_forces(name: str, field: jax.Array, rotate: Any, qpos: jax.Array) -> jax.Array:
        """Change the frame of a field whose rows are two vectors, such as a torque and a force."""
        return rotate(qpos, field.reshape(-1, 3)).reshape(field.shape) if name in FORCE_FIELDS else field
