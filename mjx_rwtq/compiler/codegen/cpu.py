"""The CPU target: one SIMD lane per batch element, called through XLA's FFI on XLA's thread pool."""

import ctypes
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from mjx_rwtq.compiler.codegen.llvm_ir import render_body
from mjx_rwtq.compiler.schedule import ScheduledProgram

HANDLER_SOURCE = resources.files(__package__).joinpath("xla_handler.ll").read_text()
_PART_TEMPLATE = """
define internal void @part(ptr %arguments, ptr %results, i64 %part) {{
entry:
  %buffer = call %Buffer @buffer(ptr %results, i64 0)
  %dims = extractvalue %Buffer %buffer, 5
  %groups.at = getelementptr i64, ptr %dims, i64 1
  %groups = load i64, ptr %groups.at
  %first = mul i64 %part, %groups
  %end = add i64 %first, %groups
  br label %run
run:
  %group = phi i64 [%first, %entry], [%next, %run]
  %in.offset = mul i64 %group, {inputs}
  %out.offset = mul i64 %group, {outputs}
  %in = call ptr @word(ptr %arguments, i64 0, i64 %in.offset)
  %out = call ptr @word(ptr %results, i64 0, i64 %out.offset)
  %tables = call ptr @word(ptr %arguments, i64 1, i64 0)
  call void @body(ptr %in, ptr %tables, ptr %out)
  %next = add i64 %group, 1
  %is.left = icmp slt i64 %next, %end
  br i1 %is.left, label %run, label %done
done:
  ret void
}}
"""

_engines: dict[str, Any] = {}  # XLA never unregisters a handler, so its code must stay loaded.
_registration_lock = threading.Lock()  # XLA rejects a second handler with the same name.


class CpuTarget:
    """Runs a batch in groups of `group_size` lanes. `single_threaded` avoids waking worker threads."""

    def __init__(self, single_threaded: bool = False) -> None:
        self._single_threaded = single_threaded
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.features = llvm.get_host_cpu_features()
        self._cpu_name = llvm.get_host_cpu_name()
        self.group_size = 16 if self.features.get("avx512f") else 8
        self.identity = f"{llvm.get_process_triple()} {self._cpu_name} {self.features.flatten()}"

    def _create_machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self._cpu_name, self.features.flatten(), opt=1, jit=True)

    def compile_program(self, name: str, program: ScheduledProgram) -> bytes:
        """Return object code for `(inputs, tables)`. Inputs and outputs are (parts, groups, words, lanes)."""
        lanes = self.group_size
        part = _PART_TEMPLATE.format(inputs=len(program.inputs) * lanes, outputs=len(program.outputs) * lanes)
        return self.assemble(name, f"{render_body(program, lanes)}\n{part}")

    def assemble(self, name: str, source: str, optimize: bool = False) -> bytes:
        """Return object code for LLVM IR `source`, which defines the `@part` that `xla_handler.ll` calls.

        Optimization promotes variables to registers and hoists invariants, but is slow for large kernels.
        """
        machine, module = self._create_machine(), llvm.parse_assembly(f"{HANDLER_SOURCE}\n{source}")
        module.get_function("handler").name = name
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if optimize:
            passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
            passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)

    def launch(self, name: str, code: bytes, rows: jax.Array, tables: np.ndarray, width: int) -> jax.Array:
        """Map words of shape (batch_size, n), in full groups, to words of shape (batch_size, width)."""
        groups = rows.reshape(-1, self.group_size, rows.shape[1]).swapaxes(1, 2)
        parts = (1, len(groups)) if self._single_threaded else (len(groups), 1)
        result = jax.ShapeDtypeStruct((*parts, width, self.group_size), jnp.int32)
        return self.load(name, code)(result, groups, tables).swapaxes(2, 3).reshape(-1, width)

    def load(self, name: str, code: bytes) -> Callable[..., Any]:
        """Register `code` as the FFI target `name`, and return a function `(result_shapes, *arguments)`."""
        with _registration_lock:
            if name not in _engines:
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._create_machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                handler = ctypes.c_void_p(engine.get_function_address(name))
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _engines[name] = engine
        return lambda shapes, *arguments: jax.ffi.ffi_call(name, shapes, vmap_method="sequential")(*arguments)
