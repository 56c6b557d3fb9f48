"""The IR's scalar types. The first letter of a dtype is its kind, as in NumPy: f, i, u or b."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from mjx_rwtq.compiler.errors import make_feature_error

DType = str

NUMPY_TYPES: dict[DType, Any] = {
    **{"f32": np.float32, "f64": np.float64, "bool": np.bool_},
    **{"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64},
    **{"u8": np.uint8, "u16": np.uint16, "u32": np.uint32, "u64": np.uint64},
}
HALF_DTYPES = np.dtype(np.float16), np.dtype(jnp.bfloat16)  # Stored as f32; rounded after each operation.

_DTYPES_BY_JAX_NAME = {
    **{np.dtype(numpy_type).name: dtype for dtype, numpy_type in NUMPY_TYPES.items()},
    **{dtype.name: "f32" for dtype in HALF_DTYPES},
    "key<fry>": "u64",  # The two words of a Threefry key.
}


@functools.cache
def get_ir_dtype(jax_dtype: Any) -> DType:
    """Return the dtype that stores values of `jax_dtype`, or raise `UnsupportedError`."""
    if (name := str(jax_dtype)) in _DTYPES_BY_JAX_NAME:
        return _DTYPES_BY_JAX_NAME[name]
    raise make_feature_error("a PRNG other than Threefry" if name.startswith("key") else f"the dtype {name}")


def get_bit_width(dtype: DType) -> int:
    return 1 if dtype == "bool" else int(dtype[1:])


def replace_kind(dtype: DType, kind: str) -> DType:
    """Return the dtype of the same bit width whose kind is `kind`: "f", "i" or "u"."""
    return kind + dtype[1:]
