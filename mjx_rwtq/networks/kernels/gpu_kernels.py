"""The GPU's `DeviceKernels` and its optimizer kernel. Under `vmap` each is still one launch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.compiler import cache, merge_batches
from mjx_rwtq.compiler.codegen import gpu
from mjx_rwtq.compiler.codegen.builder import ZERO, Index
from mjx_rwtq.compiler.schedule import ScheduledProgram, schedule_graph
from mjx_rwtq.compiler.tracing import trace_jaxpr
from mjx_rwtq.networks.kernels.base import Arrays, KernelSpec, Row, ceil_divide, transpose_rows
from mjx_rwtq.networks.kernels.gpu_block import Fragment, GpuLayout, ThreadBlock, WeightSteps
from mjx_rwtq.networks.kernels.gpu_builder import MmaTf32, SimtBuilder, SimtMatrix
from mjx_rwtq.runtime import hardware

MIN_ARCHITECTURE = 80  # The first with tensor cores for both TF32 and bfloat16.
MAX_BATCH_SIZE = 2**21  # Offsets within one member's matrices are 32-bit.
_MAX_TRACE_NODES = 100_000
_WARP_COUNT = 8  # Per block of the parameter-gradient and element-wise kernels.
_TILE_SIZE = 32  # Of a weight gradient. Each of a warp's eight groups holds four rows and four columns.
_UNROLL_STEPS = 4
_ELEMENTS_PER_THREAD = 4


def is_device_supported() -> bool:
    is_cuda = hardware.get_platform() == "cuda"
    return is_cuda and 10 * float(getattr(hardware.get_device(), "compute_capability", 0)) >= MIN_ARCHITECTURE


def run_forward(spec: KernelSpec, inputs: Arrays, params: Arrays) -> tuple[jax.Array, Any]:
    layout = GpuLayout(**dataclasses.asdict(spec))
    shapes = [layout.output_shape, *layout.activation_shapes, *layout.norm_scale_shapes]
    output, *residuals = _launch_pass("forward", layout, [*(x[None] for x in inputs), *params], shapes)
    return output, residuals


def run_backward(
    spec: KernelSpec, params: Arrays, residuals: Any, output_grad: jax.Array
) -> tuple[jax.Array, Arrays]:
    layout = GpuLayout(**dataclasses.asdict(spec))
    shapes = [*layout.delta_shapes, *layout.input_grad_shapes]
    deltas = _launch_pass("backward", layout, [output_grad, *params[::2], *residuals], shapes)
    input_grad = deltas.pop() if spec.input_grad_width else jnp.zeros((*output_grad.shape[:2], 0))
    if not spec.needs_param_grads:
        return input_grad, []
    arguments = [*residuals[: len(layout.activation_shapes)], *deltas]
    return input_grad, _launch_pass("of_parameters", layout, arguments, [x.shape[1:] for x in params])


def run_elementwise_step(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
    """Trace `step` on scalars, and apply it in place to every element of `state`."""
    program, captured = _trace_step(step, state, inputs)

    @merge_batches
    def launch(leaves: Arrays, captured: Arrays) -> Arrays:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves[: len(program.outputs)]]
        # Every block reads the integer scalars, so they cannot be updated in place.
        aliases = {k: k for k, result in enumerate(results) if result.dtype == jnp.float32}
        ir = _emit_elementwise(program, leaves, captured)
        return list(launch_kernel("advance", ir, leaves + captured, results, aliases))

    results = launch([leaf[None] for leaf in jax.tree.leaves((state, inputs))], captured)
    return jax.tree.unflatten(jax.tree.structure(state), [result[0] for result in results])


def _trace_step(step: Callable[..., Any], *arguments: Any) -> tuple[ScheduledProgram, Arrays]:
    """Return the program for one element, and the traced scalars that `step` closes over: its last inputs."""
    elements = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((), leaf.dtype), arguments)
    closed = jax.make_jaxpr(step)(*elements)
    captured = {k: x for k, x in enumerate(closed.consts) if isinstance(x, jax.core.Tracer)}
    if invalid := [x.aval for x in captured.values() if x.shape or x.dtype.itemsize != 4]:
        raise TypeError(f"a traced value that `step` closes over must be a 32-bit scalar, not {invalid[0]}")

    def evaluate(leaves: Arrays, captured: dict[int, jax.Array]) -> Arrays:
        constants = [captured.get(k, x) for k, x in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves)

    jaxpr = jax.jit(evaluate).trace(jax.tree.leaves(elements), captured).lojax.jaxpr
    return schedule_graph(*trace_jaxpr(jaxpr, _MAX_TRACE_NODES)), list(captured.values())


def _launch_pass(name: str, layout: GpuLayout, arguments: Arrays, shapes: list[Any]) -> Arrays:
    @merge_batches
    def launch(*arguments: jax.Array) -> Arrays:
        size = len(arguments[-1])
        merged = dataclasses.replace(layout, ensemble_size=size, vmap_size=size // layout.ensemble_size)
        results = [jax.ShapeDtypeStruct((size, *shape), jnp.float32) for shape in shapes]
        return list(launch_kernel(name, PASS_EMITTERS[name](merged), arguments, results, {}))

    return launch(*arguments)


def launch_kernel(
    label: str, ir: SimtBuilder, arguments: Sequence[jax.Array], results: list[Any], aliases: dict[int, int]
) -> Sequence[jax.Array]:
    """Compile and launch `ir`. `aliases` maps an argument's index to that of its in-place result."""
    architecture = f"sm_{MIN_ARCHITECTURE}"
    name, code = cache.compile_with_cache(
        f"dense_{label}",
        f"{architecture} {ir.render_kernel()}",
        lambda name: gpu.compile_ptx(ir.render_kernel(name), architecture),
    )
    return gpu.launch_ptx(name, code, arguments, results, ir.block_count, ir.thread_count, aliases)


def _emit_forward(layout: GpuLayout) -> SimtBuilder:
    """Emit the kernel from the inputs and parameters to the output, activations and norm scales."""
    block = ThreadBlock(layout)
    ir, vmap_index = block.ir, block.member // (layout.ensemble_size // layout.vmap_size)
    inputs = ir.add_inputs(vmap_index, [(layout.batch_size, width) for width in layout.input_widths])
    params = ir.add_inputs(block.member, layout.param_shapes)
    output, *activations = ir.add_outputs(block.member, [layout.output_shape, *layout.activation_shapes])
    norm_scales = ir.add_outputs(block.member, layout.norm_scale_shapes)

    values = block.load_fragment(inputs)
    for k, (fan_in, fan_out) in enumerate(layout.weight_shapes):
        weights, bias = block.load_weights(params[2 * k]), block.load_bias(params[2 * k + 1])
        if k:
            values = _normalize_rows(block, values, fan_in, norm_scales[k - 1] if norm_scales else None)
        if activations:
            block.store_packed(activations[k], values)
        if k:
            values = [ir.apply_relu(row) for row in values]
        mma = block.format if k < len(layout.layer_widths) - 1 else MmaTf32(ir)
        values = block.emit_matmul(mma, values, weights, bias, fan_out)
    block.store_fragment(output, values)
    return ir


def _normalize_rows(block: ThreadBlock, x: Fragment, width: int, saved_scales: SimtMatrix | None) -> Fragment:
    """Apply RMSNorm, if enabled. This always includes a barrier."""
    ir, epsilon = block.ir, block.layout.norm_epsilon
    if epsilon is None:
        ir.emit_barrier()
        return x
    scales = [ir.compute_norm_scale(square, epsilon) for square in block.compute_mean_products(x, x, width)]
    if saved_scales:  # All threads that share a row write the same value.
        for row, scale in zip(block.rows, scales, strict=True):
            saved_scales.store(row, ir.zero_index, [scale])
    return list(map(ir.scale_row, x, scales))


def _emit_backward(layout: GpuLayout) -> SimtBuilder:
    """Emit the kernel from the output gradient, weights and residuals to the deltas and input gradient."""
    block = ThreadBlock(layout)
    ir, member = block.ir, block.member
    output_grad, *matrices = ir.add_inputs(member, [layout.output_shape, *layout.weight_shapes])
    activations = ir.add_inputs(member, layout.activation_shapes)
    norm_scales = ir.add_inputs(member, layout.norm_scale_shapes)
    deltas = ir.add_outputs(member, layout.delta_shapes)
    input_grads = ir.add_outputs(member, layout.input_grad_shapes)
    widths = layout.input_grad_width, *layout.layer_widths[:-1]  # Of the gradient of each layer's input.

    def load_weights(layer: int) -> WeightSteps:
        return block.load_transposed_weights(matrices[layer], widths[layer]) if widths[layer] else iter(())

    grad, weights = block.load_fragment([output_grad]), load_weights(len(widths) - 1)
    for k in reversed(range(len(widths))):
        if deltas:
            block.store_packed(deltas[k], grad)
        if k:
            normalized = block.load_packed(activations[k])
            scales = [norm_scales[k - 1].load(row, ir.zero_index)[0] for row in block.rows if norm_scales]
            grad = block.emit_matmul(block.format, grad, weights, [], widths[k])
            weights = load_weights(k - 1)
            grad = _backprop_activation(block, grad, list(normalized), scales, widths[k])
    if input_grads:
        block.store_fragment(input_grads[0], block.emit_matmul(block.format, grad, weights, [], widths[0]))
    return ir


def _backprop_activation(
    block: ThreadBlock, grad: Fragment, normalized: Fragment, scales: Row, width: int
) -> Fragment:
    """Return the gradient before the norm and the ReLU. This always includes a barrier."""
    grad = [block.ir.backprop_relu(*rows) for rows in zip(normalized, grad, strict=True)]
    if not scales:
        block.ir.emit_barrier()
        return grad
    projections = block.compute_mean_products(grad, normalized, width)
    return list(map(block.ir.backprop_rms_norm, normalized, grad, scales, projections))


def _emit_param_grads(layout: GpuLayout) -> SimtBuilder:
    """Emit the kernel from the activations and deltas to the parameter gradients.

    A block computes one square tile of one layer. Its warps split the batch, and their partial sums are
    added in a fixed order, so that the result is deterministic.
    """
    grids = [(ceil_divide(n, _TILE_SIZE), ceil_divide(m, _TILE_SIZE)) for n, m in layout.weight_shapes]
    tile_count = sum(rows * columns for rows, columns in grids)
    ir = SimtBuilder(layout.ensemble_size * tile_count, _WARP_COUNT)
    mma, (member, tile) = layout.operand_format(ir), divmod(ir.block_id, tile_count)
    activations = ir.add_inputs(member, layout.activation_shapes)
    deltas = ir.add_inputs(member, layout.delta_shapes)
    param_grads = ir.add_outputs(member, layout.param_shapes)
    for k, (rows, columns) in enumerate(grids):
        with ir.guard_block(tile.check_range(rows * columns)):
            top, left = (i * _TILE_SIZE for i in divmod(tile.clamp_to_range(rows * columns), columns))
            sums = _accumulate_warp_tile(mma, activations[k], deltas[k], top, left, has_relu=k > 0)
            _reduce_warp_tiles(ir, sums, param_grads[2 * k : 2 * k + 2], top, left)
        tile += -rows * columns
    return ir


def _accumulate_warp_tile(
    mma: MmaTf32, inputs: SimtMatrix, deltas: SimtMatrix, top: Index, left: Index, has_relu: bool
) -> list[Row]:
    """Return a thread's eight columns of four weight rows, and of the bias, whose input is a row of ones."""
    ir = mma.ir
    ones = [mma.pack_values([ir.format_constant(1)] * mma.values_per_word) * 2] * 2
    step_count = ceil_divide(inputs.rows, 8 * _WARP_COUNT)
    unroll = min(step_count, _UNROLL_STEPS)
    accumulators = [[ir.create_variable(ZERO) for _ in range(8)] for _ in range(6)]

    def load_operand(matrix: SimtMatrix, row: Index, start: Index) -> list[Row]:
        return transpose_rows(matrix.load(row + k, start + ir.group_id * 4, 4) for k in (0, 4))

    for i in ir.loop_range(ceil_divide(step_count, unroll)):
        rows = [((i * unroll + k) * _WARP_COUNT + ir.warp_id) * 8 + ir.lane_in_group for k in range(unroll)]
        loaded = [(row, load_operand(inputs, row, top), load_operand(deltas, row, left)) for row in rows]
        sums = [[ir.read(address) for address in addresses] for addresses in accumulators]
        for row, x, delta in loaded:
            if has_relu:
                x = [[mma.apply_packed_relu(word) for word in words] for words in x]
            in_bounds = row.check_range(inputs.rows)
            delta = [[ir.select_if_all(in_bounds, word) for word in words] for words in delta]
            sums = mma.multiply_add(sums, x + ones, delta)
        for addresses, values in zip(accumulators, sums, strict=True):
            for address, value in zip(addresses, values, strict=True):
                ir.write(address, value)
    return [[ir.read(address) for address in addresses] for addresses in accumulators[:5]]


def _reduce_warp_tiles(
    ir: SimtBuilder, sums: list[Row], grads: list[SimtMatrix], top: Index, left: Index
) -> None:
    """Sum the warps' tiles through shared memory, into `grads`: the weight's and the bias's."""
    height, bias_row = _TILE_SIZE + 1, ir.zero_index + _TILE_SIZE
    partials = ir.allocate_shared("shares", _WARP_COUNT * height, _TILE_SIZE + 4)
    for tile_row, words in zip([*(ir.group_id * 4 + k for k in range(4)), bias_row], sums, strict=True):
        partials.store(ir.warp_id * height + tile_row, ir.lane_in_group * 8, words)
    ir.emit_barrier()

    row, vector_index = divmod(ir.thread_id, _TILE_SIZE // 4)
    for grad, tile_row in zip(grads, (row, bias_row), strict=True):
        by_warp = [partials.load(tile_row + k * height, vector_index * 4, 4) for k in range(_WARP_COUNT)]
        totals = [ir.emit_add(*words) for words in zip(*by_warp, strict=True)]
        grad.store(top + row, left + vector_index * 4, totals)


# The keys are part of the kernels' names in profiles.
PASS_EMITTERS = {"forward": _emit_forward, "backward": _emit_backward, "of_parameters": _emit_param_grads}


def _emit_elementwise(program: ScheduledProgram, leaves: Arrays, captured: Arrays) -> SimtBuilder:
    """Emit a kernel that maps `program` over one element of each leaf, and updates the first leaves.

    The leaves have a leading `vmap` axis. A block handles the leaves of one size, and reads the integer
    leaves and the `captured` scalars. One of those has a value for each equal part of the `vmap` axis.
    """
    vmap_size, block_size = len(leaves[0]), _WARP_COUNT * gpu.WARP_SIZE * _ELEMENTS_PER_THREAD
    sizes = [leaf.size // vmap_size for leaf in leaves]
    block_counts = {size: ceil_divide(size, block_size) for size in sizes[: len(program.outputs)]}
    ir = SimtBuilder(vmap_size * sum(block_counts.values()), _WARP_COUNT)
    ir.add_body(program)
    vmap_index, block = divmod(ir.block_id, sum(block_counts.values()))
    arguments = [ir.add_buffer("", vmap_index, 1, size) for size in sizes]  # They may alias the results.
    scalars = [ir.add_buffer("", vmap_index // (vmap_size // x.size), 1, 1) for x in captured]
    results = [ir.add_buffer("", vmap_index, 1, size) for size in sizes[: len(program.outputs)]]
    for size, block_count in block_counts.items():
        with ir.guard_block(block.check_range(block_count)):
            start = block.clamp_to_range(block_count) * block_size + ir.thread_id * _ELEMENTS_PER_THREAD
            inputs = [
                argument.load(ir.zero_index, start, _ELEMENTS_PER_THREAD)
                if argument.columns == size or jnp.issubdtype(leaf.dtype, jnp.integer)
                else ["undef"] * _ELEMENTS_PER_THREAD
                for argument, leaf in zip(arguments, leaves, strict=True)
            ]
            shared = [scalar.load(ir.zero_index, ir.zero_index)[0] for scalar in scalars]
            outputs = [_call_body(ir, words + shared, len(results)) for words in transpose_rows(inputs)]
            for result, *words in zip(results, *outputs, strict=True):
                if result.columns == size:
                    result.store(ir.zero_index, start, words)
        block += -block_count
    return ir


def _call_body(ir: SimtBuilder, inputs: Row, output_count: int) -> Row:
    source, target = (ir.create_variable("undef", f"[{n} x float]") for n in (len(inputs), output_count))
    for k, word in enumerate(inputs):
        ir.write(ir.assign(f"getelementptr float, ptr {source}, i32 {k}"), word)
    ir.emit(f"call void @body(ptr {source}, ptr null, ptr {target})")
    return [ir.read(ir.assign(f"getelementptr float, ptr {target}, i32 {k}")) for k in range(output_count)]
