"""Runs the IR of a GPU network kernel on the CPU. `emulated_gpu.ll` implements the NVVM intrinsics."""

import ctypes
import functools
import re
import threading
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np

_CONTEXT_BYTES, _STACK_BYTES, _GUARD_WORDS = 8192, 2**16, 2**14
_machine_lock = threading.Lock()


def _get_bfloat16_layout(group, lane_in_group):
    """Return the (row, column) of each of a lane's elements of A and of B, per the PTX ISA for m16n8k16."""
    a = [(group + 8 * (i in (2, 3, 6, 7)), 2 * lane_in_group + (i & 1) + 8 * (i >= 4)) for i in range(8)]
    return a, [(2 * lane_in_group + (i & 1) + 8 * (i >= 2), group) for i in range(4)]


def _get_tf32_layout(group, lane_in_group):
    """Return the fragment layouts for m16n8k8."""
    a = [(group + 8 * (i in (1, 3)), lane_in_group + 4 * (i >= 2)) for i in range(4)]
    return a, [(lane_in_group + 4 * i, group) for i in range(2)]


def _emit_mma(name, get_layout, values_per_word, kept_bits):
    """Return IR that emulates the `mma` instruction `name`, whose operands have `kept_bits` bits."""
    count, bits = 8 * values_per_word, 32 // values_per_word
    a, b = np.zeros((16, count), int), np.zeros((count, 8), int)
    for lane in range(32):
        for matrix, first, positions in zip((a, b), (0, 4), get_layout(*divmod(lane, 4)), strict=True):
            for i, position in enumerate(positions):  # Elements fill a register from its low bits.
                word = 6 * lane + first + i // values_per_word
                matrix[position] = 32 * word + bits * (values_per_word - 1 - i % values_per_word)
    # Accumulator i of a lane is at row `group + 8 * (i >= 2)` and column `2 * lane_in_group + (i & 1)`.
    offsets = np.array(
        [
            [a[lane // 4 + 8 * (i >= 2)], b[:, 2 * (lane % 4) + (i & 1)]]
            for lane in range(32)
            for i in range(4)
        ]
    )
    table_type, result_type = f"[4 x [2 x [{count} x i32]]]", "{ float, float, float, float }"
    parameters = [*(f"i32 %w{i}" for i in range(6)), *(f"float %c{i}" for i in range(4))]
    lines = [
        f"@{name} = constant [{offsets.size} x i32] [{', '.join(f'i32 {k}' for k in offsets.flat)}]",
        f"define {result_type} @gpu.mma.{name}({', '.join(parameters)}) {{",
        *(
            f"%o{i + 1} = insertvalue [6 x i32] {f'%o{i}' if i else 'undef'}, i32 %w{i}, {i}"
            for i in range(6)
        ),
        "%table = call ptr @exchange_words([6 x i32] %o6)",
        "%lane = call i32 @get_lane()",
    ]
    for i in range(4):
        lines += [
            f"%a{i} = getelementptr {table_type}, ptr @{name}, i32 %lane, i32 {i}, i32 0",
            f"%b{i} = getelementptr {table_type}, ptr @{name}, i32 %lane, i32 {i}, i32 1",
            f"%d{i} = call float @dot(ptr %table, ptr %a{i}, ptr %b{i}, i32 {count}, "
            f"i32 {-(2 ** (32 - kept_bits))}, float %c{i})",
            f"%r{i + 1} = insertvalue {result_type} {f'%r{i}' if i else 'undef'}, float %d{i}, {i}",
        ]
    return "\n".join([*lines, f"ret {result_type} %r4", "}"])


def _translate_for_cpu(source, argument_count):
    """Return bounds-checked CPU IR, and the sizes of the shared arrays, which become the last buffers."""
    shared = re.findall(r"^@(\w+) = .*\[(\d+) x float\].*$", source, re.M)
    source = re.sub(r"^(@|declare .*@llvm\.nvvm\.).*$", "", source, flags=re.M)
    for name, _ in shared:
        source = source.replace(f"@{name},", f"%{name},")
    (parameters,) = re.findall(r"@kernel\((.*)\) ", source)
    names = [*re.findall(r"%\w+", parameters), *(f"%{name}" for name, _ in shared)]
    prologue = [
        "define void @kernel() {",
        "%bounds = load ptr, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 5)",
        *(f"{name}.at = getelementptr [2 x i64], ptr %bounds, i32 {k}" for k, name in enumerate(names)),
        *(f"{name} = load ptr, ptr {name}.at" for name in names),
    ]
    source = re.sub(r"^define ptx_kernel.*$", "\n".join(prologue), source, flags=re.M)

    def add_check(access):
        before, size, pointer, after = access.groups()
        first_buffer = argument_count if before.startswith("store") else 0
        call = f"call ptr @check_access(ptr {pointer}, i64 {4 * int(size)}, i64 {first_buffer})"
        return f"{pointer}.checked = {call}\n{before}ptr {pointer}.checked{after}"

    source = re.sub(
        r"^((?:.* = load|store) <(\d) x .*)ptr addrspace\(\d\) (%\w+)(.*)$", add_check, source, flags=re.M
    )
    source = re.sub(r" addrspace\(\d\)", "", source).replace("@llvm.nvvm.", "@gpu.")
    source = source.replace("<2 x bfloat>", "i32")
    source = source.removesuffix("ret void\n}") + "call void @exit_thread()\nret void\n}"
    return source, [int(words) for _, words in shared]


@functools.cache
def _get_intrinsics():
    intrinsics = Path(__file__).with_suffix(".ll").read_text()
    bfloat16 = _emit_mma("m16n8k16.row.col.bf16", _get_bfloat16_layout, values_per_word=2, kept_bits=16)
    return "\n".join(
        [
            intrinsics,
            bfloat16,
            _emit_mma("m16n8k8.row.col.tf32", _get_tf32_layout, values_per_word=1, kept_bits=19),
        ]
    )


@functools.cache
def _compile_kernel(source, argument_count):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    source, shared = _translate_for_cpu(source, argument_count)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(f"{_get_intrinsics()}\n{source}"), machine)
    engine.finalize_object()
    return engine, shared


def _allocate_buffer(size):
    """Align as XLA does, and add guard regions so that an out-of-bounds access cannot hit another buffer."""
    memory = np.full(size + 2 * _GUARD_WORDS, np.nan, np.float32)
    return memory[_GUARD_WORDS - memory.ctypes.data % 16 // 4 :][:size]


def _execute_kernel(ir, results, aliases, *arguments):
    engine, shared = _compile_kernel(ir.render_kernel(), len(arguments))
    thread_count, libc = 32 * ir.warp_count, ctypes.CDLL(None)
    buffers = [_allocate_buffer(size) for size in (*(x.size for x in (*arguments, *results)), *shared)]
    for buffer, argument in zip(buffers, arguments, strict=False):
        buffer[:] = np.ravel(argument).view(np.float32)
    for argument, result in aliases.items():
        buffers[len(arguments) + result] = buffers[argument]
    bounds = np.array([(x.ctypes.data, x.ctypes.data + x.nbytes) for x in buffers], np.int64)
    contexts = np.zeros((thread_count + 1, _CONTEXT_BYTES // 8), np.int64)
    stacks = np.empty((thread_count, _STACK_BYTES), np.int8)
    pointers = [ctypes.c_void_p(context.ctypes.data) for context in contexts]
    machine = np.ctypeslib.as_array(
        (ctypes.c_int32 * 10).from_address(engine.get_global_value_address("machine"))
    )
    kernel = ctypes.c_void_p(engine.get_function_address("kernel"))
    with _machine_lock:
        machine[4:].view(np.int64)[:] = contexts.ctypes.data, bounds.ctypes.data, len(bounds)
        for block in range(ir.block_count):
            machine[:4] = block, 0, thread_count, 0
            for buffer in buffers[len(arguments) + len(results) :]:
                buffer[:] = np.nan
            for k in range(thread_count):
                libc.getcontext(pointers[k])
                # Sets uc_link and uc_stack.
                contexts[k, 1:5] = pointers[k + 1].value, stacks[k].ctypes.data, 0, _STACK_BYTES
                libc.makecontext(pointers[k], kernel, 0)
            libc.swapcontext(pointers[thread_count], pointers[0])
            assert machine[1] == thread_count, "the threads did not all reach the same barriers"
            assert not machine[3], f"block {block} made {machine[3]} invalid accesses"
    outputs = zip(buffers[len(arguments) :], results, strict=False)
    return [x.view(result.dtype).reshape(result.shape) for x, result in outputs]


def launch_kernel(label, ir, arguments, results, aliases):
    """Replace `gpu_kernels.launch_kernel`."""
    return jax.pure_callback(functools.partial(_execute_kernel, ir, results, aliases), results, *arguments)
