"""The calling convention: inputs and outputs are rows of 32-bit words, one row per batch element.

A value of up to 32 bits takes one word, and a 64-bit value takes two.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mjx_rwtq.compiler.dtypes import NUMPY_TYPES, DType, get_bit_width, get_ir_dtype
from mjx_rwtq.compiler.ir import Nodes, ScalarGraph


def _get_word_layout(aval: Any) -> tuple[tuple[int, ...], DType]:
    """Return the shape and dtype of the words that encode an array."""
    dtype = get_ir_dtype(aval.dtype)
    if get_bit_width(dtype) == 64:
        return (*aval.shape, 2), "u32"
    return aval.shape, dtype if dtype in ("f32", "u32", "bool") else "i32"


def count_words(aval: Any) -> int:
    return math.prod(_get_word_layout(aval)[0])


def create_input_nodes(graph: ScalarGraph, aval: Any) -> tuple[Nodes, Nodes]:
    """Return a new input node for each word of an array, and the array that they decode to."""
    (shape, word_dtype), dtype = _get_word_layout(aval), get_ir_dtype(aval.dtype)
    inputs = [graph.add_node("input", (), word_dtype) for _ in range(count_words(aval))]
    words = np.array(inputs, np.int64).reshape(shape)
    is_wide = get_bit_width(dtype) == 64
    return words, graph.bitcast(words, word_dtype, dtype) if is_wide else graph.convert(words, dtype)


def create_output_nodes(graph: ScalarGraph, x: Nodes, aval: Any) -> Nodes:
    word_dtype, dtype = _get_word_layout(aval)[1], get_ir_dtype(aval.dtype)
    return graph.bitcast(x, dtype, word_dtype) if get_bit_width(dtype) == 64 else graph.convert(x, word_dtype)


def encode_rows(batch: jax.Array) -> jax.Array:
    """Encode an array of shape (batch_size, ...) as int32 words of shape (batch_size, word_count)."""
    if jnp.issubdtype(batch.dtype, jax.dtypes.prng_key):
        batch = jax.random.key_data(batch)
    if batch.dtype.itemsize < 4:
        batch = batch.astype(jnp.float32 if get_ir_dtype(batch.dtype) == "f32" else jnp.int32)
    words = lax.bitcast_convert_type(batch, jnp.int32)
    return words.reshape(len(words), words.size // len(words))


def decode_rows(rows: jax.Array, aval: Any) -> jax.Array:
    """Invert `encode_rows`. `aval` describes one batch element."""
    shape, word_dtype = _get_word_layout(aval)
    words = rows.reshape(len(rows), *shape)
    if word_dtype == "bool":
        return words != 0
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(lax.bitcast_convert_type(words, jnp.uint32), impl="threefry2x32")
    storage_dtype = aval.dtype if aval.dtype.itemsize >= 4 else NUMPY_TYPES[word_dtype]
    return lax.bitcast_convert_type(words, storage_dtype).astype(aval.dtype)
