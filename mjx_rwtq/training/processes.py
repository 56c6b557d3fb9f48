"""Coordinates the processes of a distributed run. With one process there is no communication.

Process 0 is the leader: only it tracks the time, evaluates, logs and saves. Before each collective step,
the processes all-gather one JSON message each, which carries commands, signals and errors.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from mjx_rwtq.config.placement import Placement
from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.runtime import hardware, jax_internals, nvidia

_MESSAGE_BYTES = 2**15
_HEARTBEAT_TIMEOUT_SECONDS = 30  # After this a process is considered dead, and the others exit.
_JOIN_TIMEOUT_SECONDS = 300
_LOOPBACK_ADDRESS = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):\d+")


def join_cluster(placement: Placement) -> None:
    """Block until every process has joined and has its devices. Call it before any other use of JAX."""
    if placement.is_multiprocess and not jax.distributed.is_initialized():
        distributed_state = jax_internals.get_distributed_state()
        _connect_to_coordinator(placement)
        _select_visible_gpus(distributed_state)
    hardware.initialize_jax()
    if jax.process_count() > 1 and hardware.get_platform() != "cpu":
        # The processes autotune together, so a cache hit in one would block the others.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        compilation_cache.reset_cache()
    exchange_messages()  # Connections time out unless all processes open them at the same point.


def assign_gpus(visible_gpus: list[list[str]], process_index: int) -> range:
    """Return the local GPU indices of one process. `visible_gpus` has the GPU ids of every process.

    Processes that see the same GPUs divide them, and all get as many as the process with the fewest.
    """
    for index, gpus in enumerate(visible_gpus):
        if len(gpus) < visible_gpus.count(gpus):
            raise InputError(
                f"process {index} is one of {visible_gpus.count(gpus)} that see {len(gpus)} GPUs in total; "
                "start at most one process per GPU, or set JAX_PLATFORMS=cpu for all"
            )
    count = min(len(gpus) // visible_gpus.count(gpus) for gpus in visible_gpus)
    first = count * visible_gpus[:process_index].count(visible_gpus[process_index])
    return range(first, first + count)


def _connect_to_coordinator(placement: Placement) -> None:
    address = placement.coordinator
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            placement.processes,
            placement.process_id,
            # By default JAX listens on every interface, even if all processes are on this machine.
            coordinator_bind_address=address if _LOOPBACK_ADDRESS.fullmatch(address or "") else None,
            cluster_detection_method=None if placement.distributed else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            "--distributed found no cluster; launch with srun or mpirun, "
            "or pass --coordinator, --processes and --process-id"
        ) from error
    except RuntimeError as error:
        raise RunError(f"cannot join the other processes: {str(error).splitlines()[0]}") from error


def _select_visible_gpus(distributed_state: Any) -> None:
    """Override JAX's default, which is one GPU per process under SLURM or MPI, and all GPUs otherwise."""
    # Until the devices are initialized, the coordinator's key-value store is the only channel.
    client, process_index = distributed_state.client, distributed_state.process_id
    local_gpus = [] if hardware.is_cpu_requested() else nvidia.get_visible_gpus()
    client.key_value_set(f"mjx-rwtq/gpus/{process_index}", json.dumps(local_gpus))
    visible_gpus = [
        json.loads(client.blocking_key_value_get(f"mjx-rwtq/gpus/{index}", _JOIN_TIMEOUT_SECONDS * 1000))
        for index in range(distributed_state.num_processes)
    ]
    if any(visible_gpus) and not {"JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES"} & set(os.environ):
        indices = assign_gpus(visible_gpus, process_index)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, indices)))


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange_messages(**message: Any) -> list[dict[str, Any]]:
    """Return every process's message, by process index. Raise the error that another process reports."""
    if jax.process_count() == 1:
        return [message]
    payload = np.frombuffer(json.dumps(message, default=str).encode().ljust(_MESSAGE_BYTES), np.uint8)
    messages = [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(payload)]
    for index, received in enumerate(messages):
        if "error" in received and "error" not in message:
            error_type = InputError if received["is_input"] else RunError
            raise _mark_propagated(error_type(f"process {index}: {received['error']}"))
    return messages


def check_agreement(**values: Any) -> None:
    """Raise `InputError` in every process unless all pass the same `values`."""
    messages = exchange_messages(**values)
    for index, message in enumerate(messages):
        for name in message:
            if message[name] != messages[0][name]:
                error = InputError(
                    f"processes 0 and {index} differ in their {name}; "
                    "use the same command and files for all, and a shared run directory"
                )
                raise _mark_propagated(error)


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Send an error of this process to the others, which would otherwise block indefinitely."""
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1 or hasattr(error, "is_propagated"):
            raise
        if isinstance(error, jax.errors.JaxRuntimeError) or "gloo" in str(error).lower():
            raise RunError(
                f"communication between the processes failed ({str(error).splitlines()[0][:200]}). "
                "Checkpoints are kept; run the same commands again"
            ) from error
        exchange_messages(error=str(error)[:1000], is_input=isinstance(error, InputError))
        raise


def _mark_propagated(error: Exception) -> Exception:
    error.is_propagated = True  # type: ignore[attr-defined]
    return error
