"""Copies a replay buffer between the devices and the host in blocks, so that neither holds it twice."""

import functools
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.training import processes
from mjx_rwtq.training.state import TrainState

_BLOCK_BYTES = 2**26


def copy_buffer_to_host(state: TrainState, axis: int = 0, sharding: Any = None) -> TrainState:
    """Return `state` with only its buffer's filled rows, which lie along `axis`, in the leader's memory.

    Every process must call it. `sharding` replicates a block to all of them.
    """
    replay = state.experience and state.experience.replay
    if replay is None:
        return state
    leaves, structure = jax.tree.flatten(replay.rows)
    filled, capacity = int(replay.filled), leaves[0].shape[axis]
    size = min(max(capacity * _BLOCK_BYTES // sum(leaf.nbytes for leaf in leaves), 1), capacity)
    # These use no physical memory in the followers, which never write to them.
    copies = [np.empty((*leaf.shape[:axis], filled, *leaf.shape[axis + 1 :]), leaf.dtype) for leaf in leaves]
    for offset in range(0, filled, size):
        start = min(offset, capacity - size)  # A constant block size needs only one compilation.
        blocks = _slice_block(leaves, start, size, axis, sharding)
        if processes.is_leader():
            host_blocks = jax.device_get([block.addressable_data(0) for block in blocks])
            for copy, block in zip(copies, host_blocks, strict=True):
                copy.swapaxes(0, axis)[start : start + size] = block.swapaxes(0, axis)[: filled - start]
        jax.block_until_ready(blocks)
    replay = replay._replace(rows=jax.tree.unflatten(structure, copies))
    return state._replace(experience=state.experience._replace(replay=replay))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _slice_block(leaves: list[jax.Array], start: int, size: int, axis: int, sharding: Any) -> list[jax.Array]:
    blocks = [jax.lax.dynamic_slice_in_dim(leaf, start, size, axis) for leaf in leaves]
    return blocks if sharding is None else jax.lax.with_sharding_constraint(blocks, sharding)


def copy_buffer_to_device(shape: tuple[int, ...], saved: list[np.ndarray], sharding: Any = None) -> jax.Array:
    """Return an array of `shape` with the `saved` rows of each seed, followed by zeros.

    `shape` is (seeds, capacity, ...), or (capacity, ...) if `saved` has one element.
    """
    first = saved[0]
    axis = len(shape) - first.ndim
    buffer = jnp.zeros(shape, first.dtype, device=sharding)
    write_block = jax.jit(
        jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0, out_shardings=sharding
    )
    size = max(len(first) * _BLOCK_BYTES // max(len(saved) * first.nbytes, 1), 1)
    for start in range(0, len(first), size):
        block = np.stack([rows[start : start + size] for rows in saved])
        buffer = jax.block_until_ready(write_block(buffer, block if axis else block[0], start, axis))
        for rows in saved:
            if isinstance(rows.base, mmap.mmap):  # Release the checkpoint's pages that have been read.
                rows.base.madvise(mmap.MADV_DONTNEED)
    return buffer
