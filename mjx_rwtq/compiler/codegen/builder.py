"""A builder for the text of one LLVM IR function. The network kernels are written with it too."""

import functools
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

ZERO = "zeroinitializer"

Conditions = list[str]  # A conjunction of i1 values. Those that are statically true are omitted.


def format_literal(value: float, scalar_type: str) -> str:
    """Format a scalar constant. LLVM writes a float as the hexadecimal bits of the equal double."""
    if scalar_type == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return str(int(value)) if scalar_type.startswith("i") else "0x" + struct.pack(">d", value).hex()


def format_intrinsic_call(result_type: str, name: str, *typed_arguments: str) -> str:
    """Format a call of `llvm.<name>`. LLVM's parser declares the intrinsic and adds its type suffixes."""
    return f"call {result_type} @llvm.{name}({', '.join(typed_arguments)})"


@dataclass(frozen=True)
class Index:
    """A run-time integer in [0, max_value], plus a constant `offset`. Arithmetic on it emits instructions.

    The known range eliminates bounds checks, and the separate constant eliminates address arithmetic.
    """

    ir: "LlvmBuilder"
    name: str
    max_value: int = 2**31 - 1
    offset: int = 0

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return replace(self, offset=self.offset + other)
        name = self._emit("add nsw", self.name, other.name)
        return Index(self.ir, name, self.max_value + other.max_value, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> "Index":
        name = self._emit("mul nsw", self.name, factor)
        return Index(self.ir, name, self.max_value * factor, self.offset * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        return Index(self.ir, self._emit("udiv", self, divisor), (self.max_value + self.offset) // divisor)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        max_remainder = min(self.max_value + self.offset, divisor - 1)
        return self // divisor, Index(self.ir, self._emit("urem", self, divisor), max_remainder)

    def __str__(self) -> str:
        """Return the name of the whole value, which may emit the addition of `offset`."""
        return self._emit("add nsw", self.name, self.offset) if self.offset else self.name

    def check_range(self, end: int) -> Conditions:
        """Return the conditions for `0 <= self < end`."""
        return [] if self._is_in_range(end) else [self._emit("icmp ult", self, end)]

    def clamp_to_range(self, end: int) -> "Index":
        if self._is_in_range(end):
            return self
        ir, llvm_type = self.ir, self.ir.index_type
        return Index(ir, ir.call(llvm_type, "umin", f"{llvm_type} {self}", f"{llvm_type} {end - 1}"), end - 1)

    def _is_in_range(self, end: int) -> bool:
        return 0 <= self.offset < end - self.max_value

    def _emit(self, instruction: str, left: object, right: object) -> str:
        return self.ir.assign(f"{instruction} {self.ir.index_type} {left}, {right}")


class LlvmBuilder:
    """Values are passed by name. They are vectors of `lanes` floats, unless an `llvm_type` is given."""

    index_type = "i64"

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.type, self.mask = self.widen("float"), self.widen("i1")
        self.preamble: list[str] = []  # The global constants and functions that the function references.
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._name_ids = itertools.count()

    def define(self, signature: str, *prologue: str) -> str:
        """Return the text of the preamble and of the function."""
        body = [*prologue, *self._allocations, *self._lines, "ret void"]
        return "\n".join([*self.preamble, f"define {signature} {{", *body, "}"])

    def emit(self, *statements: str) -> None:
        self._lines += statements

    def assign(self, expression: str) -> str:
        """Assign `expression` to a new SSA value, and return its name."""
        name = f"%t{next(self._name_ids)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def call(self, result_type: str, name: str, *typed_arguments: str) -> str:
        return self.assign(format_intrinsic_call(result_type, name, *typed_arguments))

    def call_void(self, name: str, *typed_arguments: str) -> None:
        self.emit(format_intrinsic_call("void", name, *typed_arguments))

    def bitcast(self, value: str, source_type: str, target_type: str) -> str:
        return self.assign(f"bitcast {source_type} {value} to {target_type}")

    def widen(self, scalar_type: str) -> str:
        return f"<{self.lanes} x {scalar_type}>" if self.lanes > 1 else scalar_type

    def format_constant(self, value: float, scalar_type: str = "float") -> str:
        """Return a constant that has `value` in every lane."""
        literal = format_literal(value, scalar_type)
        return f"splat ({scalar_type} {literal})" if self.lanes > 1 else literal

    def splat(self, value: str, scalar_type: str = "float") -> str:
        """Return an expression that broadcasts the run-time scalar `value` to every lane."""
        vector_type = self.widen(scalar_type)
        first = self.assign(f"insertelement {vector_type} poison, {scalar_type} {value}, i32 0")
        return f"shufflevector {vector_type} {first}, {vector_type} poison, {self.widen('i32')} {ZERO}"

    def emit_arithmetic(self, instruction: str, first: str, *others: str) -> str:
        """Fold the operands from the left with a floating-point `instruction`."""
        for other in others:
            first = self.assign(f"{instruction} contract {self.type} {first}, {other}")
        return first

    emit_add = functools.partialmethod(emit_arithmetic, "fadd")
    emit_mul = functools.partialmethod(emit_arithmetic, "fmul")

    def select(self, condition: str, if_true: str, if_false: str, llvm_type: str = "") -> str:
        llvm_type = llvm_type or self.type
        return self.assign(f"select {self.mask} {condition}, {llvm_type} {if_true}, {llvm_type} {if_false}")

    def begin_block(self, label: str) -> None:
        """Begin a basic block that the current one falls through to."""
        self.emit(f"br label %{label}", f"{label}:")

    def branch(self, condition: str, true_label: str, false_label: str) -> None:
        self.emit(f"br i1 {condition}, label %{true_label}, label %{false_label}")

    def loop_range(self, count: int) -> Iterator[Index]:
        """Yield the index of a run-time loop, once. What the `for` body emits becomes the loop's body."""
        if not count:
            return
        llvm_type = self.index_type
        counter, label = self.create_variable("0", llvm_type), f"loop{next(self._name_ids)}"
        self.begin_block(label)
        index = self.read(counter, llvm_type)
        yield Index(self, index, count - 1)
        next_index = self.assign(f"add nsw {llvm_type} {index}, 1")
        self.write(counter, next_index, llvm_type)
        self.branch(self.assign(f"icmp ult {llvm_type} {next_index}, {count}"), label, f"{label}.done")
        self.emit(f"{label}.done:")

    def allocate(self, address: str, llvm_type: str) -> None:
        self._allocations.append(f"{address} = alloca {llvm_type}")

    def create_variable(self, initial: str, llvm_type: str = "") -> str:
        """Allocate a stack variable with the value `initial`, and return its address."""
        address = f"%m{next(self._name_ids)}"
        self.allocate(address, llvm_type or self.type)
        self.write(address, initial, llvm_type)
        return address

    def read(self, address: str, llvm_type: str = "") -> str:
        return self.assign(f"load {llvm_type or self.type}, ptr {address}, align 4")

    def write(self, address: str, value: str, llvm_type: str = "") -> None:
        self.emit(f"store {llvm_type or self.type} {value}, ptr {address}, align 4")
