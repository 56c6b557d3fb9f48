"""Records resets and steps of a task on a reference backend, for a candidate backend to reproduce."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.backends.mjx_features import get_colliding_pairs, get_shape_name
from mjx_rwtq.sim.backends.mujoco_engine import suppress_mujoco_log
from mjx_rwtq.sim.episodes import select_envs
from mjx_rwtq.sim.models import get_model_field
from mjx_rwtq.sim.numerical_errors import detect_divergence
from mjx_rwtq.sim.state import SimState, StepOutput
from rwtq_envs.task import Parameters, Snapshot

_Pair = tuple[int, int]

SAMPLE_SIZE = 64
# Rollout lengths as fractions of the longest. A quarter of the recorded steps are an episode's first.
ROLLOUT_FRACTIONS = np.linspace(-1 / 3, 1, SAMPLE_SIZE).clip(0).round(3)
# The longest rollout is long enough for a falling robot to land.
_MIN_ROLLOUT_STEPS, _MAX_ROLLOUT_STEPS, _LANDING_SECONDS = 40, 1000, 0.5
_PARAMETER_BATCH_COUNT = 16  # The reset batches that are searched for extreme randomized parameters.
_MIN_STATES_PER_GROUP = 16
_VELOCITY_NOISE = 0.2  # Makes contacts slide.

_IK_START_NOISES = 0, 0, 0.5, 0.5, 1, 1, 1.5, 1.5  # For successive attempts, in radians.
_MAX_IK_STEPS, _MAX_IK_ROTATION = 30, 0.5
_TARGET_DEPTH, _MAX_DEPTH = 0.05, 0.3  # Penetration, as a fraction of the pair's smallest half-size.
_MAX_VIOLATION = 0.01  # Of any other constraint, in meters or radians.


class ReferenceSample(NamedTuple):
    """A batch of initial states, and one transition from each of their episodes."""

    snapshots: Snapshot
    initial_states: SimState
    states: SimState
    controls: jax.Array
    outputs: StepOutput


class ReferenceSampler:
    """Samples states under random actions. Compiles `backend` once, for `batch_size` environments."""

    def __init__(self, backend: Backend, batch_size: int = SAMPLE_SIZE) -> None:
        self.backend, self._batch_size, self._rng = backend, batch_size, np.random.default_rng(0)
        checked_task = backend.dynamics.checked_task
        self._reset = hardware.jit_unoptimized(
            lambda seed: jax.vmap(checked_task.reset)(jax.random.split(jax.random.key(seed), batch_size))
        )
        self._compute_controls = hardware.jit_unoptimized(jax.vmap(checked_task.control))
        self.start = hardware.jit_unoptimized(backend.start)
        self.step = hardware.jit_unoptimized(backend.step)

    def sample_initial_states(self) -> tuple[Snapshot, SimState]:
        return (snapshots := self._reset(0)), self.start(snapshots)

    def sample_controls(self) -> jax.Array:
        dynamics, task, count = self.backend.dynamics, self.backend.dynamics.task, self._batch_size
        if task.levels:
            return self._compute_controls(self._rng.integers(len(task.levels), size=count, dtype=np.int32))
        actions = self._rng.uniform(*task.action_bounds, (count, dynamics.action_size))
        return self._compute_controls(np.float32(actions))

    def sample_rollouts(self) -> ReferenceSample:
        """Sample states from rollouts of different lengths that begin with the task's `reset`."""
        snapshots, initial_states = self.sample_initial_states()
        dynamics, states, step_count = self.backend.dynamics, initial_states, _MIN_ROLLOUT_STEPS
        if dynamics.model:
            step_count = int(np.clip(_LANDING_SECONDS / dynamics.task.dt, step_count, _MAX_ROLLOUT_STEPS))
        select_states = hardware.jit_unoptimized(
            lambda is_running, new, old: select_envs(is_running & ~detect_divergence(dynamics, new), new, old)
        )
        for index in range(step_count):
            next_states = self.step(states, self.sample_controls()).world
            states = select_states(index < step_count * ROLLOUT_FRACTIONS, next_states, states)
        return self._record_step(snapshots, initial_states, states)

    def sample_extremes(self, rollouts: ReferenceSample) -> Iterator[tuple[ReferenceSample, np.ndarray]]:
        """Yield samples with each pair of geom types in contact, and with extreme randomized parameters.

        Each row's label names the two geom types, or is "" if they could not be brought into contact.
        """
        model, physics, count = self.backend.dynamics.model, rollouts.states.motion, self._batch_size
        groups = group_geom_pairs(model) if model else {}
        extremes = self._find_parameter_extremes() if rollouts.snapshots.parameters else {}
        if not (groups or extremes):
            return
        group_names = itertools.cycle(groups)
        pose_solver = ContactPoseSolver(model, self.backend.dynamics.task.home) if groups else None
        for _ in range(max(-(-len(groups) * _MIN_STATES_PER_GROUP // count), 1)):
            # Each field is at its minimum or its maximum, independently of the others.
            parameters = {name: pair[self._rng.integers(2, size=count)] for name, pair in extremes.items()}
            qpos, labels = np.array(physics.qpos), np.full(count, "", object)
            for row in range(count):
                name, fields = next(group_names, ""), {field: x[row] for field, x in parameters.items()}
                pose = pose_solver.find_pose(groups[name], qpos[row], fields) if pose_solver else None
                if pose is not None:
                    qpos[row], labels[row] = pose, name
            qvel = physics.qvel + _VELOCITY_NOISE * self._rng.standard_normal(physics.qvel.shape, np.float32)
            snapshots = Snapshot(jax.device_put(qpos), qvel, rollouts.snapshots.memory, parameters)
            states = self.start(snapshots)
            yield self._record_step(snapshots, states, states), labels

    def _find_parameter_extremes(self) -> Parameters:
        """Return [2, ...] for each randomized field: the elementwise minimum and maximum over resets."""
        batches = jax.device_get([self._reset(seed).parameters for seed in range(_PARAMETER_BATCH_COUNT)])
        return jax.tree.map(lambda *x: np.stack([np.min(x, axis=(0, 1)), np.max(x, axis=(0, 1))]), *batches)

    def _record_step(self, snapshots: Snapshot, initial: SimState, states: SimState) -> ReferenceSample:
        controls = self.sample_controls()
        outputs = self.step(states, controls)
        sample: Any = jax.device_get(ReferenceSample(snapshots, initial, states, controls, outputs))
        self.backend.raise_if_failed()
        return sample


def group_geom_pairs(model: mujoco.MjModel) -> dict[str, Iterator[_Pair]]:
    """Map each colliding pair of geom types to endless geom pairs that cycle through contact parameters."""
    groups: dict[str, dict[bytes, list[_Pair]]] = collections.defaultdict(dict)
    pairs = get_colliding_pairs(model)
    fields = model.geom_condim, model.geom_friction, model.geom_solimp, model.geom_solref
    for index in np.random.default_rng(0).permutation(len(pairs)):
        first, second, pair_id = pairs[index]
        contact_key = np.hstack([pair_id, *(field[[first, second]].ravel() for field in fields)]).tobytes()
        name = " and ".join(get_shape_name(model, geom) for geom in (first, second))
        groups[name].setdefault(contact_key, []).append((first, second))
    return {
        name: map(next, itertools.cycle([itertools.cycle(pairs) for pairs in subgroups.values()]))
        for name, subgroups in groups.items()
    }


class ContactPoseSolver:
    """Inverse kinematics that brings two geoms into contact, subject to the model's other constraints."""

    def __init__(self, model: mujoco.MjModel, home: mujoco.MjData) -> None:
        self._model = model = copy.copy(model)
        # An elliptic contact has one row for its normal, and no violation in its other rows.
        model.opt.jacobian, model.opt.cone = mujoco.mjtJacobian.mjJAC_DENSE, mujoco.mjtCone.mjCONE_ELLIPTIC
        self._data, self._rng = mujoco.MjData(model), np.random.default_rng(0)
        self._is_rotation = home.cdof[:, :3].any(axis=1)
        self._data.mocap_pos, self._data.mocap_quat = home.mocap_pos, home.mocap_quat

    @suppress_mujoco_log()
    def find_pose(self, pairs: Iterator[_Pair], qpos: np.ndarray, fields: Parameters) -> np.ndarray | None:
        """Return a pose near `qpos` with one of the next `pairs` in shallow contact, or None."""
        model, data = self._model, self._data
        for name, value in fields.items():
            get_model_field(model, name)[:] = value
        for noise, pair in zip(_IK_START_NOISES, pairs, strict=False):
            data.qpos, direction = qpos, self._is_rotation * self._rng.normal(size=model.nv)
            mujoco.mj_integratePos(model, data.qpos, direction, noise)
            if self._move_into_contact(pair):
                return data.qpos.copy()
        return None

    def _move_into_contact(self, pair: _Pair) -> bool:
        """Take damped least-squares steps on `qpos`, and return whether they converged."""
        model, data = self._model, self._data
        half_sizes = model.geom_aabb[list(pair), 3:]
        size = half_sizes[half_sizes > 0].min()
        for _ in range(_MAX_IK_STEPS):
            for stage in mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_collision:
                stage(model, data)
            mujoco.mj_makeConstraint(model, data)
            violations, contacts = data.efc_pos - data.efc_margin, data.contact
            is_touching = (np.sort(contacts.geom) == sorted(pair)).all(axis=1) & (contacts.exclude == 0)
            is_shallow = (contacts.dist[is_touching] > -_MAX_DEPTH * size).all()
            is_feasible = (abs(violations) < max(_MAX_VIOLATION, _TARGET_DEPTH * size)).all()
            if is_touching.any() and is_shallow and is_feasible:
                return True
            jacobian = data.efc_J.reshape(-1, model.nv)[violations != 0]
            violations = violations[violations != 0]
            targets = -(violations - np.maximum(violations, -_TARGET_DEPTH * min(size, _MAX_VIOLATION)))
            if not is_touching.any():
                gradient, distance = self._compute_separation(pair)
                jacobian = np.vstack([jacobian, gradient])
                targets = np.append(targets, -max(distance, 0) - _TARGET_DEPTH * size)
            step = np.linalg.solve(jacobian.T @ jacobian + 1e-5 * np.eye(model.nv), jacobian.T @ targets)
            step_size = _MAX_IK_ROTATION / abs(step[self._is_rotation]).max(initial=_MAX_IK_ROTATION)
            mujoco.mj_integratePos(model, data.qpos, step, step_size)
        return False

    def _compute_separation(self, pair: _Pair) -> tuple[np.ndarray, float]:
        """Return the gradient of the geoms' distance, and that distance or a lower bound on it."""
        model, data, (first, second) = self._model, self._data, pair
        points = data.geom_xpos[list(pair)]
        direction, distance = points[1] - points[0], np.linalg.norm(points[1] - points[0]) / 4
        if model.geom_type[first] == mujoco.mjtGeom.mjGEOM_HFIELD:
            up = data.geom_xmat[first, 2::3]
            if (height := mujoco.mj_rayHfield(model, data, first, points[1], -up)) >= 0:
                direction, distance = up, height - model.geom_rbound[second]
        else:
            distance = mujoco.mj_geomDistance(model, data, first, second, 1e3, points.ravel())
            direction = points[1] - points[0]
        jacobians = np.zeros((2, 3, model.nv))
        for jacobian, point, geom in zip(jacobians, points, pair, strict=True):
            mujoco.mj_jac(model, data, jacobian, None, point, model.geom_bodyid[geom])
        gradient = direction @ (jacobians[1] - jacobians[0]) / (np.linalg.norm(direction) + 1e-12)
        return gradient, float(distance)
