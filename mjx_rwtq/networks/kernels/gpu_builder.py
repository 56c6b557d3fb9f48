"""Emits LLVM IR for one CUDA thread: accesses to matrices of 32-bit words, and tensor-core instructions.

A group is PTX's set of four consecutive lanes, which together hold one row or column of an `mma` operand.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from mjx_rwtq.compiler.codegen.builder import ZERO, Conditions, Index
from mjx_rwtq.compiler.codegen.gpu import WARP_SIZE, GpuBuilder
from mjx_rwtq.networks.kernels.base import MlpBuilder, OperandFormat, Row

_GLOBAL_POINTER, _SHARED_POINTER = "ptr addrspace(1)", "ptr addrspace(3)"
_MMA_RESULT = "{ float, float, float, float }"


class SimtBuilder(MlpBuilder, GpuBuilder):
    """Builds a CUDA kernel, whose parameters are the buffers in the order of the `add_buffer` calls."""

    def __init__(self, block_count: int, warp_count: int) -> None:
        # Two blocks of eight warps share a multiprocessor, so that each hides the other's latency.
        super().__init__(block_count, warp_count, resident_blocks=16 // warp_count)
        self.zero_index = Index(self, "0", 0)
        self.warp_id, lane = divmod(self.thread_id, WARP_SIZE)
        self.group_id, self.lane_in_group = divmod(lane, 4)  # PTX's groupID and threadID_in_group.
        self._shared_words: dict[str, int] = {}

    def render_kernel(self, name: str = "kernel") -> str:
        shared = [
            f"@{array} = internal addrspace(3) global [{word_count} x float] undef, align 16"
            for array, word_count in self._shared_words.items()
        ]
        return "\n".join([*shared, super().render_kernel(name)])

    def add_buffer(self, attributes: str, index: Index, rows: int, columns: int) -> "SimtMatrix":
        """Add a parameter of shape [*, rows, columns] with LLVM `attributes`, and return matrix `index`."""
        pointer = f"{_GLOBAL_POINTER} " + self.add_parameter(f"{_GLOBAL_POINTER} {attributes}")
        address = self.assign(f"getelementptr [{rows * columns} x float], {pointer}, i32 {index}")
        return SimtMatrix(self, _GLOBAL_POINTER, address, rows, columns)

    def add_inputs(self, index: Index, shapes: list[tuple[int, int]]) -> list["SimtMatrix"]:
        return [self.add_buffer("noalias readonly", index, *shape) for shape in shapes]

    def add_outputs(self, index: Index, shapes: list[tuple[int, int]]) -> list["SimtMatrix"]:
        return [self.add_buffer("noalias", index, *shape) for shape in shapes]

    def allocate_shared(self, name: str, rows: int, columns: int) -> "SimtMatrix":
        """Return a matrix in shared memory. Matrices of the same `name` alias."""
        self._shared_words[name] = max(self._shared_words.get(name, 0), rows * columns)
        return SimtMatrix(self, _SHARED_POINTER, f"@{name}", rows, columns)

    @contextlib.contextmanager
    def guard_block(self, conditions: Conditions) -> Iterator[None]:
        """Execute the code that is emitted inside only if all `conditions` hold."""
        label = f"when{next(self._name_ids)}"
        if conditions:
            self.branch(self._and_conditions(conditions), label, f"{label}.done")
            self.emit(f"{label}:")
        yield
        if conditions:
            self.begin_block(f"{label}.done")

    def select_if_all(self, conditions: Conditions, value: str, otherwise: str = ZERO) -> str:
        return self.select(self._and_conditions(conditions), value, otherwise) if conditions else value

    def compute_rsqrt(self, value: str) -> str:
        return self.call("float", "nvvm.rsqrt.approx.f", f"float {value}")

    def sum_over_group(self, value: str) -> str:
        for distance in 1, 2:
            arguments = "i32 -1", f"float {value}", f"i32 {distance}", "i32 31"
            value = self.emit_add(value, self.call("float", "nvvm.shfl.sync.bfly.f32", *arguments))
        return value

    def emit_barrier(self) -> None:
        self.call_void("nvvm.barrier0")

    def _and_conditions(self, conditions: Conditions) -> str:
        first, *others = conditions
        return self.assign(f"and i1 {first}, {self._and_conditions(others)}") if others else first


@dataclass(frozen=True)
class SimtMatrix:
    """A row-major matrix. Out of bounds, loads are clamped to valid addresses and stores are skipped.

    An access to several words must start at a multiple of their count, so that it can be vectorized.
    """

    ir: SimtBuilder
    pointer_type: str
    address: str
    rows: int
    columns: int

    def load(self, row: Index, column: Index, count: int = 1) -> Row:
        ir, size, words = self.ir, math.gcd(count, self.columns, 4), []
        for k in range(0, count, size):
            position = row.clamp_to_range(self.rows), (column + k).clamp_to_range(self.columns - size + 1)
            vector = ir.assign(f"load <{size} x float>, {self._get_pointer(*position)}, align {4 * size}")
            words += [ir.assign(f"extractelement <{size} x float> {vector}, i32 {i}") for i in range(size)]
        return words

    def store(self, row: Index, column: Index, words: Row) -> None:
        ir, size = self.ir, math.gcd(len(words), self.columns, 4)
        for k in range(0, len(words), size):
            with ir.guard_block(self.check_bounds(row, column + k)):
                vector, pointer = "poison", self._get_pointer(row, column + k)
                for i, word in enumerate(words[k : k + size]):
                    vector = ir.assign(f"insertelement <{size} x float> {vector}, float {word}, i32 {i}")
                ir.emit(f"store <{size} x float> {vector}, {pointer}, align {4 * size}")

    def check_bounds(self, row: Index, column: Index) -> Conditions:
        return row.check_range(self.rows) + column.check_range(self.columns)

    def _get_pointer(self, row: Index, column: Index) -> str:
        index, address = row * self.columns + column, self.address
        for term in index.name, index.offset:
            address = self.ir.assign(f"getelementptr float, {self.pointer_type} {address}, i32 {term}")
        return f"{self.pointer_type} {address}"


class MmaTf32(OperandFormat[SimtBuilder]):
    """Multiplies with the `mma` instruction. TF32 is also JAX's default for float32 on these GPUs.

    Measured in words, both this format and its subclass multiply 16 x 8 by 8 x 8.
    """

    _INSTRUCTION = "m16n8k8.row.col.tf32"

    def pack_values(self, values: Row) -> Row:
        return [self._pack_word(*group) for group in itertools.batched(values, self.values_per_word)]

    def apply_packed_relu(self, word: str) -> str:
        return self.ir.apply_relu([word])[0]

    def multiply_add(self, sums: list[Row], left: list[Row], right: list[Row]) -> list[Row]:
        """Return `sums` plus the product of the warp's `left` rows and `right` columns.

        A group splits a row or column among its four lanes, in any way that is the same for all operands.
        A thread accumulates its own group's rows, for the columns of groups `2 * lane_in_group` and the next.
        So if adjacent groups hold adjacent columns, a thread's accumulators are adjacent too.
        """
        ir, sums, column_count = self.ir, [list(row) for row in sums], len(right)
        for k in range(0, len(left[0]), 2):
            for i in range(0, len(left), 2):
                for j, column in enumerate(right):
                    words = left[i][k], left[i + 1][k], left[i][k + 1], left[i + 1][k + 1], *column[k : k + 2]
                    positions = (i, j), (i, column_count + j), (i + 1, j), (i + 1, column_count + j)
                    operands = ["i32 " + ir.bitcast(word, "float", "i32") for word in words]
                    operands += [f"float {sums[r][c]}" for r, c in positions]
                    result = ir.call(_MMA_RESULT, f"nvvm.mma.{self._INSTRUCTION}", *operands)
                    for n, (r, c) in enumerate(positions):
                        sums[r][c] = ir.assign(f"extractvalue {_MMA_RESULT} {result}, {n}")
        return sums

    def _pack_word(self, *values: str) -> str:
        return self.ir.bitcast(self.ir.call("i32", "nvvm.f2tf32.rna", f"float {values[0]}"), "i32", "float")


class MmaBfloat16(MmaTf32):
    values_per_word = 2
    _INSTRUCTION = "m16n8k16.row.col.bf16"
    _BF16X2 = "<2 x bfloat>"

    def apply_packed_relu(self, word: str) -> str:
        operands = [f"{self._BF16X2} {x}" for x in (self.ir.bitcast(word, "float", self._BF16X2), ZERO)]
        maximum = self.ir.call(self._BF16X2, "nvvm.fmax.nan.bf16x2", *operands)
        return self.ir.bitcast(maximum, self._BF16X2, "float")

    def _pack_word(self, *values: str) -> str:
        low, high = values
        pair = self.ir.call(self._BF16X2, "nvvm.ff2bf16x2.rn", f"float {high}", f"float {low}")
        return self.ir.bitcast(pair, self._BF16X2, "float")
