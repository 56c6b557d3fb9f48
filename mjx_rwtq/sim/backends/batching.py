"""Backends: a task's dynamics for a batch of environments, one for each value of `--physics`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from mjx_rwtq.compiler import Kernel, merge_batches
from mjx_rwtq.runtime import files, hardware
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine, PackedEngine, WarpEngine, make_overflow_error
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.state import SimState, StepOutput
from rwtq_envs.task import Snapshot

# Above this batch size times nv³, jaxlib sends factorizations to XLA's thread pool and blocks a thread of
# that pool until they finish. MJX has independent factorizations, which then deadlock on few cores.
_MAX_INLINE_LAPACK_WORK = 200_000
_DISPLAY_NAMES = {"fused": "the kernel", "jax": "plain MJX", "warp": "Warp", "mujoco": "C MuJoCo"}


@dataclass(frozen=True)
class Backend:
    """`Dynamics.start` and `Dynamics.step` with a leading batch axis."""

    name: str
    dynamics: Dynamics
    start: Callable[[Snapshot], SimState]
    step: Callable[[SimState, jax.Array], StepOutput]
    pending_errors: list[Exception] = field(default_factory=list)  # Host callbacks cannot raise.
    fallback_reason: str = ""  # Why `auto` did not select the fused kernel.

    @property
    def note(self) -> str:
        return "; ".join(filter(None, [self.fallback_reason, self.dynamics.simplification]))

    @property
    def display_name(self) -> str:
        return _DISPLAY_NAMES[self.name]

    def raise_if_failed(self) -> None:
        """Raise the first pending error. Call this before using or saving the result of a step."""
        if self.name == "warp":
            jax.effects_barrier()
        if self.pending_errors:
            raise self.pending_errors[0]


def make_jax_backend(dynamics: Dynamics) -> Backend:
    """Batch with `jax.vmap`: plain MJX, or an external environment's simulator."""
    if isinstance(dynamics.engine, PackedEngine):
        dynamics = dynamics.with_engine(MjxEngine)
    start, step = jax.vmap(dynamics.start), jax.vmap(dynamics.step)
    if hardware.get_platform() != "cpu":
        return Backend("jax", dynamics, start, step)
    max_rows = max(_MAX_INLINE_LAPACK_WORK // dynamics.engine.dof_count**3, 1)
    return Backend("jax", dynamics, _map_over_slices(start, max_rows), _map_over_slices(step, max_rows))


def _map_over_slices(batched_fn: Callable[..., Any], max_rows: int) -> Callable[..., Any]:
    """Wrap `batched_fn` to run sequentially on equal slices of at most `max_rows` rows."""

    def run_slices(*arguments: Any) -> Any:
        row_count = len(jax.tree.leaves(arguments)[0])
        slice_count = -(-row_count // max_rows)
        padded_count = slice_count * -(-row_count // slice_count)
        rows = np.minimum(np.arange(padded_count), row_count - 1).reshape(slice_count, -1)
        results = jax.lax.map(lambda inputs: batched_fn(*inputs), jax.tree.map(lambda x: x[rows], arguments))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:row_count], results)

    return merge_batches(run_slices)


def make_fused_backend(dynamics: Dynamics, platform: str, max_statements: int | None = None) -> Backend:
    """Compile `start` and `step` into one kernel each."""
    directory, (snapshot, state, control) = files.get_kernel_cache_directory(), dynamics.input_shapes
    compile_kernel = functools.partial(
        Kernel, platform=platform, cache_directory=directory, max_statements=max_statements
    )
    with log_phase("Compiling the physics kernel"):
        step = compile_kernel(dynamics.step, state, control)  # First, as it is more likely to be unsupported.
        start = compile_kernel(dynamics.start, snapshot)
    return Backend("fused", dynamics, start, step)


def make_mujoco_backend(dynamics: Dynamics) -> Backend:
    dynamics = dynamics if isinstance(dynamics.engine, MujocoEngine) else dynamics.with_engine(MujocoEngine)
    assert isinstance(dynamics.engine, MujocoEngine)
    start, step = jax.vmap(dynamics.start), jax.vmap(dynamics.step)
    return Backend("mujoco", dynamics, start, step, dynamics.engine.simulator.pending_errors)


def make_warp_backend(dynamics: Dynamics) -> Backend:
    errors: list[Exception] = []

    @functools.cache
    def get_dynamics(batch_size: int) -> Dynamics:
        with jax.ensure_compile_time_eval():  # The result outlives the trace that first requests it.
            return dynamics.with_engine(functools.partial(WarpEngine, batch_size=batch_size))

    def record_overflow(flags: jax.Array) -> None:
        if np.any(flags) and not errors:
            errors.append(make_overflow_error(dynamics.task, int(np.bitwise_or.reduce(flags))))

    def start(snapshots: Snapshot) -> SimState:
        return jax.vmap(get_dynamics(len(snapshots.qpos)).start)(snapshots)

    def step(states: SimState, controls: jax.Array) -> StepOutput:
        outputs = jax.vmap(get_dynamics(len(controls)).step)(states, controls)
        flags = outputs.overflow
        jax.lax.cond(flags.any(), lambda: jax.debug.callback(record_overflow, flags), lambda: None)
        return outputs

    return Backend("warp", dynamics, merge_batches(start), merge_batches(step), errors)
