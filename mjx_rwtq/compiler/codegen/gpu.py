"""The NVIDIA target: one thread per batch element. It emits PTX, which the driver compiles on first use."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from mjx_rwtq.compiler.codegen.builder import Index, LlvmBuilder
from mjx_rwtq.compiler.codegen.llvm_ir import render_body
from mjx_rwtq.compiler.schedule import ScheduledProgram

WARP_SIZE = 32

_MAX_BLOCK_COUNT = 2**31 // WARP_SIZE  # A row's index is an i32.
_FLUSH_DENORMALS = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'
_MLIR_ESCAPES = {code: f"\\{code:02X}" for code in (*range(32), *b'"\\')}


class GpuBuilder(LlvmBuilder):
    """Builds a CUDA kernel as the code of one thread, in blocks of `warp_count` warps.

    At least `resident_blocks` must fit on a multiprocessor, which limits a thread's registers.
    """

    index_type = "i32"

    def __init__(self, block_count: int, warp_count: int, resident_blocks: int, attributes: str = "") -> None:
        super().__init__(1)
        self.block_count, self.warp_count, self.thread_count = block_count, warp_count, warp_count * WARP_SIZE
        self.block_id = Index(self, self.call("i32", "nvvm.read.ptx.sreg.ctaid.x"), block_count - 1)
        self.thread_id = Index(self, self.call("i32", "nvvm.read.ptx.sreg.tid.x"), self.thread_count - 1)
        self._launch_bounds = f'"nvvm.maxntid"="{self.thread_count}" "nvvm.minctasm"="{resident_blocks}"'
        self._attributes = attributes
        self._parameters: list[str] = []

    def add_parameter(self, llvm_type: str) -> str:
        """Append a parameter to the kernel, and return its name."""
        name = f"%buffer{len(self._parameters)}"
        self._parameters.append(f"{llvm_type} {name}")
        return name

    def add_body(self, program: ScheduledProgram) -> None:
        """Define `program` as `@body`, for the kernel to call."""
        attribute_group = f"attributes #0 = {{ alwaysinline {self._attributes} }}"
        self.preamble += render_body(program, lanes=1), attribute_group

    def render_kernel(self, name: str = "kernel") -> str:
        signature = f"ptx_kernel void @{name}({', '.join(self._parameters)})"
        return self.define(f"{signature} {self._launch_bounds} {self._attributes}")


class GpuTarget:
    """Runs a batch in blocks of one warp."""

    group_size = WARP_SIZE
    identity = "sm_75"  # The oldest architecture that CUDA 13 supports. Newer GPUs run the same PTX.

    def compile_program(self, name: str, program: ScheduledProgram) -> bytes:
        ir = GpuBuilder(_MAX_BLOCK_COUNT, warp_count=1, resident_blocks=1, attributes=_FLUSH_DENORMALS)
        ir.add_body(program)
        inputs, tables, outputs = (ir.add_parameter("ptr noalias") for _ in range(3))
        row = ir.block_id * WARP_SIZE + ir.thread_id
        source = ir.assign(f"getelementptr [{len(program.inputs)} x i32], ptr {inputs}, i32 {row}")
        target = ir.assign(f"getelementptr [{len(program.outputs)} x i32], ptr {outputs}, i32 {row}")
        ir.emit(f"call void @body(ptr {source}, ptr {tables}, ptr {target})")
        return compile_ptx(ir.render_kernel(name), self.identity)

    def launch(self, name: str, code: bytes, rows: jax.Array, tables: np.ndarray, width: int) -> jax.Array:
        """Map words of shape (batch_size, n), in full groups, to words of shape (batch_size, width)."""
        arguments, result = (rows, jnp.asarray(tables)), jax.ShapeDtypeStruct((len(rows), width), jnp.int32)
        return launch_ptx(name, code, arguments, [result], len(rows) // WARP_SIZE, WARP_SIZE)[0]


def compile_ptx(source: str, architecture: str) -> bytes:
    """Compile LLVM IR `source` to PTX that runs on `architecture`, such as "sm_75", and on newer GPUs."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # These forms are accurate to 2 ULP, like XLA's. The correctly rounded ones are subroutine calls.
    llvm.set_option("", "-nvptx-prec-divf32=1")
    llvm.set_option("", "-nvptx-prec-sqrtf32=0")
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(architecture, opt=1)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()  # Local memory is slow, and a thread has many registers.
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return machine.emit_assembly(module).encode()


def launch_ptx(
    name: str,
    code: bytes,
    arguments: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    threads: int,
    aliases: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Launch the kernel `name` in `code`, passing a pointer for each argument and then for each result.

    `aliases` maps the index of an argument to the index of the result that overwrites it.
    """
    outputs = list(range(len(arguments), len(arguments) + len(results)))
    # This custom call is a private XLA interface, so callers check JAX's version and run a self-test.
    config = (
        f'{{name="{name}",kernel_type="ptx",kernel_data="{code.decode().translate(_MLIR_ESCAPES)}",'
        f"grid_x={blocks},grid_y=1,grid_z=1,block_x={threads},block_y=1,block_z=1,"
        f"shared_mem_bytes=0,output_indices={outputs}}}"
    )
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx",
        results,
        custom_call_api_version=2,
        legacy_backend_config=config,
        input_output_aliases=dict(aliases or {}),
    )
    return call(*arguments)
