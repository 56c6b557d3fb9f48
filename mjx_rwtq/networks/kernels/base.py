"""What the CPU and GPU kernels share: the problem specification, their interface and common IR."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from mjx_rwtq.compiler.codegen.builder import ZERO, LlvmBuilder

Arrays = list[jax.Array]
MatrixShapes = list[tuple[int, int]]
Row = list[str]  # Names of IR values. Their LLVM type is float, even if they hold packed bfloat16 pairs.


@dataclass(frozen=True)
class KernelSpec:
    """An ensemble of MLPs, its batch size, and the gradients to compute."""

    input_widths: tuple[int, ...]  # Of the arrays that are concatenated to form the input.
    layer_widths: tuple[int, ...]
    norm_epsilon: float | None  # None disables RMSNorm.
    is_bfloat16: bool
    ensemble_size: int
    batch_size: int
    needs_param_grads: bool = False
    input_grad_width: int = 0  # The number of trailing input columns whose gradient is needed.

    @property
    def widths(self) -> tuple[int, ...]:
        return sum(self.input_widths), *self.layer_widths

    @property
    def weight_shapes(self) -> MatrixShapes:
        return list(itertools.pairwise(self.widths))

    @property
    def param_shapes(self) -> MatrixShapes:
        """For one ensemble member: each layer's weight, followed by its bias as a row."""
        return [shape for weight in self.weight_shapes for shape in (weight, (1, weight[1]))]

    @property
    def has_backward_pass(self) -> bool:
        return self.needs_param_grads or self.input_grad_width > 0


class DeviceKernels(Hashable, Protocol):
    """One device's kernels. Inputs are [batch, width]; all other arrays have a leading ensemble axis."""

    def run_forward(self, spec: KernelSpec, inputs: Arrays, params: Arrays) -> tuple[jax.Array, Any]:
        """Return the output, and the residuals for `run_backward`."""

    def run_backward(
        self, spec: KernelSpec, params: Arrays, residuals: Any, output_grad: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """Return the input gradient, and the parameter gradients if `spec.needs_param_grads`."""


class MlpBuilder(LlvmBuilder):
    """Emits the element-wise parts of an MLP, which are the same for SIMD vectors and GPU threads."""

    def apply_relu(self, row: Row) -> Row:
        return self.backprop_relu(row, row)

    def backprop_relu(self, inputs: Row, grad: Row) -> Row:
        """Return `grad` where `inputs` is positive or NaN, so that NaN propagates, and zero elsewhere."""
        masks = (self.assign(f"fcmp ugt {self.type} {x}, {ZERO}") for x in inputs)
        return [self.select(mask, g, ZERO) for mask, g in zip(masks, grad, strict=True)]

    def compute_rsqrt(self, value: str) -> str:
        root = self.call(self.type, "sqrt", f"{self.type} {value}")
        return self.emit_arithmetic("fdiv", self.format_constant(1), root)

    def compute_norm_scale(self, mean_square: str, epsilon: float) -> str:
        return self.compute_rsqrt(self.emit_add(mean_square, self.format_constant(epsilon)))

    def scale_row(self, row: Row, scale: str) -> Row:
        return [self.emit_mul(value, scale) for value in row]

    def backprop_rms_norm(self, normalized: Row, grad: Row, scale: str, projection: str) -> Row:
        """Emit `scale * (grad - normalized * projection)`; `projection` is `mean(grad * normalized)`."""
        terms = ((g, self.emit_mul(y, projection)) for y, g in zip(normalized, grad, strict=True))
        return [self.emit_mul(scale, self.emit_arithmetic("fsub", *pair)) for pair in terms]


class OperandFormat[Builder: MlpBuilder]:
    """The format of a matrix multiplication's operands. Accumulators and results are always float32.

    A word holds one float32, or two bfloat16 values that are adjacent along the contraction axis.
    """

    values_per_word = 1

    def __init__(self, ir: Builder) -> None:
        self.ir = ir

    def count_words(self, value_count: int) -> int:
        return ceil_divide(value_count, self.values_per_word)

    def unpack_rows(self, packed: Row) -> list[Row]:
        """Return the `values_per_word` rows that a row of words holds."""
        return [packed] if self.values_per_word == 1 else transpose_rows(map(self._split_word, packed))

    def _split_word(self, word: str) -> Row:
        ir, int_type = self.ir, self.ir.widen("i32")
        bits = f"{int_type} {ir.bitcast(word, ir.type, int_type)}"
        low = ir.assign(f"shl {bits}, {ir.format_constant(16, 'i32')}")
        high = ir.assign(f"and {bits}, {ir.format_constant(-(2**16), 'i32')}")
        return [ir.bitcast(half, int_type, ir.type) for half in (low, high)]


def transpose_rows(rows: Iterable[Row]) -> list[Row]:
    return [list(column) for column in zip(*rows, strict=True)]


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def sum_partials(partials: jax.Array, axis: int) -> jax.Array:
    """Sum over `axis`, unrolled if short: XLA fuses additions into their consumer, but not a reduction."""
    if partials.shape[axis] > 8:
        return partials.sum(axis)
    return functools.reduce(jnp.add, jnp.unstack(partials, axis=axis))
