"""Compiles the training loop's chunk, holds the state of every seed, and advances it on the devices."""

import abc
import functools
import operator
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mjx_rwtq.runtime import hardware, machine
from mjx_rwtq.sim.numerical_errors import DivergenceMonitor
from mjx_rwtq.training import health, processes, sharding
from mjx_rwtq.training.buffer_transfer import copy_buffer_to_device, copy_buffer_to_host
from mjx_rwtq.training.loops import TrainLoop
from mjx_rwtq.training.sharding import DATA_AXIS, SEED_AXIS, UNBATCHED_LEAVES
from mjx_rwtq.training.state import Arrays, TrainState, drop_buffer, get_checkpoint_key, is_buffer_rows

_CPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # By default XLA uses half of a 512-bit register.
    # By default YNNPACK also runs reductions, and is slower than XLA's loops on short ones.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


class SeedExecutor(abc.ABC):
    """Runs one compiled chunk for all seeds. Returned states are valid until the next `advance`."""

    def __init__(self, loop: TrainLoop) -> None:
        self.loop, self.seeds = loop, np.array(loop.settings.all_seeds, np.int32)
        self.device_loop = loop  # The loop that is compiled. It differs from `loop` under data parallelism.
        self.shapes: TrainState = jax.eval_shape(loop.init, self.seeds[0])
        self._divergence_monitor = DivergenceMonitor(min_count=10)

    @functools.cached_property
    def chunk(self) -> jax.stages.Compiled:
        with jax.default_device(hardware.get_device()):
            lowered = self.trace_chunk().lower()
        return lowered.compile(_CPU_COMPILER_OPTIONS if hardware.get_platform() == "cpu" else None)

    @property
    def scratch_bytes(self) -> int:
        """The size of the compiled chunk's temporary buffers on one device."""
        analysis: Any = self.chunk.memory_analysis()
        return analysis.temp_size_in_bytes

    def resume(self, states: list[TrainState]) -> None:
        """Copy each seed's checkpointed state to the devices."""
        self._load_states(list(map(self.loop.restore_transient_state, states, self.seeds)))

    def get_health_stats(self) -> list[health.HealthStats]:
        """Return the health statistics of every seed, in one transfer since the device is idle during it."""
        stats = self._fetch_health_stats()
        self._divergence_monitor.record_totals(*health.count_diverged_episodes(stats))
        return stats

    @abc.abstractmethod
    def trace_chunk(self) -> jax.stages.Traced:
        """Trace the chunk, a function of the donated state and an iteration count."""

    @abc.abstractmethod
    def advance(self, iterations: int) -> None: ...

    @abc.abstractmethod
    def get_seed_state(self, index: int) -> TrainState:
        """Return the state of the seed at `index`, on one device and without its replay buffer."""

    @abc.abstractmethod
    def get_checkpoint_states(self) -> list[TrainState]:
        """Return the state of every seed, with its replay buffer if `save_buffer` is set."""

    @abc.abstractmethod
    def initialize(self, weights: Arrays) -> None:
        """Create a new state for each seed, with the pretrained `weights` unless they are empty."""

    @abc.abstractmethod
    def _load_states(self, states: list[TrainState]) -> None: ...

    @abc.abstractmethod
    def _fetch_health_stats(self) -> list[health.HealthStats]: ...


class ThreadedSeedExecutor(SeedExecutor):
    """Keeps a separate state for each seed on one device. On a CPU the seeds run in parallel threads."""

    def __init__(self, loop: TrainLoop) -> None:
        super().__init__(loop)
        self._states: list[TrainState] = []
        # Warp's kernels share their scratch space, so they cannot run concurrently.
        self._threads = ThreadPoolExecutor(1 if loop.backend.name == "warp" else machine.get_core_count())

    def trace_chunk(self) -> jax.stages.Traced:
        return jax.jit(self.loop.run_chunk, donate_argnums=0).trace(self.shapes, np.int32(0))

    def advance(self, iterations: int) -> None:
        def run_chunk(state: TrainState) -> TrainState:
            return jax.block_until_ready(self.chunk(state, np.int32(iterations)))

        self._states = list(self._threads.map(run_chunk, self._states))
        self.loop.backend.raise_if_failed()

    def get_seed_state(self, index: int) -> TrainState:
        return drop_buffer(self._states[index])

    def get_checkpoint_states(self) -> list[TrainState]:
        if not self.loop.settings.save_buffer:
            return list(map(drop_buffer, self._states))
        return (
            self._states if hardware.get_platform() == "cpu" else list(map(copy_buffer_to_host, self._states))
        )

    def initialize(self, weights: Arrays) -> None:
        init = hardware.jit_unoptimized(self.loop.init_from_weights)
        self._states = [init(seed, weights, self.loop.rates) for seed in self.seeds]

    def _load_states(self, states: list[TrainState]) -> None:
        def put_on_device(path: Any, shape: jax.ShapeDtypeStruct, leaf: np.ndarray) -> jax.Array:
            if is_buffer_rows(path):
                return copy_buffer_to_device(shape.shape, [leaf])
            return jax.device_put(leaf, may_alias=False)

        self._states = [jax.tree.map_with_path(put_on_device, self.shapes, state) for state in states]

    def _fetch_health_stats(self) -> list[health.HealthStats]:
        return jax.device_get([health.compute_health_stats(drop_buffer(state)) for state in self._states])


class VmappedSeedExecutor(SeedExecutor):
    """Vmaps over the seeds, so that a GPU runs larger kernels instead of more kernels.

    It may span devices and processes. When the leader advances or saves, it commands the followers to.
    """

    def __init__(self, loop: TrainLoop, mesh: Mesh) -> None:
        super().__init__(loop)
        self._axes = jax.tree.map_with_path(lambda path, _: 0 if _is_batched(path) else None, self.shapes)
        self._mesh, self._shardings = mesh, sharding.make_state_shardings(mesh, self.shapes)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._replicate = jax.jit(lambda tree: tree, out_shardings=self._replicated)
        self._compute_health_stats = jax.jit(
            jax.vmap(health.compute_health_stats, (drop_buffer(self._axes),))
        )
        if mesh.shape[DATA_AXIS] > 1:
            backend = sharding.shard_backend(loop.backend, mesh)
            shard_batch = functools.partial(sharding.shard_batch, mesh)
            self.device_loop = type(loop)(loop.settings, backend, loop.rates, shard_batch)

    def trace_chunk(self) -> jax.stages.Traced:
        chunk = jax.jit(
            self._vmap_seeds(self.device_loop.run_chunk, self._axes, None),
            in_shardings=(self._shardings, None),
            out_shardings=self._shardings,
            donate_argnums=0,
        )
        shapes = jax.eval_shape(self._vmap_seeds(self.device_loop.init, 0), self.seeds)
        return chunk.trace(shapes, np.int32(0))

    def advance(self, iterations: int) -> None:
        _send_command(advance=iterations)
        self._set_state(self.chunk(self._state, np.int32(iterations)))
        self.loop.backend.raise_if_failed()

    def get_seed_state(self, index: int) -> TrainState:
        return _select_seed_jit(self._local_state, index)

    def get_checkpoint_states(self) -> list[TrainState]:
        _send_command(save=True)
        state = jax.device_get(self._local_state)
        if self.loop.settings.save_buffer and state.experience is not None:
            replay = copy_buffer_to_host(self._state, axis=1, sharding=self._replicated).experience.replay
            state = state._replace(experience=state.experience._replace(replay=jax.device_get(replay)))
        return [_select_seed(state, index) for index in range(len(self.seeds))]

    def _vmap_seeds(self, function: Callable[..., TrainState], *in_axes: Any) -> Callable[..., TrainState]:
        mesh = self._mesh
        if mesh.size == mesh.shape[SEED_AXIS] > 1:
            return sharding.shard_seeds(function, mesh, in_axes, self._axes)
        return jax.vmap(function, in_axes, self._axes, spmd_axis_name=SEED_AXIS if mesh.size > 1 else None)

    def initialize(self, weights: Arrays) -> None:
        init = self._vmap_seeds(self.device_loop.init_from_weights, 0, None, None)
        init = hardware.jit_unoptimized(init, out_shardings=self._shardings)
        self._set_state(init(self.seeds, weights, self.loop.rates))

    def _load_states(self, states: list[TrainState]) -> None:
        def put_on_devices(path: Any, shape: Any, target: NamedSharding, *leaves: np.ndarray) -> jax.Array:
            if is_buffer_rows(path):
                return copy_buffer_to_device((len(leaves), *shape.shape), list(leaves), target)
            array = np.stack(leaves) if _is_batched(path) else np.asarray(leaves[0])
            return jax.make_array_from_callback(array.shape, target, array.__getitem__)

        self._set_state(jax.tree.map_with_path(put_on_devices, self.shapes, self._shardings, *states))

    def _fetch_health_stats(self) -> list[health.HealthStats]:
        stacked = jax.device_get(self._compute_health_stats(self._local_state))
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(self.seeds))]

    def _set_state(self, state: TrainState) -> None:
        """Store `state`, and gather all of it but the replay buffer on a local device."""
        self._state, self._local_state = state, drop_buffer(state)
        if self._mesh.size > 1:
            replicated = self._replicate(self._local_state)
            self._local_state = jax.tree.map(lambda leaf: leaf.addressable_data(0), replicated)
        jax.block_until_ready(self._local_state)


def _send_command(**command: Any) -> None:
    """In the leader, send `command` to the followers, and raise any signal that they have received."""
    for reply in processes.exchange_messages(**command)[1:] if processes.is_leader() else ():
        if reply["signal"]:
            signal.raise_signal(signal.Signals[reply["signal"]])


def _is_batched(path: Any) -> bool:
    return get_checkpoint_key(path) not in UNBATCHED_LEAVES


def _select_seed(state: TrainState, index: int) -> TrainState:
    return jax.tree.map_with_path(lambda path, leaf: leaf[index] if _is_batched(path) else leaf, state)


_select_seed_jit = jax.jit(_select_seed)


def make_executor(loop: TrainLoop, mesh: Mesh) -> SeedExecutor:
    should_vmap = mesh.size > 1 or (loop.settings.seeds > 1 and hardware.get_platform() != "cpu")
    return VmappedSeedExecutor(loop, mesh) if should_vmap else ThreadedSeedExecutor(loop)
