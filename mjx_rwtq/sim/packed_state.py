"""Packs the memory of an external (Brax or Playground) environment into one array.

That memory has a hundred arrays or more. Selecting, copying and passing each costs more than a small step.
"""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.state import SimState, StepOutput


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMemory:
    words: Any  # An int32 JAX or NumPy array of shape [num_envs, word_count].
    treedef: Any = dataclasses.field(metadata={"static": True})
    leaf_types: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})


def wrap_packed_backend(backend: Backend) -> Backend:
    """Return a backend whose `start` and `step` work on packed states."""
    if backend.dynamics.model:
        return backend

    def step(states: SimState, controls: jax.Array) -> StepOutput:
        outputs = backend.step(unpack_state(states), controls)
        return outputs._replace(world=pack_state(backend, outputs.world))

    return dataclasses.replace(backend, start=lambda x: pack_state(backend, backend.start(x)), step=step)


def pack_state(backend: Backend, states: SimState) -> SimState:
    """Pack the memory, if it is an external environment's and all its leaves are boolean or 32-bit."""
    leaves, treedef = jax.tree.flatten(states.memory)
    if backend.dynamics.model or isinstance(states.memory, PackedMemory):
        return states
    if not all(x.dtype == bool or x.dtype.itemsize == 4 for x in leaves):
        return states
    int32_leaves = (x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for x in leaves)
    blocks = [x.reshape(len(x), x.size // len(x)) for x in int32_leaves]
    words = blocks[0].__array_namespace__().concat(blocks, axis=1)
    return states._replace(memory=PackedMemory(words, treedef, tuple((x.shape[1:], x.dtype) for x in leaves)))


def unpack_state(states: SimState) -> SimState:
    """Restore the pytree structure of the memory, if it is packed."""
    if not isinstance(packed := states.memory, PackedMemory):
        return states
    offsets = itertools.accumulate((int(np.prod(shape)) for shape, _ in packed.leaf_types), initial=0)
    blocks = (packed.words[:, start:end] for start, end in itertools.pairwise(offsets))
    leaves = [
        (x != 0 if dtype == np.bool else x.view(dtype)).reshape(len(x), *shape)
        for x, (shape, dtype) in zip(blocks, packed.leaf_types, strict=True)
    ]
    return states._replace(memory=jax.tree.unflatten(packed.treedef, leaves))
