"""Rules for primitives that only rearrange values, and so generate no code."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from mjx_rwtq.compiler.ir import Node, Nodes
from mjx_rwtq.compiler.primitives.rules import Call, RuleFunction, rule

_structural_rule = functools.partial(rule, is_structural=True)

# The rules that are one NumPy call. Their keyword arguments are the primitive's parameters.
_NUMPY_EQUIVALENTS: dict[str, RuleFunction] = {
    "transpose": lambda _, x, *, permutation: x.transpose(permutation),
    "rev": lambda _, x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda _, x, *, reps: np.tile(x, reps),
    "concatenate": lambda _, *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda _, *parts, axis: np.stack(parts, axis),
    "unstack": lambda _, x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda _, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": lambda _, x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
}
for _name, _function in _NUMPY_EQUIVALENTS.items():
    _structural_rule(_name)(_function)


@_structural_rule("copy", "stop_gradient", "random_clone")
@_structural_rule("squeeze", ignores="dimensions")
@_structural_rule("name", ignores="name")
def _lower_identity(call: Call, x: Nodes) -> Nodes:
    return x.reshape(call.shape)


@_structural_rule("device_put", ignores="devices srcs copy_semantics")
@_structural_rule("optimization_barrier")
def _lower_variadic_identity(call: Call, *arrays: Nodes) -> list[Nodes]:
    return list(arrays)


@_structural_rule("reshape", ignores="new_sizes")
def _lower_reshape(call: Call, x: Nodes, *, dimensions: Sequence[int] | None) -> Nodes:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(call.shape)


@_structural_rule("broadcast_in_dim", ignores="shape")
def _lower_broadcast(call: Call, x: Nodes, *, broadcast_dimensions: Sequence[int]) -> Nodes:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = x.reshape([sizes.get(axis, 1) for axis in range(len(call.shape))])
    return np.broadcast_to(aligned, call.shape)


@_structural_rule("pad")
def _lower_pad(call: Call, x: Nodes, fill_value: Nodes, *, padding_config: Sequence[Sequence[int]]) -> Nodes:
    return _pad_nodes(x, int(fill_value), padding_config)


def _pad_nodes(x: Nodes, fill_value: Node, config: Sequence[Sequence[int]]) -> Nodes:
    """Pad `x` as `lax.pad` does. `config` has `(low, high, interior)` for each axis."""
    for axis, (low, high, gap) in enumerate(config):
        size = x.shape[axis]
        padded_size = low + size + max(size - 1, 0) * gap + high
        padded = np.full((*x.shape[:axis], padded_size, *x.shape[axis + 1 :]), fill_value)
        indices = low + np.arange(size) * (gap + 1)
        in_bounds = (indices >= 0) & (indices < padded_size)  # Negative padding crops.
        padded.swapaxes(0, axis)[indices[in_bounds]] = x.swapaxes(0, axis)[in_bounds]
        x = padded
    return x


def extract_windows(
    x: Nodes,
    fill_value: Node,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> list[list[Node]]:
    """Return the flattened contents of a sliding window at each of its positions."""
    config = [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)]
    x = _pad_nodes(x, fill_value, config)
    slices_by_axis = [
        [slice(start, start + size * gap, gap) for start in range(0, length - (size - 1) * gap, stride)]
        for length, size, stride, gap in zip(x.shape, sizes, strides, window_dilation, strict=True)
    ]
    return [np.ravel(x[window]).tolist() for window in itertools.product(*slices_by_axis)]


@rule("iota", ignores="shape dtype")
def _lower_iota(call: Call, *, dimension: int) -> Nodes:
    return call.graph.constants(np.indices(call.shape)[dimension], call.dtype)


@_structural_rule("empty", ignores="shape dtype")
def _lower_empty(call: Call) -> Nodes:
    return np.full(call.shape, call.graph.constant(0, call.dtype))
