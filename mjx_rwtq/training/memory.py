"""Estimates a run's memory use, to reject a run that would not fit before anything large is allocated."""

from dataclasses import dataclass
from typing import Any

import jax

from mjx_rwtq.agents import make_agent
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.config.settings.families import ModelBasedSettings, OffPolicySettings
from mjx_rwtq.errors import InputError
from mjx_rwtq.replay import ReplayBuffer, Spaces
from mjx_rwtq.runtime import hardware, machine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training.collector import make_spaces

_MAX_COPIED_BYTES = 500_000_000


@dataclass(frozen=True)
class MemoryRequirements:
    """Sizes in bytes, summed over the seeds."""

    buffer_bytes: int  # The replay buffer.
    state_bytes: int  # The networks, optimizers and environments.
    checkpoint_bytes: int  # The host copy that is made for a save.
    device_count: int

    @staticmethod
    def estimate(settings: Settings, dynamics: Dynamics, device_count: int) -> "MemoryRequirements":
        spaces = make_spaces(settings, dynamics)
        agent = make_agent(settings, spaces)
        agent_bytes = _count_bytes(jax.eval_shape(agent.init, jax.random.key(0)))
        if settings.is_off_policy:
            agent_bytes += _count_bytes(jax.eval_shape(agent.make_replay_buffer().init_extra))
        state_bytes = settings.seeds * (
            agent_bytes + settings.num_envs * _count_bytes(dynamics.input_shapes[1])
        )
        buffer_bytes = _count_buffer_bytes(settings, spaces)
        if isinstance(settings, ModelBasedSettings):  # A row is at most two states, without their models.
            row_bytes = 2 * _count_bytes(dynamics.input_shapes[1]._replace(parameters={}, derived={}))
            buffer_bytes = settings.seeds * settings.buffer_size * row_bytes
        is_copied = settings.save_buffer and not (
            device_count == 1 and should_save_in_place(settings, spaces)
        )
        return MemoryRequirements(
            buffer_bytes, state_bytes, state_bytes + buffer_bytes * is_copied, device_count
        )

    def check_available(self, scratch_bytes: int = 0) -> None:
        """Raise `InputError` if the run does not fit. `scratch_bytes` is the chunk's, per device."""
        if hardware.is_compile_only():
            return
        on_host = {"checkpoint copy": self.checkpoint_bytes}
        host_free, is_gpu = machine.get_available_memory(), hardware.get_platform() != "cpu"
        on_device = {
            "replay buffer": self.buffer_bytes // (self.device_count if is_gpu else jax.process_count()),
            "networks and environments": self.state_bytes,
            "scratch space": scratch_bytes,
        }
        if is_gpu:
            for free_bytes in map(hardware.get_allocatable_bytes, jax.local_devices()[: self.device_count]):
                if free_bytes is not None:
                    _check_capacity("GPU memory", on_device, machine.MemoryCapacity(free_bytes))
            _check_capacity("host memory", on_host, host_free)
        else:
            _check_capacity("memory", on_device | on_host, host_free)


def should_save_in_place(settings: Settings, spaces: Spaces) -> bool:
    """Return whether the buffer is in host memory and too large to copy for a background save."""
    is_on_host = settings.save_buffer and hardware.get_platform() == "cpu"
    return is_on_host and _count_buffer_bytes(settings, spaces) > _MAX_COPIED_BYTES


def _count_buffer_bytes(settings: Settings, spaces: Spaces) -> int:
    if not isinstance(settings, OffPolicySettings):
        return 0
    return settings.seeds * _count_bytes(jax.eval_shape(ReplayBuffer(settings, spaces).init))


def _count_bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _check_capacity(memory_name: str, sizes: dict[str, int], free: machine.MemoryCapacity) -> None:
    total = sum(sizes.values())
    if total > free.available_bytes:
        limit = f" under {free.limit_name}" if free.limit_name else ""
        parts = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in sizes.items() if size)
        raise InputError(
            f"this run needs {total / 1e9:,.1f} GB of {memory_name} ({parts}), but "
            f"{free.available_bytes / 1e9:,.1f} GB is free{limit}; "
            "lower --buffer-size, --num-envs or --batch-size"
        )
