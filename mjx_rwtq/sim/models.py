"""Compiles and validates a task's MuJoCo model, and lists the fields that can be randomized."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from rwtq_envs.mujoco_warnings import filter_model_warnings
from rwtq_envs.task import SharedStateTask, Snapshot, Task, overrides_method

# Domain randomization may change these in every episode, since no engine's structure depends on them.
RANDOMIZABLE_FIELDS = (
    *("gravity", "qpos0", "jnt_stiffness"),
    *("body_mass", "body_inertia", "body_ipos", "body_pos"),
    *("geom_friction", "geom_size", "geom_pos", "pair_friction"),
    *("dof_damping", "dof_armature", "dof_frictionloss"),
    *("actuator_gainprm", "actuator_biasprm", "actuator_gear"),
    *("tendon_stiffness", "tendon_damping", "tendon_armature", "tendon_frictionloss"),
    *("tendon_lengthspring", "tendon_range"),
)
FRICTION_LOSS_FIELDS = "dof_frictionloss", "tendon_frictionloss"

_LOAD_HINT = "fix the model; paths are relative to the file that names them, and mesh paths to its meshdir"
_RESET_SAMPLE_COUNT = 256
_FIELD_PREFIXES = {  # By the element type that indexes the field's rows.
    "body": ("body", "x", "subtree", "cacc", "cfrc", "cinert", "cvel"),
    "geom": ("geom",),
    "site": ("site",),
    "sensor": ("sensor",),
}


def get_field_path(field: str) -> str:
    """Return the attribute path from a model to a randomizable `field`."""
    return "opt.gravity" if field == "gravity" else field


def get_model_field(model: Any, field: str) -> Any:
    return operator.attrgetter(get_field_path(field))(model)


def compute_subtree_masks(model: Any) -> np.ndarray:
    """Return [nbody, nbody], where row `k` marks body `k` and its descendants."""
    masks = np.eye(model.nbody, dtype=np.float32)
    for body in range(model.nbody - 1, 0, -1):
        masks[model.body_parentid[body]] += masks[body]
    return masks


def compute_dof_masks(model: Any) -> np.ndarray:
    """Return [nbody, nv], where row `k` marks the degrees of freedom between body `k` and the world."""
    return compute_subtree_masks(model)[model.dof_bodyid].T


def count_substeps(task: Task, model: mujoco.MjModel) -> int:
    """Return the physics steps per task step. A simplified `model` may have a different timestep."""
    return round(task.dt / model.opt.timestep)


def load_original_model(task: Task) -> mujoco.MjModel:
    """Return the unsimplified model, after validating the task's attributes against it."""
    name = type(task).__name__
    if type(task).spec is Task.spec and not hasattr(task, "model_file"):
        raise InputError(f'{name} names no model; add model_file = "robot.xml"')
    with wrap_user_errors(f"loading the model of {name}", _LOAD_HINT):
        model = task.model
    _validate_attributes(task, model)
    _validate_action_range(task, model)
    return model


def build_simulation_model(
    task: Task, simplified: bool, reset: Callable[[jax.Array], Snapshot]
) -> tuple[mujoco.MjModel, str | None]:
    """Return a model that supports the fields that `reset` randomizes, and its simplification, if any."""
    randomized = jax.eval_shape(reset, jax.random.key(0)).parameters
    with wrap_user_errors(f"loading the model of {type(task).__name__}", _LOAD_HINT), filter_model_warnings():
        spec = task.spec()
        simplification = task.simplify(spec) if simplified else None
        # C MuJoCo's optimization for simple bodies forbids moving a center of mass. A body with only
        # slide joints has to stay simple, or the softness of its contacts would change.
        for body in spec.bodies if "body_ipos" in randomized else ():
            if any(joint.type != mujoco.mjtJoint.mjJNT_SLIDE for joint in body.joints):
                body.simple = False
        is_modified = simplification or randomized.keys() & {"body_ipos", *FRICTION_LOSS_FIELDS}
        model = spec.compile() if is_modified else task.model  # Compiling meshes takes seconds.
    for field in randomized:
        require_same_rows(task, model, field, *(len(get_model_field(m, field)) for m in (task.model, model)))
    # MJX allocates constraint rows only for joints and tendons whose friction loss is nonzero in the model.
    if friction_fields := randomized.keys() & FRICTION_LOSS_FIELDS:
        snapshots = jax.jit(jax.vmap(reset))(jax.random.split(jax.random.key(0), _RESET_SAMPLE_COUNT))
        # `restart` or another shared state may make any entry nonzero.
        min_loss = mujoco.mjMINVAL * (overrides_method(task, "restart") or isinstance(task, SharedStateTask))
        for field in friction_fields:
            setattr(model, field, np.max(snapshots.parameters[field], axis=0, initial=min_loss))
    if abs(count_substeps(task, model) * model.opt.timestep / task.dt - 1) > 1e-6:
        raise InputError(
            f"{type(task).__name__}.simplify sets a timestep of {model.opt.timestep:g}; "
            f"use one that divides the task's step of {task.dt:g} s"
        )
    return model, simplification


def require_same_rows(task: Task, model: mujoco.MjModel, field: str, old_count: int, new_count: int) -> None:
    """Raise if simplification changed the rows of `field`, which a task indexes by the original ids."""
    resizing = f"from {old_count} rows to {new_count}" if old_count != new_count else ""
    if change := resizing or _describe_renumbering(task.model, model, field):
        raise InputError(
            f"{type(task).__name__}.simplify changes {field}, which the task uses, {change}; "
            "disable contacts or change values instead of adding or deleting elements"
        )


def _describe_renumbering(original: mujoco.MjModel, simplified: mujoco.MjModel, field: str) -> str:
    """Name an element whose row of `field` differs between the models, or return an empty string."""
    for element in (element for element, prefixes in _FIELD_PREFIXES.items() if field.startswith(prefixes)):
        object_type = mujoco.mju_str2Type(element)
        for row in range(getattr(original, f"n{element}")):
            name = mujoco.mj_id2name(original, object_type, row)
            if name and mujoco.mj_name2id(simplified, object_type, name) not in (row, -1):
                return f"so that {element} {name!r} has a different index"
    return ""


def _validate_attributes(task: Task, model: mujoco.MjModel) -> None:
    name = type(task).__name__
    for attribute in "frame_skip", "episode_steps", "max_contacts", "max_constraints":
        value = getattr(task, attribute)
        if not isinstance(value, int | np.integer) or not 0 < value < 2**31:
            raise InputError(f"{name}.{attribute} must be a positive integer, not {value!r}")
    if not isinstance(task.free_axes, tuple | list) or not set(task.free_axes) <= set(range(model.nq)):
        raise InputError(f"{name}.free_axes must list indices into qpos, from 0 to {model.nq - 1}")
    if task.command_ranges and not overrides_method(task, "with_command"):
        raise InputError(f"{name} has command_ranges; define with_command to store a command in the memory")
    keyframes = [model.key(index).name for index in range(model.nkey)]
    if task.keyframe is not None and task.keyframe not in keyframes:
        if not keyframes:
            raise InputError(f"{name}.keyframe is {task.keyframe!r}, but the model has none; add a <key>")
        raise make_unknown_name_error("keyframe", str(task.keyframe), keyframes)


def _validate_action_range(task: Task, model: mujoco.MjModel) -> None:
    name, has_inputs = type(task).__name__, overrides_method(task, "inputs")
    with wrap_user_errors(
        f"reading {name}.action_range", "use (low, high): two scalars, or vectors of equal length"
    ):
        low, high = task.action_bounds
    if not low.size:
        hint = "set action_range" if has_inputs else "add an <actuator> section"
        raise InputError(f"the model of {name} has no actuators; {hint}")
    if low.ndim != 1 or not (has_inputs or len(low) == model.nu):
        raise InputError(
            f"{name}.action_range has shape {low.shape}, but the model has {model.nu} controls; "
            "use two vectors of that length, or define an inputs method that maps the action to controls"
        )
    is_from_model = np.array_equal(task.action_bounds, model.actuator_ctrlrange.astype(np.float32).T)
    for index in np.flatnonzero(~(np.isfinite(high - low) & (low < high))):
        raise InputError(
            f"actuator {model.actuator(index).name or int(index)!r} has no control range; "
            'set one in the model, such as ctrlrange="-1 1"'
            if is_from_model
            else f"{name}.action_range runs from {low[index]:g} to {high[index]:g} at index {index}; "
            "both bounds must be finite, with low < high"
        )
