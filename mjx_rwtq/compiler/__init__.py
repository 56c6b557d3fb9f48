"""A small compiler from JAX functions to single CPU or GPU kernels, independent of physics and learning.

jaxpr --tracing--> scalar graph (`ir`) --schedule--> program --codegen--> machine code or PTX
"""

from mjx_rwtq.compiler import threefry
from mjx_rwtq.compiler.errors import UnsupportedError
from mjx_rwtq.compiler.kernel import Kernel, merge_batches
from mjx_rwtq.compiler.packing import RowSource, get_row, pack, tabulate
from mjx_rwtq.compiler.tracing import EXACT_SCOPE

__all__ = [
    "EXACT_SCOPE",
    "Kernel",
    "RowSource",
    "UnsupportedError",
    "get_row",
    "merge_batches",
    "pack",
    "tabulate",
]

threefry.register_cpu_lowering()
