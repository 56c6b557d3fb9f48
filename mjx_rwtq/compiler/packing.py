"""`pack`, a JAX primitive for lists of dynamic length. In a kernel, its cost scales with the length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

# `(count, function)`. For each index below `count`, `function(index)` returns a mask of shape (n,)
# and a pytree of candidate rows, whose leaves have shape (n, ...).
RowSource = tuple[jax.Array | int, Callable[[jax.Array], tuple[jax.Array, Any]]]

_pack_p = core.Primitive("pack")
_pack_p.multiple_results = True


def pack(capacity: int, *sources: RowSource) -> tuple[jax.Array, Any]:
    """Concatenate, in order, the rows of `sources` whose mask is true. Leaves must have 32-bit dtypes.

    Returns the row count, and a pytree with leaves of shape (capacity, ...) that are undefined past the
    count. Rows beyond `capacity` are counted but not stored.
    """
    bodies, operands = [], []
    for count, function in sources:
        closed, (_, rows) = jax.make_jaxpr(function, return_shape=True)(jnp.int32(0))
        jaxpr = closed.jaxpr
        # Closure conversion: the captured values become the first arguments.
        inputs, debug_info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
        bodies.append(core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, debug_info=debug_info))
        operands += [*closed.consts, jnp.asarray(count, jnp.int32)]
    count, *arrays = _pack_p.bind(*operands, bodies=tuple(bodies), capacity=capacity)
    return count, jax.tree.unflatten(jax.tree.structure(rows), arrays)


def tabulate(capacity: int, count: jax.Array, row_fn: Callable[[jax.Array], Any]) -> Any:
    """Stack `row_fn(index)` for each index below `count`, into leaves of shape (capacity, ...)."""
    source = count, lambda index: (jnp.ones(1, bool), jax.tree.map(lambda x: x[None], row_fn(index)))
    return pack(capacity, source)[1]


def get_row(arrays: Any, index: jax.Array) -> Any:
    """Index the first axis of every leaf of `arrays`. `index` must not be negative."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False), arrays
    )


def group_by_source(bodies: tuple[Any, ...], operands: Any) -> list[tuple[Any, list[Any], Any]]:
    """Split the primitive's operands into `(jaxpr, captured values, count)` for each source."""
    remaining = iter(operands)
    return [(body, [next(remaining) for _ in body.invars[1:]], next(remaining)) for body in bodies]


@_pack_p.def_abstract_eval
def _infer_output_avals(*_: Any, bodies: tuple[Any, ...], capacity: int) -> list[Any]:
    rows = [variable.aval for variable in bodies[0].outvars[1:]]
    arrays = [jax.core.ShapedArray((capacity, *row.shape[1:]), row.dtype) for row in rows]
    return [jax.core.ShapedArray((), jnp.int32), *arrays]


def _pack_with_xla(*operands: Any, bodies: tuple[Any, ...], capacity: int) -> list[jax.Array]:
    avals = _infer_output_avals(bodies=bodies, capacity=capacity)
    state = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
    for body, captured, count in group_by_source(bodies, operands):

        def append_rows(index: jax.Array, state: Any, body: Any = body, captured: Any = captured) -> Any:
            mask, *rows = jax.core.eval_jaxpr(body, (), *captured, index)
            slots = jnp.where(mask, state[0] + jnp.cumsum(mask) - 1, capacity)
            arrays = [old.at[slots].set(new, mode="drop") for old, new in zip(state[1:], rows, strict=True)]
            return [state[0] + mask.sum(), *arrays]

        state = jax.lax.fori_loop(0, count, append_rows, state)
    return state


mlir.register_lowering(_pack_p, mlir.lower_fun(_pack_with_xla, multiple_results=True))
