"""Rules for JAX's default PRNG, Threefry-2x32 (Salmon et al., 2011), bit for bit. A key is one u64 node."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mjx_rwtq.compiler.dtypes import get_bit_width
from mjx_rwtq.compiler.errors import make_feature_error
from mjx_rwtq.compiler.ir import Nodes, ScalarGraph
from mjx_rwtq.compiler.primitives.rules import Call, rule

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def _join_words(graph: ScalarGraph, first: Nodes, second: Nodes) -> Nodes:
    return graph.bitcast(np.stack(np.broadcast_arrays(first, second), axis=-1), "u32", "u64")


def _encrypt_block(graph: ScalarGraph, key0: Nodes, key1: Nodes, high: Nodes, low: Nodes) -> list[Nodes]:
    """Apply the block cipher to the two words of a counter, `high` and `low`."""

    def uint32(value: int) -> Nodes:
        return graph.constants(value, "u32")

    key_schedule = key0, key1, graph.map("xor", graph.map("xor", key0, key1), uint32(_KEY_PARITY))
    x, y = graph.map("add", high, key0), graph.map("add", low, key1)
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            x = graph.map("add", x, y)
            wrapped_bits = graph.map("shr", y, uint32(32 - rotation))
            y = graph.map("xor", x, graph.map("or", graph.map("shl", y, uint32(rotation)), wrapped_bits))
        x = graph.map("add", x, key_schedule[injection % 3])
        y = graph.map("add", y, graph.map("add", key_schedule[(injection + 1) % 3], uint32(injection)))
    return [x, y]


def _encrypt_counter(graph: ScalarGraph, keys: Nodes, counter: Nodes) -> list[Nodes]:
    """Return the two random words for a counter whose high word is zero."""
    key0, key1 = np.moveaxis(graph.bitcast(keys, "u64", "u32"), -1, 0)
    return _encrypt_block(graph, key0, key1, graph.constants(0, "u32"), counter)


def _generate_words(graph: ScalarGraph, keys: Nodes, shape: Sequence[int]) -> list[Nodes]:
    """Return two arrays of random words, each of shape (*keys.shape, *shape)."""
    if not jax.config.values["jax_threefry_partitionable"]:
        raise make_feature_error("random numbers with jax_threefry_partitionable=False")
    counter = graph.constants(np.arange(math.prod(shape)).reshape(shape), "u32")
    return _encrypt_counter(graph, keys.reshape(keys.shape + (1,) * len(shape)), counter)


@rule("threefry2x32")
def _lower_threefry(call: Call, *words: Nodes) -> list[Nodes]:
    return _encrypt_block(call.graph, *words)


@rule("random_seed", ignores="impl")
def _lower_seed(call: Call, seeds: Nodes) -> Nodes:
    graph, dtype = call.graph, call.get_operand_dtype()
    if get_bit_width(dtype) < 64:
        return _join_words(graph, graph.constants(0, "u32"), graph.convert(seeds, "u32"))
    low, high = np.moveaxis(graph.bitcast(seeds, dtype, "u32"), -1, 0)
    return _join_words(graph, high, low)


@rule("random_wrap", ignores="impl")
@rule("random_unwrap")
def _lower_key_conversion(call: Call, x: Nodes) -> Nodes:
    return call.graph.bitcast(x, call.get_operand_dtype(), call.dtype)


@rule("random_split")
def _lower_split(call: Call, keys: Nodes, *, shape: Sequence[int]) -> Nodes:
    return _join_words(call.graph, *_generate_words(call.graph, keys, shape))


@rule("random_fold_in")
def _lower_fold_in(call: Call, keys: Nodes, data: Nodes) -> Nodes:
    return _join_words(call.graph, *_encrypt_counter(call.graph, keys, data))


@rule("random_bits", ignores="bit_width")
def _lower_bits(call: Call, keys: Nodes, *, shape: Sequence[int], num_streams: int = 1) -> Nodes:
    if num_streams != 1:
        raise make_feature_error(f"random bits with num_streams={num_streams}")
    high, low = _generate_words(call.graph, keys, shape)
    if call.dtype == "u64":
        return _join_words(call.graph, low, high)
    return call.graph.convert(call.graph.map("xor", high, low), call.dtype)
