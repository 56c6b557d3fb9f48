"""The CPU's `DeviceKernels`, on XLA's thread pool. A work item is one ensemble member on one batch block."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.compiler import cache
from mjx_rwtq.compiler.codegen import cpu
from mjx_rwtq.compiler.codegen.builder import ZERO, Index
from mjx_rwtq.networks.kernels.base import Arrays, KernelSpec, MatrixShapes, Row, ceil_divide, sum_partials
from mjx_rwtq.networks.kernels.cpu_amx import AmxBfloat16, request_permission
from mjx_rwtq.networks.kernels.cpu_builder import SimdBfloat16, SimdBuilder, SimdFloat32, SimdMatrix

_MAX_STACK_WORDS = 400_000  # A thread's stack may be only 2 MB.
_MIN_BLOCK_ROWS, _TARGET_BLOCK_COUNT = 64, 4

_get_target = functools.cache(cpu.CpuTarget)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuLayout(KernelSpec):
    """A spec and the division of its batch into blocks. The generated code depends on nothing else."""

    lane_count: int
    uses_amx: bool
    block_count: int
    block_rows: int  # Even, since bfloat16 packs rows in pairs.

    @property
    def residual_shapes(self) -> MatrixShapes:
        """Per work item and hidden layer: the ReLU's inputs, packed by rows, and a vector of norm scales."""
        if not self.has_backward_pass:
            return []
        rows, lanes = self.block_rows // (2 if self.is_bfloat16 else 1), self.lane_count
        return [(rows, (ceil_divide(width, lanes) + 1) * lanes) for width in self.widths[1:-1]]

    @property
    def forward_shapes(self) -> MatrixShapes:
        """Per work item: the output and the residuals."""
        return [(self.block_rows, self.widths[-1]), *self.residual_shapes]

    @property
    def grad_shapes(self) -> MatrixShapes:
        """Per work item: the input gradient, and the partial sums of the parameter gradients."""
        param_shapes = self.param_shapes if self.needs_param_grads else []
        return [(self.block_rows, self.input_grad_width), *param_shapes]


class _PassEmitter:
    """Emits a kernel whose first arguments are the input, and each layer's weight and bias."""

    def __init__(self, layout: CpuLayout) -> None:
        self.layout, self.ir = layout, (ir := SimdBuilder(layout.lane_count))
        self.format = (
            AmxBfloat16 if layout.uses_amx else SimdBfloat16 if layout.is_bfloat16 else SimdFloat32
        )(ir)
        member, block = divmod(ir.work_item, layout.block_count)
        self.input = ir.view_buffer("arguments", 0, block, layout.block_rows, layout.widths[0])
        params = list(enumerate(layout.param_shapes, start=1))
        self.weights = [ir.view_buffer("arguments", k, member, *shape) for k, shape in params[::2]]
        self.biases = [ir.view_buffer("arguments", k, member, *shape) for k, shape in params[1::2]]

    def view_item_buffers(self, table: str, start: int, shapes: MatrixShapes) -> list[SimdMatrix]:
        """Return this work item's matrix in each of the consecutive buffers from `start`."""
        return [self.ir.view_buffer(table, k, self.ir.work_item, *s) for k, s in enumerate(shapes, start)]

    def compute_mean_product(self, left: Row, right: Row, width: int) -> str:
        return self.ir.emit_mul(self.ir.compute_dot(left, right), self.ir.format_constant(1 / width))


class _ForwardEmitter(_PassEmitter):
    """The kernel's results are `forward_shapes`."""

    def emit_kernel(self) -> str:
        layout, ir, source, last = self.layout, self.ir, self.input, len(self.layout.layer_widths) - 1
        output, *residuals = self.view_item_buffers("results", 0, layout.forward_shapes)
        for k, (fan_in, fan_out) in enumerate(layout.weight_shapes):
            rows = self._loop_layer_inputs(k, source, residuals[k - 1] if k and residuals else None)
            if k == last and fan_out == 1:  # A matrix multiplication would use only one lane.
                weight = SimdMatrix(ir, self.weights[k].address, fan_in, fan_in)[0]
                (bias,) = self.biases[k][0]
                for index, row in rows:
                    output[index] = [ir.emit_add(ir.compute_dot(row, weight), bias)]
                break
            operand_format = SimdFloat32(ir) if k == last else self.format
            left = ir.allocate_scratch("left", layout.block_rows, operand_format.count_words(fan_in))
            for index, row in rows:
                left[index] = operand_format.pack_columns(row)
            source = output if k == last else ir.allocate_scratch("sums", layout.block_rows, fan_out)
            right = operand_format.pack_matrix("right", self.weights[k], fan_in)
            operand_format.emit_matmul(source, layout.block_rows, left, right, fan_in, self.biases[k])
        return ir.render_kernel()

    def _loop_layer_inputs(
        self, layer: int, source: SimdMatrix, residual: SimdMatrix | None
    ) -> Iterator[tuple[Index, Row]]:
        """Yield (index, row) of `source` in a run-time loop, with the norm and ReLU applied after layer 0."""
        packing = self.format.values_per_word
        for group in self.ir.loop_range(self.layout.block_rows // packing):
            indices = [group * packing + i for i in range(packing)]
            rows = [source[index] for index in indices]
            if layer:
                rows = [self._normalize_row(row, self.layout.widths[layer]) for row in rows]
                if residual:
                    residual[group] = self.format.pack_rows(rows)
                rows = [self.ir.apply_relu(row[:-1]) for row in rows]
            yield from zip(indices, rows, strict=True)

    def _normalize_row(self, row: Row, width: int) -> Row:
        """Apply RMSNorm, if enabled, and append its scale."""
        ir, epsilon = self.ir, self.layout.norm_epsilon
        if epsilon is None:
            return [*row, ZERO]
        scale = ir.compute_norm_scale(self.compute_mean_product(row, row, width), epsilon)
        return [*ir.scale_row(row, scale), scale]


class _BackwardEmitter(_PassEmitter):
    """The kernel also takes the output gradient and the residuals. Its results are `grad_shapes`."""

    def emit_kernel(self) -> str:
        layout, ir, rows = self.layout, self.ir, self.layout.block_rows
        start = 1 + len(layout.param_shapes)
        grad, *residuals = self.view_item_buffers("arguments", start, layout.forward_shapes)
        input_grad, *param_grads = self.view_item_buffers("results", 0, layout.grad_shapes)
        for k, (fan_in, fan_out) in reversed(list(enumerate(layout.weight_shapes))):
            residual = residuals[k] if k < len(residuals) else None
            bias_grad = param_grads[2 * k + 1] if param_grads else None
            column_packed, row_packed = self._pack_preactivation_grad(grad, residual, fan_out, bias_grad)
            if param_grads:
                if k:
                    inputs = self._restore_activations(residuals[k - 1], fan_in)
                else:
                    inputs = self.format.pack_matrix("left", self.input, rows)
                self.format.emit_matmul(param_grads[2 * k], fan_in, inputs, row_packed, rows, transpose=True)
            if width := fan_in if k else layout.input_grad_width:
                last_rows = SimdMatrix(ir, self.weights[k].get_address(fan_in - width), fan_out, fan_out)
                right = self.format.pack_transposed("right", last_rows, width)
                grad = ir.allocate_scratch("sums", rows, fan_in) if k else input_grad
                self.format.emit_matmul(grad, rows, column_packed, right, fan_out)
        return ir.render_kernel()

    def _pack_preactivation_grad(
        self, grad: SimdMatrix, residual: SimdMatrix | None, width: int, bias_grad: SimdMatrix | None
    ) -> tuple[SimdMatrix, SimdMatrix]:
        """Return the gradient before a layer's norm and ReLU, packed by columns and by rows."""
        ir, row_count, packing = self.ir, self.layout.block_rows, self.format.values_per_word
        column_packed = ir.allocate_scratch("along", row_count, self.format.count_words(width))
        row_packed = ir.allocate_scratch("across", row_count // packing, width)
        column_sums = [ir.create_variable(ZERO) for _ in range(ir.count_vectors(width))]
        for group in ir.loop_range(row_count // packing):
            rows = [grad[group * packing + i] for i in range(packing)]
            if residual:
                pairs = zip(rows, self.format.unpack_rows(residual[group]), strict=True)
                rows = [self._backprop_activation(*pair, width) for pair in pairs]
            for i, row in enumerate(rows):
                column_packed[group * packing + i] = self.format.pack_columns(row)
                for accumulator, vector in zip(column_sums, row, strict=True):
                    ir.write(accumulator, ir.emit_add(ir.read(accumulator), vector))
            if bias_grad:
                row_packed[group] = self.format.pack_rows(rows)
        if bias_grad:
            bias_grad[0] = [ir.read(accumulator) for accumulator in column_sums]
        return column_packed, row_packed

    def _backprop_activation(self, grad: Row, residual: Row, width: int) -> Row:
        *normalized, scale = residual
        grad = self.ir.backprop_relu(normalized, grad)
        if self.layout.norm_epsilon is None:
            return grad
        projection = self.compute_mean_product(grad, normalized, width)
        return self.ir.backprop_rms_norm(normalized, grad, scale, projection)

    def _restore_activations(self, residual: SimdMatrix, width: int) -> SimdMatrix:
        group_count = self.layout.block_rows // self.format.values_per_word
        activations = self.ir.allocate_scratch("left", group_count, width)
        for group in self.ir.loop_range(group_count):
            rows = self.format.unpack_rows(residual[group][:-1])
            activations[group] = self.format.pack_rows([self.ir.apply_relu(row) for row in rows])
        return activations


_Emitter = Callable[[CpuLayout], _ForwardEmitter | _BackwardEmitter]


def run_forward(spec: KernelSpec, inputs: Arrays, params: Arrays) -> tuple[jax.Array, Any]:
    layout = _make_layout(spec)
    padded_input = _pad_batch(layout, jnp.hstack(inputs))
    output, *hidden = _launch_pass(_ForwardEmitter, layout, layout.forward_shapes, [padded_input, *params])
    return _unpad_batch(layout, output), (padded_input, hidden)


def run_backward(
    spec: KernelSpec, params: Arrays, residuals: Any, output_grad: jax.Array
) -> tuple[jax.Array, Arrays]:
    layout, (padded_input, hidden) = _make_layout(spec), residuals
    arguments = [padded_input, *params, _pad_batch(layout, output_grad), *hidden]
    input_grad, *partial_grads = _launch_pass(_BackwardEmitter, layout, layout.grad_shapes, arguments)
    return _unpad_batch(layout, input_grad), [
        sum_partials(partials.reshape(layout.ensemble_size, layout.block_count, *param.shape[1:]), axis=1)
        for partials, param in zip(partial_grads, params, strict=False)
    ]


def resolve_precision(spec: KernelSpec) -> KernelSpec:
    """Fall back to float32 unless the CPU has AVX-512 BF16."""
    return spec if _get_target().features.get("avx512bf16") else dataclasses.replace(spec, is_bfloat16=False)


def _make_layout(spec: KernelSpec) -> CpuLayout:
    target, max_width, batch_size = _get_target(), max(spec.widths), spec.batch_size
    spec = resolve_precision(spec)
    uses_amx = spec.is_bfloat16 and bool(target.features.get("amx-bf16")) and request_permission()
    # The backward pass's stack holds one layer's weights and four matrices of a block's rows.
    max_rows = (_MAX_STACK_WORDS - max(n * m for n, m in spec.weight_shapes)) // (4 * max_width)
    # Blocks run in parallel, but each adds partial gradients to sum. Their count must not depend on the
    # number of cores, or the summation order would.
    target_rows = max(ceil_divide(batch_size, _TARGET_BLOCK_COUNT), _MIN_BLOCK_ROWS * (1 + uses_amx))
    block_count = ceil_divide(batch_size, min(max_rows, target_rows, 256 if max_width < 256 else 128))
    block_rows = 2 * ceil_divide(batch_size, 2 * block_count)
    fields = dataclasses.asdict(spec)
    return CpuLayout(
        **fields,
        lane_count=target.group_size,
        uses_amx=uses_amx,
        block_count=block_count,
        block_rows=block_rows,
    )


def _pad_batch(layout: CpuLayout, x: jax.Array) -> jax.Array:
    padding = layout.block_count * layout.block_rows - layout.batch_size
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, padding), (0, 0)])


def _unpad_batch(layout: CpuLayout, blocks: jax.Array) -> jax.Array:
    shape = layout.ensemble_size, layout.block_count * layout.block_rows, blocks.shape[-1]
    return blocks.reshape(shape)[:, : layout.batch_size]


def _launch_pass(emitter: _Emitter, layout: CpuLayout, shapes: MatrixShapes, arguments: Arrays) -> Arrays:
    item_count = layout.ensemble_size * layout.block_count
    results = [jax.ShapeDtypeStruct((item_count, *shape), jnp.float32) for shape in shapes]
    return _compile_pass(emitter, dataclasses.replace(layout, ensemble_size=0))(results, *arguments)


@functools.cache
def _compile_pass(emitter: _Emitter, layout: CpuLayout) -> Callable[..., Any]:
    target, source = _get_target(), emitter(layout).emit_kernel()
    cache_key = f"{target.identity} {cpu.HANDLER_SOURCE} {source}"
    assemble = functools.partial(target.assemble, source=source, optimize=True)
    return target.load(*cache.compile_with_cache("dense", cache_key, assemble))
