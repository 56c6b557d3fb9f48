"""Matrix multiplication on Intel's Advanced Matrix Extensions (AMX), from the operands of `SimdBfloat16`."""

import ctypes
import functools
import sys

from mjx_rwtq.compiler.codegen.builder import ZERO
from mjx_rwtq.networks.kernels.cpu_builder import Offset, SimdBfloat16, SimdFloat32, SimdMatrix

_TILE = 16  # A tile register has this many rows of this many words.
_BLOCK = (
    2 * _TILE
)  # Registers 0 to 3 accumulate 2 x 2 tiles, 4 and 5 hold left tiles, and 6 and 7 right ones.
# Palette 1, and 8 registers with rows of 64 bytes, 16 rows each.
_CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[_TILE] * 8, *[0] * 8])
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@functools.cache
def request_permission() -> bool:
    """Ask Linux to let this process use the tile registers. Without that, their first use is a SIGILL."""
    arguments = _ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0


class AmxBfloat16(SimdBfloat16):
    """`left` and `right` must be scratch matrices, whose padding makes whole tiles."""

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
        ir, word_count = self.ir, self.count_words(inner_size)
        if transpose:
            left = SimdFloat32(ir).pack_transposed("transposed", left, word_count)
        for index in ir.loop_range(-word_count % _TILE):  # The padding may hold another matrix's NaN.
            right[index + word_count] = [ZERO] * ir.count_vectors(right.columns)
        sums, vector_count = ir.allocate_scratch("tiles", _BLOCK, _BLOCK), ir.count_vectors(result.columns)
        configuration = ", ".join(f"i8 {byte}" for byte in _CONFIGURATION)
        ir.call_void("x86.ldtilecfg", f"ptr {ir.create_variable(f'[{configuration}]', '[64 x i8]')}")
        for start, count in ir.loop_chunks(rows, _BLOCK):
            for first_vector in range(0, vector_count, 2):
                panel = range(first_vector, min(first_vector + 2, vector_count))
                self._multiply_block(sums, left, right, start, ir.count_vectors(count), panel, word_count)
                offsets = [bias.load(0, vector) if bias else None for vector in panel]
                for row in ir.loop_range(count):
                    for column, (vector, offset) in enumerate(zip(panel, offsets, strict=True)):
                        total = sums.load(row, column)
                        result.store(row + start, vector, ir.emit_add(total, offset) if offset else total)
        ir.call_void("x86.tilerelease")

    def _multiply_block(
        self,
        sums: SimdMatrix,
        left: SimdMatrix,
        right: SimdMatrix,
        start: Offset,
        height: int,
        panel: range,
        word_count: int,
    ) -> None:
        """Write to `sums` the product of `height` tiles of rows from `start`, and the columns of `panel`."""
        ir, positions = self.ir, [(i, j) for i in range(height) for j in range(len(panel))]

        def transfer_tile(instruction: str, register: int, matrix: SimdMatrix, *position: Offset) -> None:
            address = matrix.get_address(*position)
            ir.call_void(f"x86.{instruction}", f"i8 {register}", f"ptr {address}", f"i64 {4 * matrix.stride}")

        for i, j in positions:
            ir.call_void("x86.tilezero", f"i8 {2 * i + j}")
        for index in ir.loop_range(ir.count_vectors(word_count)):
            for i in range(height):
                transfer_tile("tileloadd64", 4 + i, left, start + i * _TILE, index * _TILE)
            for j, vector in enumerate(panel):
                transfer_tile("tileloadd64", 6 + j, right, index * _TILE, vector * _TILE)
            for i, j in positions:
                ir.call_void("x86.tdpbf16ps", f"i8 {2 * i + j}", f"i8 {4 + i}", f"i8 {6 + j}")
        for i, j in positions:
            transfer_tile("tilestored64", 2 * i + j, sums, i * _TILE, j * _TILE)
