"""`Kernel` compiles a JAX function of one example into a batched JAX function that runs as one kernel."""

import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from mjx_rwtq.compiler import abi, cache
from mjx_rwtq.compiler.codegen.cpu import CpuTarget
from mjx_rwtq.compiler.codegen.gpu import GpuTarget
from mjx_rwtq.compiler.errors import UnsupportedError
from mjx_rwtq.compiler.memory import encode_table
from mjx_rwtq.compiler.schedule import schedule_graph
from mjx_rwtq.compiler.tracing import check_dense_size, trace_jaxpr
from mjx_rwtq.runtime import jax_internals

_MAX_STATEMENTS = 350_000  # Larger kernels take minutes to compile.
# A model has 3 to 7 dense operations and up to 9 nodes per statement. These limits reject a function that is
# far too large before tracing, or early during it. Small functions trace quickly, so they are always traced.
_DENSE_OPERATIONS_PER_STATEMENT, _NODES_PER_STATEMENT, _MIN_TRACED_STATEMENTS = 9, 12, 30_000


class Kernel:
    """`jax.vmap(function)`, compiled into one kernel. Call it on arguments with a leading batch axis.

    Args:
        function: A JAX function of one example.
        *examples: Unbatched arguments, of which only the shapes and dtypes are used.
        platform: "cpu" or "cuda".
        cache_directory: The directory of the disk cache. None disables caching.
        max_statements: The limit on the kernel's size. None means 350,000.
        single_threaded: On a CPU, whether to run the whole batch on the calling thread.

    Raises:
        UnsupportedError: `function` uses an unsupported operation or exceeds `max_statements`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *examples: Any,
        platform: str,
        cache_directory: Path | None = None,
        max_statements: int | None = None,
        single_threaded: bool = False,
    ) -> None:
        if platform not in ("cpu", "cuda"):
            raise UnsupportedError(f"kernels run on CPUs and NVIDIA GPUs, not on platform '{platform}'")
        if reason := jax_internals.get_untested_reason():
            raise UnsupportedError(reason)
        target = CpuTarget(single_threaded) if platform == "cpu" else GpuTarget()
        traced = jax.jit(function).trace(*examples)
        jaxpr, limit = _eliminate_dead_code(traced.lojax.jaxpr), max_statements or _MAX_STATEMENTS
        tracing_limit = max(limit, _MIN_TRACED_STATEMENTS)
        name = cache.compute_kernel_name(jaxpr, f"{target.identity} {max_statements}")

        def build_archive() -> bytes:
            check_dense_size(jaxpr, _DENSE_OPERATIONS_PER_STATEMENT * tracing_limit)
            program = schedule_graph(*trace_jaxpr(jaxpr, _NODES_PER_STATEMENT * tracing_limit))
            if (count := program.statement_count) > limit:
                raise UnsupportedError(f"the kernel has {count:,} statements, over the limit of {limit:,}")
            tables = [encode_table(program.graph, node) for node in program.tables]
            np.savez(
                file := io.BytesIO(),
                code=np.frombuffer(target.compile_program(name, program), np.uint8),
                tables=np.concatenate([*tables, np.zeros(1, np.int32)]),  # An empty buffer has no address.
            )
            return file.getvalue()

        path = cache_directory and cache_directory / name
        data = cache.load_or_build(path, build_archive) if path else build_archive()
        archive = np.load(io.BytesIO(data))
        self.code, self.tables = archive["code"].tobytes(), archive["tables"]
        self._name, self._target = name, target
        self._shapes = [aval.shape for aval in jaxpr.in_avals]
        self._dtypes = [str(aval.dtype) for aval in jaxpr.in_avals]
        self._output_avals, self._output_tree = jax.tree.flatten(traced.out_info)
        self._call = jax.jit(merge_batches(self._run_batch), inline=True)  # Traced once per batch size.

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    def _run_batch(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        shapes, dtypes = [leaf.shape[1:] for leaf in leaves], [str(leaf.dtype) for leaf in leaves]
        for label, expected, actual in ("shapes", self._shapes, shapes), ("dtypes", self._dtypes, dtypes):
            if actual != expected:  # The machine code would read the wrong words.
                raise TypeError(f"the kernel takes inputs of {label} {expected}, not {actual}")
        rows = jnp.concatenate([abi.encode_rows(leaf) for leaf in leaves], axis=1)
        # Padding repeats a real input, so that it never prolongs a loop.
        padded = jnp.pad(rows, ((0, -len(rows) % self._target.group_size), (0, 0)), mode="edge")
        *ends, width = itertools.accumulate(map(abi.count_words, self._output_avals))
        words = self._target.launch(self._name, self.code, padded, self.tables, width)
        outputs = jnp.split(words[: len(rows)], ends, axis=1)
        return jax.tree.unflatten(self._output_tree, map(abi.decode_rows, outputs, self._output_avals))


def merge_batches(batched_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `batched_fn` so that `vmap` merges its axis into the leading batch axis and makes one call.

    A scalar argument applies to the whole batch. It stays a scalar, unless `vmap` maps it into a vector.
    """
    wrapper = jax.custom_batching.custom_vmap(batched_fn)

    @wrapper.def_vmap
    def _(axis_size: int, in_batched: Any, *arguments: Any) -> tuple[Any, Any]:
        def merge_axes(x: jax.Array, is_batched: bool) -> jax.Array:
            if x.ndim == (1 if is_batched else 0):
                return x
            return lax.collapse(x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape)), 0, 2)

        results = wrapper(*jax.tree.map(merge_axes, list(arguments), in_batched))
        results = jax.tree.map(lambda x: x.reshape(axis_size, len(x) // axis_size, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapper


def _eliminate_dead_code(closed: Any) -> Any:
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    return core.ClosedJaxpr(jaxpr, closed.consts)
