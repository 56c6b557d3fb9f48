"""Hashes what a jaxpr computes, independently of variable names, equation order and dead code.

The hashes are stored in runs, so every value that enters one is part of the run format.
"""

import enum
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mjx_rwtq.runtime.jaxprs import (
    CALL_PRIMITIVES,
    convert_to_numpy,
    get_called_jaxpr,
    get_open_jaxpr,
    interpret_jaxpr,
)
from mjx_rwtq.runtime.source_location import is_user_file

_INLINED_CALLS = (CALL_PRIMITIVES | {"remat"}) - {"eval_jaxpr"}  # Stored hashes depend on this exact set.
# These can preserve all values and their order. JAX versions differ mostly in where they insert them.
_NO_OPS = {"broadcast_in_dim", "convert_element_type", "copy", "device_put", "reshape", "squeeze", "stage"}
_HINTS = {"precision", "preferred_element_type", "unique_indices", "indices_are_sorted", "linear", "unroll"}
_SCALAR_TYPES = (int, float, str, np.generic, np.dtype, enum.Enum)
_JAX_DIRECTORY = str(Path(jax.__file__).parent)


def hash_values(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class JaxprHasher:
    """Identifies each value by a hash of the primitive and the operands that produce it."""

    def __init__(self) -> None:
        self.user_constant_hashes: set[str] = set()  # Of the rounded constants that user code uses directly.
        self.has_callback = False
        self._constants: dict[str, np.ndarray] = {}

    def hash_outputs(self, jaxpr: Any, input_hashes: Sequence[str]) -> list[str]:
        """Return one hash for each output of an open or closed `jaxpr`."""

        def apply_equation(equation: Any, operands: list[str]) -> list[str]:
            output_hashes = self._hash_equation(equation, operands)
            constants = [self._constants[key] for key in operands if key in self._constants]
            if constants and _is_called_by_user_code(equation):
                self.user_constant_hashes.update(map(_hash_rounded_constant, constants))
            return output_hashes

        return interpret_jaxpr(jaxpr, input_hashes, apply_equation, self._hash_constant)

    def _hash_equation(self, equation: Any, operands: list[str]) -> list[str]:
        primitive = equation.primitive.name
        output_types = [(v.aval.shape, str(v.aval.dtype)) for v in equation.outvars]
        if primitive in _INLINED_CALLS:
            return self.hash_outputs(get_called_jaxpr(equation), operands)
        if _is_no_op(equation) or not output_types:
            return operands[: len(output_types)]
        shapes = [v.aval.shape for v in equation.invars]
        if primitive in ("slice", "unstack"):
            return [hash_values(operands, shapes[0], bounds) for bounds in _get_slice_bounds(equation)]
        self.has_callback |= primitive in ("pure_callback", "io_callback")
        normalized = {
            name: self._normalize_param(value)
            for name, value in sorted(equation.params.items())
            if name not in _HINTS and not (name == "num_streams" and value == 1)
        }
        # A disabled parameter may not exist in another JAX version.
        params = [(name, value) for name, value in normalized.items() if value]
        # An elementwise primitive has no parameters, and its scalar operands may or may not be broadcast.
        shapes = [None if not params and shape in ((), output_types[0][0]) else shape for shape in shapes]
        equation_hash = hash_values(primitive, operands, shapes, params, output_types)
        return [f"{equation_hash}.{index}" for index in range(len(output_types))]

    def _normalize_param(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self.hash_outputs(value, [str(k) for k in range(len(get_open_jaxpr(value).invars))])
        if type(value).__name__ == "PRNGImpl":  # Keep the fields of all JAX versions, which include its name.
            value = value[:7]
        if isinstance(value, tuple | list):
            return [self._normalize_param(item) for item in value]
        return str(value) if isinstance(value, _SCALAR_TYPES) and value is not False else None

    def _hash_constant(self, value: Any, aval: Any) -> str:
        with jax.ensure_compile_time_eval():
            array = convert_to_numpy(value, aval.dtype)
        constant_hash = hash_values(str(array.dtype), hashlib.sha256(array.tobytes()).digest())
        self._constants[constant_hash] = array
        return constant_hash


def _is_no_op(equation: Any) -> bool:
    primitive = equation.primitive.name
    is_transpose = primitive == "reshape" and equation.params["dimensions"]
    if primitive not in _NO_OPS or len(equation.invars) != 1 or is_transpose:
        return False
    operand, output = equation.invars[0].aval, equation.outvars[0].aval
    return operand.size in (1, output.size) and operand.dtype == output.dtype


def _get_slice_bounds(equation: Any) -> list[list[tuple[int, int, int]]]:
    """Return (start, stop, step) per output and axis. JAX versions unpack arrays by `slice` or `unstack`."""
    params, shape = equation.params, equation.invars[0].aval.shape
    if "axis" in params:
        return [
            [(row, row + 1, 1) if axis == params["axis"] else (0, size, 1) for axis, size in enumerate(shape)]
            for row in range(len(equation.outvars))
        ]
    bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape)
    return [[(int(start), int(stop), int(step)) for start, stop, step in zip(*bounds, strict=True)]]


def _hash_rounded_constant(constant: np.ndarray) -> str:
    """Round to five significant digits first, because MuJoCo versions round model values differently."""
    bits = constant.astype(np.float32).ravel().view(np.uint32)
    return hashlib.sha256(((bits + 32) >> 6).tobytes()).hexdigest()


def _is_called_by_user_code(equation: Any) -> bool:
    traceback = equation.source_info.traceback
    files = (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))
    return is_user_file(next((file for file in files if not file.startswith(_JAX_DIRECTORY)), ""))
