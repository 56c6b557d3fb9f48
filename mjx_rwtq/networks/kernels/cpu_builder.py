"""Emits SIMD LLVM IR for loops over matrices of 32-bit words, and for matrix multiplication."""

from collections.abc import Iterator
from dataclasses import dataclass

from mjx_rwtq.compiler.codegen.builder import ZERO, Index
from mjx_rwtq.networks.kernels.base import MlpBuilder, OperandFormat, Row, ceil_divide

# By lane count: the width of a tile of accumulators and its size, both in vectors. It stays in registers.
_TILE_SIZES = {16: (4, 16), 8: (3, 12)}

Offset = Index | int


class SimdBuilder(MlpBuilder):
    """Builds `@part`, the function that the compiler's XLA handler calls for each work item."""

    def __init__(self, lane_count: int) -> None:
        super().__init__(lane_count)
        self.work_item = Index(self, "%part")
        self._scratch_words: dict[str, int] = {}

    def render_kernel(self) -> str:
        scratch = [f"%{name} = alloca float, i64 {n}, align 64" for name, n in self._scratch_words.items()]
        return self.define("void @part(ptr %arguments, ptr %results, i64 %part)", *scratch)

    def loop_chunks(self, length: int, chunk_size: int) -> Iterator[tuple[Offset, int]]:
        """Yield (start, size) in a run-time loop over the full chunks, and then for the remainder."""
        for index in self.loop_range(length // chunk_size):
            yield index * chunk_size, chunk_size
        if remainder := length % chunk_size:
            yield length - remainder, remainder

    def count_vectors(self, word_count: int) -> int:
        return ceil_divide(word_count, self.lanes)

    def view_buffer(self, table: str, position: int, index: Offset, rows: int, columns: int) -> "SimdMatrix":
        """Return matrix `index` of the buffer at `position` in `table`, which is "arguments" or "results"."""
        address = self.assign(f"call ptr @word(ptr %{table}, i64 {position}, i64 {index * (rows * columns)})")
        return SimdMatrix(self, address, columns, columns)

    def allocate_scratch(self, name: str, rows: int, columns: int) -> "SimdMatrix":
        """Return a matrix on the stack, padded to whole square tiles. Matrices of the same `name` alias."""
        vector_count = self.count_vectors(columns)
        stride = (vector_count | 1) * self.lanes  # An odd stride spreads a column over all cache sets.
        word_count = self.count_vectors(rows) * self.lanes * stride
        self._scratch_words[name] = max(self._scratch_words.get(name, 0), word_count)
        return SimdMatrix(self, f"%{name}", vector_count * self.lanes, stride)

    def shuffle_vectors(self, first: str, second: str, order: list[int], llvm_type: str = "") -> str:
        llvm_type, indices = llvm_type or self.type, ", ".join(f"i32 {k}" for k in order)
        mask = f"<{len(order)} x i32> <{indices}>"
        return self.assign(f"shufflevector {llvm_type} {first}, {llvm_type} {second}, {mask}")

    def compute_dot(self, left: Row, right: Row) -> str:
        """Return the dot product of two rows, broadcast to every lane."""
        total = self.emit_mul(left[0], right[0])
        for a, b in zip(left[1:], right[1:], strict=True):
            total = self.emit_add(total, self.emit_mul(a, b))
        total = self.call("reassoc float", "vector.reduce.fadd", "float -0.0", f"{self.type} {total}")
        return self.assign(self.splat(total))

    def transpose_tile(self, tile: Row) -> Row:
        """Transpose a square tile that has one vector for each row."""
        half = self.lanes // 2
        interleave = [k + offset for k in range(half) for offset in (0, self.lanes)]
        orders = interleave, [k + half for k in interleave]
        for _ in range(half.bit_length()):
            pairs = zip(tile[:half], tile[half:], strict=True)
            tile = [self.shuffle_vectors(a, b, order) for a, b in pairs for order in orders]
        return tile


@dataclass(frozen=True)
class SimdMatrix:
    """A row-major matrix. Beyond its columns, loads give zeros and stores are masked."""

    ir: SimdBuilder
    address: str
    columns: int
    stride: int

    def get_address(self, row: Offset, column: Offset = 0) -> str:
        return self.ir.assign(f"getelementptr float, ptr {self.address}, i64 {row * self.stride + column}")

    def load(self, row: Offset, vector_index: int) -> str:
        ir, address = self.ir, self.get_address(row, vector_index * self.ir.lanes)
        if mask := self._get_mask(vector_index):
            return ir.call(ir.type, "masked.load", f"ptr {address}", mask, f"{ir.type} {ZERO}")
        return ir.read(address)

    def store(self, row: Offset, vector_index: int, value: str) -> None:
        ir, address = self.ir, self.get_address(row, vector_index * self.ir.lanes)
        if mask := self._get_mask(vector_index):
            ir.call_void("masked.store", f"{ir.type} {value}", f"ptr {address}", mask)
        else:
            ir.write(address, value)

    def __getitem__(self, row: Offset) -> Row:
        return [self.load(row, vector_index) for vector_index in range(self.ir.count_vectors(self.columns))]

    def __setitem__(self, row: Offset, values: Row) -> None:
        for vector_index, value in enumerate(values):
            self.store(row, vector_index, value)

    def _get_mask(self, vector_index: int) -> str | None:
        lanes = self.ir.lanes
        if (remaining := self.columns - vector_index * lanes) >= lanes:
            return None
        return f"{self.ir.mask} <{', '.join(f'i1 {int(k < remaining)}' for k in range(lanes))}>"


class SimdFloat32(OperandFormat[SimdBuilder]):
    """Packs the operands of a matrix multiplication, and multiplies them."""

    def pack_columns(self, row: Row) -> Row:
        """Pack adjacent columns of one row into words."""
        return row

    def pack_rows(self, rows: list[Row]) -> Row:
        """Pack `values_per_word` rows into one row of words."""
        return rows[0]

    def multiply_add(self, accumulator: str, a: str, b: str) -> str:
        return self.ir.emit_add(accumulator, self.ir.emit_mul(a, b))

    def pack_matrix(self, name: str, source: SimdMatrix, rows: int) -> SimdMatrix:
        """Copy `source` into the scratch matrix `name`, with `pack_rows`."""
        packed = self.ir.allocate_scratch(name, self.count_words(rows), source.columns)
        for start, count in self.ir.loop_chunks(rows, self.values_per_word):
            group = [source[start + k] for k in range(count)]
            padding = [[ZERO] * len(group[0])] * (self.values_per_word - count)
            packed[start // self.values_per_word] = self.pack_rows(group + padding)
        return packed

    def pack_transposed(self, name: str, source: SimdMatrix, rows: int) -> SimdMatrix:
        """Return the equivalent of `pack_matrix` for the transpose of `source`."""
        ir, lanes, packing = self.ir, self.ir.lanes, self.values_per_word
        vector_count = ir.count_vectors(self.count_words(source.columns))
        packed = ir.allocate_scratch(name, vector_count * lanes, rows)
        for start, count in ir.loop_chunks(rows, lanes):
            for index in range(vector_count):
                span = range(index * packing, min((index + 1) * packing, ir.count_vectors(source.columns)))
                tile = [self.pack_columns([source.load(start + k, v) for v in span])[0] for k in range(count)]
                for k, column in enumerate(ir.transpose_tile(tile + [ZERO] * (lanes - count))):
                    ir.write(packed.get_address(index * lanes + k, start), column)
        return packed

    def emit_matmul(
        self,
        result: SimdMatrix,
        rows: int,
        left: SimdMatrix,
        right: SimdMatrix,
        inner_size: int,
        bias: SimdMatrix | None = None,
        transpose: bool = False,
    ) -> None:
        """Emit `result = left @ right + bias`. `transpose` applies to `left`."""
        ir, vector_count = self.ir, self.ir.count_vectors(result.columns)
        tile_width, tile_size = _TILE_SIZES[ir.lanes]
        for panel_start in range(0, vector_count, tile_width):
            panel = range(panel_start, min(panel_start + tile_width, vector_count))
            # More than eight rows would run out of registers for their addresses.
            for start, count in ir.loop_chunks(rows, min(tile_size // len(panel), 8)):
                initial = [bias.load(0, v) if bias else ZERO for v in panel]
                tile = [[ir.create_variable(value) for value in initial] for _ in range(count)]
                for k in ir.loop_range(self.count_words(inner_size)):
                    right_vectors = [right.load(k, v) for v in panel]
                    for row, accumulators in enumerate(tile):
                        position = (k, start + row) if transpose else (start + row, k)
                        word = ir.assign(ir.splat(ir.read(left.get_address(*position), "float")))
                        for accumulator, vector in zip(accumulators, right_vectors, strict=True):
                            ir.write(accumulator, self.multiply_add(ir.read(accumulator), word, vector))
                for row, accumulators in enumerate(tile):
                    for v, accumulator in zip(panel, accumulators, strict=True):
                        result.store(start + row, v, ir.read(accumulator))


class SimdBfloat16(SimdFloat32):
    """Uses AVX-512 BF16, whose instructions do twice the FLOPs of the float32 ones."""

    values_per_word = 2
    _BF16 = "<32 x bfloat>"

    def pack_columns(self, row: Row) -> Row:
        pairs = zip(row[::2], [*row[1::2], ZERO], strict=False)
        return [self._cast_to_floats(self._round_pair(*pair)) for pair in pairs]

    def pack_rows(self, rows: list[Row]) -> Row:
        interleave = [k + offset for k in range(16) for offset in (0, 16)]
        rounded = [self._round_pair(*pair) for pair in zip(*rows, strict=True)]
        return [self._cast_to_floats(self.ir.shuffle_vectors(x, x, interleave, self._BF16)) for x in rounded]

    def multiply_add(self, accumulator: str, a: str, b: str) -> str:
        ir = self.ir
        operands = [f"{self._BF16} {ir.bitcast(x, ir.type, self._BF16)}" for x in (b, a)]
        return ir.call(ir.type, "x86.avx512bf16.dpbf16ps.512", f"{ir.type} {accumulator}", *operands)

    def _round_pair(self, low: str, high: str) -> str:
        operands = f"{self.ir.type} {high}", f"{self.ir.type} {low}"
        return self.ir.call(self._BF16, "x86.avx512bf16.cvtne2ps2bf16.512", *operands)

    def _cast_to_floats(self, value: str) -> str:
        return self.ir.bitcast(value, self._BF16, self.ir.type)
