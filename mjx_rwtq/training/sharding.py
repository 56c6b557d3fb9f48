"""The device mesh of a run: seeds along one axis, and each seed's environments along the other.

A device that holds whole seeds runs the single-device program. A seed that spans devices is data-parallel,
which XLA infers from the shardings: each device steps its environments and computes gradients on its shard
of a batch, and the gradients are averaged.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from mjx_rwtq.config.settings import Settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.training.state import TrainState, get_checkpoint_key, is_buffer_rows

SEED_AXIS, DATA_AXIS = "seeds", "data"
Function = Callable[..., Any]

# Equal in every seed. Without a seed axis, they keep loops and buffer writes as cheap as for one seed.
UNBATCHED_LEAVES = "iteration", "updates", "buffer.head", "buffer.filled"
_PER_ENV_PREFIXES = "envs.", "episodes.", "unsaved.faults", "scales.returns.running", "exploration.noise_keys"


def make_mesh(settings: Settings, requested_count: int | None) -> Mesh:
    """Return a (seeds, data) mesh. Devices go to the seed axis first, since it needs no communication."""
    devices = hardware.get_all_devices()
    if jax.process_count() > 1:
        if requested_count not in (None, len(devices)):
            raise InputError(f"several processes use all of their {len(devices)} devices; remove --devices")
        requested_count = len(devices)
    count = requested_count or max(n for n in range(1, len(devices) + 1) if settings.seeds % n == 0)
    if count > len(devices):
        hint = f", or set JAX_NUM_CPU_DEVICES={count} for virtual ones" * (devices[0].platform == "cpu")
        raise InputError(f"--devices is {count}, but JAX sees {len(devices)}; lower it{hint}")
    shard_count = count // math.gcd(settings.seeds, count)
    for name in "num_envs", "batch_size", *["model_batch_size"] * settings.algo.is_model_based:
        if getattr(settings, name) % shard_count:
            raise InputError(
                f"{name} ({getattr(settings, name):,}) does not divide among {shard_count} devices; "
                "change it, or the number of devices"
            )
    device_grid = np.reshape(devices[:count], (-1, shard_count))
    return Mesh(device_grid, (SEED_AXIS, DATA_AXIS), axis_types=(AxisType.Auto,) * 2)


def make_state_shardings(mesh: Mesh, shapes: TrainState) -> TrainState:
    """Return the shardings of a state that has a leading seed axis. `shapes` are those of one seed."""

    def make_sharding(path: Any, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        name = get_checkpoint_key(path)
        if name in UNBATCHED_LEAVES or not leaf.size:
            return NamedSharding(mesh, Spec())
        inner = (
            (None, DATA_AXIS) if is_buffer_rows(path) else (DATA_AXIS,) * name.startswith(_PER_ENV_PREFIXES)
        )
        return NamedSharding(mesh, Spec(SEED_AXIS, *inner))

    return jax.tree.map_with_path(make_sharding, shapes)


def shard_batch(mesh: Mesh, batch: Any, axis: int) -> Any:
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, Spec(*[None] * axis, DATA_AXIS)))


def shard_backend(backend: Backend, mesh: Mesh) -> Backend:
    """Run `backend` on each device's environments, since XLA cannot partition a custom kernel."""
    start = _shard_map(backend.start, mesh, DATA_AXIS, Spec(DATA_AXIS), Spec(DATA_AXIS))
    step = _shard_map(backend.step, mesh, DATA_AXIS, Spec(DATA_AXIS), Spec(DATA_AXIS))
    return dataclasses.replace(backend, start=start, step=step)


def shard_seeds(function: Function, mesh: Mesh, in_axes: Any, out_axes: Any) -> Function:
    """Vmap `function` over the seeds, with each device running its seeds independently."""
    in_specs, out_specs = jax.tree.map(
        lambda axis: Spec() if axis is None else Spec(SEED_AXIS),
        (in_axes, out_axes),
        is_leaf=lambda axis: axis is None,
    )
    return _shard_map(jax.vmap(function, in_axes, out_axes), mesh, SEED_AXIS, in_specs, out_specs)


def _shard_map(function: Function, mesh: Mesh, axis: str, in_specs: Any, out_specs: Any) -> Function:
    """Apply `jax.shard_map`, recreating empty arrays on each device: as arguments they crash JAX 0.11."""

    def restore_empty(array: jax.Array, shard: jax.Array | None) -> jax.Array:
        if shard is not None:
            return shard
        return jnp.zeros((len(array) // mesh.shape[axis], *array.shape[1:]), array.dtype)

    @functools.wraps(function, assigned=["__name__"], updated=[])  # XLA names its program after it.
    def run_sharded(*arguments: Any) -> Any:
        return jax.shard_map(
            lambda *shards: function(*jax.tree.map(restore_empty, arguments, shards)),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,  # MJX's loops fail the check of varying manual axes.
        )(*jax.tree.map(lambda array: array if array.size else None, arguments))

    return run_sharded
