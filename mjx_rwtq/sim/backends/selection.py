"""Selects a task's backend by deterministic rules."""

import contextlib
import dataclasses
import logging
import textwrap

import jax
import mujoco
import numpy as np

from mjx_rwtq.compiler import UnsupportedError
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import hardware, nvidia
from mjx_rwtq.runtime.console import log_validation_phase
from mjx_rwtq.runtime.jax_internals import enable_compilation_cache
from mjx_rwtq.sim.backends import batching, mjx_features
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine, WarpEngine, can_pack, has_warp, make_kernel_engine
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError
from mjx_rwtq.sim.models import compute_dof_masks
from mjx_rwtq.sim.validation.backend_check import find_mismatch
from mjx_rwtq.sim.validation.reference_samples import SAMPLE_SIZE
from rwtq_envs.task import Task

_log = logging.getLogger(__name__)

_GEOM = mujoco.mjtGeom
_ENGINES = {"warp": WarpEngine, "jax": MjxEngine, "fused": make_kernel_engine}
_MAX_CHECKED_ENVS = 4096
_MAX_GPU_STATEMENTS = 110_000  # NVIDIA's driver is slow to assemble a larger kernel.
# The limits for CPU kernels come from `scripts/benchmark models --physics fused`.
_MAX_DOFS, _MAX_COUPLED_DOFS = 100, 30  # A kernel's size is cubic in the coupled degrees of freedom.
_MAX_UNPACKED_WORK = 400  # Geom pairs times degrees of freedom.


def make_dynamics(task: Task, physics: str, simplified: bool = False) -> Dynamics:
    """Load `task` on the engine for the backend named `physics`. This precedes all compilation."""
    enable_compilation_cache()
    with log_validation_phase(f"Loading the model ({hardware.get_device_name()})"):
        dynamics = Dynamics(task, simplified, MujocoEngine)
    if not dynamics.model:
        if physics in ("warp", "mujoco"):
            raise InputError(f"an external environment has its own physics; remove --physics {physics}")
        return dynamics
    if physics != "auto":
        return dynamics if physics == "mujoco" else dynamics.with_engine(_ENGINES[physics])
    try:
        mjx_features.require_supported(dynamics.model)
        if hardware.get_platform() == "cpu" and (reason := find_cpu_fallback_reason(dynamics.model)):
            return dynamics.with_engine(MujocoEngine, reason)
        with log_validation_phase(f"Tracing the task ({hardware.get_device_name()})"):
            mjx_dynamics = dynamics.with_engine(make_kernel_engine)
            _ = mjx_dynamics.output_shapes  # Some unsupported features only raise when a step is traced.
        return mjx_dynamics
    except UnsupportedFeatureError as error:
        return dynamics.with_engine(MujocoEngine, error.cause)


def select_backend(dynamics: Dynamics, physics: str, num_envs: int | None) -> Backend:
    """Build the backend named `physics` for `num_envs` environments. Only "auto" falls back to another."""
    if physics in ("jax", "mujoco"):
        return (batching.make_jax_backend if physics == "jax" else batching.make_mujoco_backend)(dynamics)
    if dynamics.fallback_reason:
        return _make_fallback_backend(dynamics, dynamics.fallback_reason)
    try:
        if physics == "warp":
            problem = find_mismatch(backend := batching.make_warp_backend(dynamics))
        else:
            backend, problem = _compile_and_check_kernel(dynamics, physics, num_envs)
    except (UnsupportedError, jax.errors.JaxRuntimeError) as error:
        problem = f"the step cannot be fused: {str(error).splitlines()[0][:200]}"
    if not problem:
        return backend
    if physics != "auto":
        raise InputError(f"{problem}; use --physics auto")
    return _make_fallback_backend(dynamics, problem)


def _compile_and_check_kernel(dynamics: Dynamics, physics: str, num_envs: int | None) -> tuple[Backend, str]:
    """Return the fused backend and its mismatch with the reference, which is empty if there is none."""
    platform, max_statements, batch_size = hardware.get_platform(), None, SAMPLE_SIZE
    if platform == "cuda":
        if reason := nvidia.explain_missing_kernel(getattr(hardware.get_device(), "compute_capability", "")):
            raise UnsupportedError(reason)
        max_statements = _MAX_GPU_STATEMENTS if physics == "auto" else None
        batch_size = min(num_envs or SAMPLE_SIZE, _MAX_CHECKED_ENVS)
    backend = batching.make_fused_backend(dynamics, platform, max_statements)
    return backend, "" if hardware.is_compile_only() else find_mismatch(backend, batch_size)


def _make_fallback_backend(dynamics: Dynamics, reason: str) -> Backend:
    reason, is_gpu = textwrap.shorten(reason, 300, placeholder=" ..."), hardware.get_platform() != "cpu"
    if not dynamics.model:
        backend = batching.make_jax_backend(dynamics)
    else:
        backend = (is_gpu and _find_verified_gpu_backend(dynamics)) or batching.make_mujoco_backend(dynamics)
    suffix = " on the CPU, not the GPU" if is_gpu and backend.name == "mujoco" else ""
    _log.warning("Using %s%s, because %s.", backend.display_name, suffix, reason)
    return dataclasses.replace(backend, fallback_reason=reason)


def _find_verified_gpu_backend(dynamics: Dynamics) -> Backend | None:
    warp_options = [(WarpEngine, batching.make_warp_backend)] if has_warp() else []
    for engine, make_backend in [*warp_options, (MjxEngine, batching.make_jax_backend)]:
        with contextlib.suppress(UnsupportedFeatureError):
            candidate = make_backend(dynamics.with_engine(engine))
            _ = candidate.dynamics.output_shapes  # Traces a step, which raises for an unsupported feature.
            if hardware.is_compile_only() or not find_mismatch(candidate):
                return candidate
    return None


def find_cpu_fallback_reason(model: mujoco.MjModel) -> str:
    """Return why C MuJoCo is preferable to a CPU kernel, or "". Reads only `model`, so nothing is traced."""
    pairs = mjx_features.get_colliding_pairs(model)
    pair_types = [{_GEOM(int(model.geom_type[geom])) for geom in pair[:2]} for pair in pairs]
    if model.nv > _MAX_DOFS or _count_coupled_dofs(model, pairs) > _MAX_COUPLED_DOFS:
        return f"a kernel for {model.nv} degrees of freedom is slow to compile (--physics fused forces one)"
    if any(map(_needs_face_tests, pair_types)):
        return "it collides meshes, and boxes with boxes, faster than a kernel does"
    if any(map(_needs_gradient_descent, pair_types)):
        return "a kernel only approximates contacts of ellipsoids, and of cylinders with cylinders"
    if not can_pack(model) and len(pairs) * model.nv > _MAX_UNPACKED_WORK:
        return f"a kernel would evaluate all {len(pairs)} geom pairs in every step"
    if np.isin(model.sensor_type, int(mujoco.mjtSensor.mjSENS_RANGEFINDER)).any() and model.nmesh:
        return "it casts rays at meshes faster than a kernel does"
    return ""


def _count_coupled_dofs(model: mujoco.MjModel, pairs: list[tuple[int, int, int]]) -> int:
    """Estimate the Hessian's dense size. With only ground contacts, limbs without any stay sparse."""
    if not (pairs or model.neq or model.ntendon):
        return max(model.tree_dofnum, default=0)
    bodies = model.body_weldid[model.geom_bodyid[np.array(pairs, int).reshape(-1, 3)[:, :2]]]
    if model.neq or model.ntendon or bodies.all(axis=1).any() or not can_pack(model):
        return model.nv
    return max(int(compute_dof_masks(model)[bodies.ravel()].any(axis=0).sum()), model.nv // 2)


def _needs_face_tests(geom_types: set[mujoco.mjtGeom]) -> bool:
    return _GEOM.mjGEOM_MESH in geom_types or geom_types - {_GEOM.mjGEOM_HFIELD} == {_GEOM.mjGEOM_BOX}


def _needs_gradient_descent(geom_types: set[mujoco.mjtGeom]) -> bool:
    has_ellipsoid = _GEOM.mjGEOM_ELLIPSOID in geom_types and _GEOM.mjGEOM_PLANE not in geom_types
    return has_ellipsoid or geom_types == {_GEOM.mjGEOM_CYLINDER}
