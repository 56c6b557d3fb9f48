"""The GPU kernels' data layout, and the thread block that takes some rows through one member's layers.

Activations stay in registers, and pass through shared memory only to enter the next matrix multiplication.
Weights go directly from global memory to the one thread that multiplies by them.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mjx_rwtq.compiler.codegen.builder import ZERO, Index
from mjx_rwtq.networks.kernels.base import KernelSpec, MatrixShapes, Row, ceil_divide, transpose_rows
from mjx_rwtq.networks.kernels.gpu_builder import MmaBfloat16, MmaTf32, SimtBuilder, SimtMatrix

Fragment = list[Row]  # One thread's part of a layer: a few adjacent columns of every eighth row.
WeightSteps = Iterator[list[Row]]  # For each contraction step, four values of each of the group's columns.

_MULTIPROCESSOR_COUNT = 132  # Of an H100.
_MAX_SHARED_WORDS = 12_288  # The limit for a kernel that does not request more from the driver.
_MAX_BLOCK_ROWS = 32
_CONTRACTION_STEP = 16
_PREFETCH_WORDS = 48  # Of weights, for each thread. A thread has 128 registers.


@dataclass(frozen=True, kw_only=True)
class GpuLayout(KernelSpec):
    """Everything that the generated code depends on. No per-member shape depends on `ensemble_size`."""

    vmap_size: int = 1  # The members form this many equal ensembles, each with a separate input.

    @property
    def operand_format(self) -> type[MmaTf32]:
        return MmaBfloat16 if self.is_bfloat16 else MmaTf32

    @property
    def warp_count(self) -> int:
        return 8 if max(self.widths) <= 256 else 16

    @property
    def block_rows(self) -> int:
        """Each block reads all of its member's weights, so small blocks help only an underutilized GPU."""
        is_idle = 2 * self.ensemble_size * self.padded_rows <= _MULTIPROCESSOR_COUNT * _MAX_BLOCK_ROWS
        fits = _MAX_BLOCK_ROWS * self.pad_width(max(self.widths)) < _MAX_SHARED_WORDS
        return _MAX_BLOCK_ROWS if fits and not is_idle else _MAX_BLOCK_ROWS // 2

    @property
    def padded_rows(self) -> int:
        return ceil_divide(self.batch_size, _MAX_BLOCK_ROWS) * _MAX_BLOCK_ROWS

    def count_group_columns(self, width: int) -> int:
        """Return the columns per group. The warps split a layer's columns, and each has eight groups."""
        return next(count for count in (1, 2, 4) if self.warp_count * 8 * count >= width)

    def pad_width(self, width: int) -> int:
        return self.warp_count * 8 * self.count_group_columns(width)

    def get_packed_shape(self, width: int) -> tuple[int, int]:
        """Return the shape of a full batch in which each word packs values of different rows."""
        return self.padded_rows // self.operand_format.values_per_word, self.pad_width(width)

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.batch_size, self.widths[-1]

    @property
    def activation_shapes(self) -> MatrixShapes:
        """Saved for the backward pass: the input, and each hidden layer before its ReLU."""
        return [self.get_packed_shape(width) for width in self.widths[:-1]] * self.has_backward_pass

    @property
    def norm_scale_shapes(self) -> MatrixShapes:
        is_saved = self.has_backward_pass and self.norm_epsilon is not None
        return [(self.padded_rows, 1)] * (len(self.layer_widths) - 1) * is_saved

    @property
    def delta_shapes(self) -> MatrixShapes:
        """A delta is the gradient of a layer's linear output. The parameter gradients follow from it."""
        return [self.get_packed_shape(width) for width in self.layer_widths] * self.needs_param_grads

    @property
    def input_grad_shapes(self) -> MatrixShapes:
        return [(self.batch_size, self.input_grad_width)] * (self.input_grad_width > 0)


class ThreadBlock:
    """Emits operations on `Fragment`s. `rows` are the indices in the batch of the thread's rows."""

    def __init__(self, layout: GpuLayout) -> None:
        blocks_per_member = layout.padded_rows // layout.block_rows
        self.ir = SimtBuilder(layout.ensemble_size * blocks_per_member, layout.warp_count)
        self.layout, self.format = layout, layout.operand_format(self.ir)
        self.member, self._batch_block = divmod(self.ir.block_id, blocks_per_member)
        self._local_rows = [self.ir.group_id + row for row in range(0, layout.block_rows, 8)]
        self.rows = self._get_rows(values_per_word=1)

    def load_fragment(self, matrices: Sequence[SimtMatrix]) -> Fragment:
        """Load from the column-wise concatenation of `matrices`, padded with zeros."""
        *offsets, width = itertools.accumulate((matrix.columns for matrix in matrices), initial=0)
        start, count = self._get_thread_columns(width)

        def load_element(row: Index, column: Index) -> str:
            word = ZERO
            for matrix, offset in zip(matrices, offsets, strict=True):
                position = row, column + -offset
                word = self.ir.select_if_all(matrix.check_bounds(*position), matrix.load(*position)[0], word)
            return word

        return [[load_element(row, start + k) for k in range(count)] for row in self.rows]

    def store_fragment(self, result: SimtMatrix, fragment: Fragment) -> None:
        start, _ = self._get_thread_columns(result.columns)
        for row, words in zip(self.rows, fragment, strict=True):
            result.store(row, start, words)

    def store_packed(self, packed: SimtMatrix, fragment: Fragment) -> None:
        (start, _), packing = self._get_thread_columns(packed.columns), self.format.values_per_word
        for k, row in enumerate(self._get_rows(packing)):
            columns = zip(*fragment[k * packing : (k + 1) * packing], strict=True)
            packed.store(row, start, self.format.pack_values([x for column in columns for x in column]))

    def load_packed(self, packed: SimtMatrix) -> Iterator[Row]:
        """Invert `store_packed`. The loads are issued now, and their first use is emitted on iteration."""
        rows = self._get_rows(self.format.values_per_word)
        loaded = [packed.load(row, *self._get_thread_columns(packed.columns)) for row in rows]
        return (row for words in loaded for row in self.format.unpack_rows(words))

    def load_bias(self, bias: SimtMatrix) -> Row:
        return bias.load(self.ir.zero_index, *self._get_thread_columns(bias.columns))

    def load_weights(self, matrix: SimtMatrix) -> WeightSteps:
        start, count = self._get_group_columns(matrix.columns)
        offsets = self._get_step_offsets(matrix.rows)
        steps = (transpose_rows(matrix.load(inner + k, start, count) for k in range(4)) for inner in offsets)
        return _prefetch_weights(steps, count)

    def load_transposed_weights(self, matrix: SimtMatrix, row_count: int) -> WeightSteps:
        """Load the transpose of the last `row_count` rows."""
        start, count = self._get_group_columns(row_count)
        rows = [start + (matrix.rows - row_count + k) for k in range(count)]
        offsets = self._get_step_offsets(matrix.columns)
        return _prefetch_weights(([matrix.load(row, inner, 4) for row in rows] for inner in offsets), count)

    def emit_matmul(
        self, mma: MmaTf32, left: Fragment, weights: WeightSteps, bias: Row, width: int
    ) -> Fragment:
        """Return `left @ weights + bias`, zero-padded beyond `width`. `left` must be zero-padded too.

        A barrier must separate any two calls, since they reuse one shared buffer.
        """
        ir, word_count = self.ir, len(left[0]) // mma.values_per_word
        padding = _CONTRACTION_STEP // mma.values_per_word  # Avoids bank conflicts between rows.
        shared = ir.allocate_shared("left", self.layout.block_rows, word_count * 4 * ir.warp_count + padding)
        for row, values in zip(self._local_rows, left, strict=True):
            shared.store(row, (ir.warp_id * 4 + ir.lane_in_group) * word_count, mma.pack_values(values))
        ir.emit_barrier()

        (start, count), size = self._get_thread_columns(width), 4 // mma.values_per_word
        sums = [bias or [ZERO] * count] * len(left)
        for step, columns in enumerate(weights):
            rows = [shared.load(row, (ir.lane_in_group + 4 * step) * size, size) for row in self._local_rows]
            sums = mma.multiply_add(sums, rows, [mma.pack_values(column) for column in columns])
        return [
            [ir.select_if_all((start + k).check_range(width), x) for k, x in enumerate(row)] for row in sums
        ]

    def compute_mean_products(self, left: Fragment, right: Fragment, width: int) -> Row:
        """Return the mean of `left * right` over each full row. This includes a barrier."""
        ir, rows = self.ir, self._local_rows
        warp_sums = ir.allocate_shared("of_warps", self.layout.block_rows, ir.warp_count)
        for row, a, b in zip(rows, left, right, strict=True):
            warp_sums.store(row, ir.warp_id, [ir.sum_over_group(ir.emit_add(*map(ir.emit_mul, a, b)))])
        ir.emit_barrier()
        sums = [ir.emit_add(*warp_sums.load(row, ir.zero_index, ir.warp_count)) for row in rows]
        return ir.scale_row(sums, ir.format_constant(1 / width))

    def _get_rows(self, values_per_word: int) -> list[Index]:
        row_count = self.layout.block_rows // values_per_word
        return [self._batch_block * row_count + row for row in self._local_rows[: row_count // 8]]

    def _get_thread_columns(self, width: int) -> tuple[Index, int]:
        """Return the start and count of the thread's columns in a layer of `width`."""
        count = 2 * self.layout.count_group_columns(width)
        return (self.ir.warp_id * 4 + self.ir.lane_in_group) * count, count

    def _get_group_columns(self, width: int) -> tuple[Index, int]:
        count = self.layout.count_group_columns(width)
        return (self.ir.warp_id * 8 + self.ir.group_id) * count, count

    def _get_step_offsets(self, inner_size: int) -> list[Index]:
        return [self.ir.lane_in_group * 4 + start for start in range(0, inner_size, _CONTRACTION_STEP)]


def _prefetch_weights(steps: WeightSteps, column_count: int) -> WeightSteps:
    """Issue the first loads now, and each later one several steps before its use, to hide their latency."""
    pending = collections.deque(itertools.islice(steps, _PREFETCH_WORDS // (4 * column_count)))

    def iterate_steps() -> WeightSteps:
        while pending:
            yield pending.popleft()
            pending.extend(itertools.islice(steps, 1))

    return iterate_steps()
