"""Renders a program as one LLVM function, `@body(ptr in, ptr tables, ptr out)`, on vectors of `lanes` values.

Inputs and outputs are 32-bit words, and word `k` of a lane is at offset `k * lanes` from its first word.
A loop runs until its condition is false in every lane; lanes that finish early keep their results.
A branch runs if its guard is true in any lane, and passes values to later branches through memory.
Arrays and buffers hold one vector per element. Constant arrays and tables hold one scalar per element.
"""

from mjx_rwtq.compiler.codegen.builder import ZERO, LlvmBuilder, format_intrinsic_call, format_literal
from mjx_rwtq.compiler.dtypes import NUMPY_TYPES, DType, get_bit_width
from mjx_rwtq.compiler.ir import TOP_SCOPE, Node
from mjx_rwtq.compiler.schedule import ScheduledProgram

_FLOAT_TYPES = {"f32": "float", "f64": "double"}
_SCALAR_TYPES = {dtype: _FLOAT_TYPES.get(dtype, f"i{get_bit_width(dtype)}") for dtype in NUMPY_TYPES}
_BINARY_INSTRUCTIONS = {  # By operation and by the kind of the operands' dtype.
    **{(op, "f"): f"f{op}" for op in ("add", "sub", "mul", "div")},
    **{(op, kind): op for op in ("add", "sub", "mul", "and", "or", "xor", "shl") for kind in "iub"},
    **{(op, kind): f"icmp {sign}{op}" for op in ("lt", "le") for kind, sign in ("is", "uu", "bu")},
    **{("eq", kind): "icmp eq" for kind in "iub"},
    **{(op, "f"): f"fcmp o{op}" for op in ("lt", "le", "eq")},
    ("shr", "i"): "ashr",
    ("shr", "u"): "lshr",
}
_FAST_MATH_FLAGS = "nsz contract"


def render_body(program: ScheduledProgram, lanes: int) -> str:
    """Return the text of `@body`. The enclosing module must define attribute group `#0`."""
    return _BodyRenderer(program, lanes).render_function()


class _BodyRenderer(LlvmBuilder):
    """Node n has the SSA name `%v<n>`, and any memory that belongs to it has the address `%m<n>`."""

    def __init__(self, program: ScheduledProgram, lanes: int) -> None:
        super().__init__(lanes)
        self.program, self.graph = program, program.graph
        self.types = {dtype: self.widen(scalar_type) for dtype, scalar_type in _SCALAR_TYPES.items()}
        self.all_lanes = self.format_constant(True, "i1")
        self.uniform_nodes = program.find_uniform_nodes() if lanes > 1 else set()
        self.input_indices = {node: index for index, node in enumerate(program.inputs)}
        branch_nodes = {node for nodes in program.branches.values() for node in nodes}
        # The nodes that one branch computes and another reads, and their names in the current branch.
        self.spilled = {arg for branch in program.branches for arg in self.graph.args[branch]} & branch_nodes
        self.reloaded: dict[Node, str] = {}

    def render_function(self) -> str:
        offset = 0
        for node in self.program.tables:
            self.emit(f"%m{node} = getelementptr i32, ptr %tables, i64 {offset}")
            offset += self.graph.tables[node][0].size
        self._emit_block(self.program.blocks[TOP_SCOPE], self.all_lanes)
        for index, node in enumerate(self.program.outputs):
            word, word_type = self._get_name(node), self._get_type(node)
            if self.graph.dtype[node] == "bool":
                word_type = self.types["i32"]
                word = self.assign(f"zext {self.mask} {word} to {word_type}")
            self.write(self._emit_word_address("%out", index), word, word_type)
        return self.define("internal void @body(ptr noalias %in, ptr noalias %tables, ptr noalias %out) #0")

    def _get_name(self, node: Node) -> str:
        if (value := self.graph.value[node]) is not None:
            return self.format_constant(value, self._get_scalar_type(node))
        return self.reloaded.get(node, f"%v{node}")

    def _get_scalar_type(self, node: Node) -> str:
        return _SCALAR_TYPES[self.graph.dtype[node]]

    def _get_type(self, node: Node) -> str:
        return self.types[self.graph.dtype[node]]

    def _format_operand(self, node: Node) -> str:
        return f"{self._get_type(node)} {self._get_name(node)}"

    def _emit_word_address(self, base: str, index: int) -> str:
        return self.assign(f"getelementptr inbounds i32, ptr {base}, i64 {index * self.lanes}")

    def _emit_block(self, nodes: list[Node], active_mask: str) -> None:
        for node in nodes:
            match self.graph.op[node]:
                case "loop":
                    self._emit_loop(node, active_mask)
                case "branch":
                    self._emit_branch(node)
                case "accumulator":
                    self._emit_spill(node, ZERO)
                case "array" | "buffer":
                    self._emit_array(node)
                case "store":
                    self._emit_store(*self.graph.args[node])
                case op if op not in ("result", "filled", "table"):
                    self.emit(f"%v{node} = {self._render_expression(node)}")

    def _emit_spill(self, node: Node, value: str) -> None:
        """Allocate the stack slot of `node`, and store `value` in it."""
        self.allocate(f"%m{node}", self._get_type(node))
        self.emit(f"store {self._get_type(node)} {value}, ptr %m{node}")

    def _render_reload(self, node: Node) -> str:
        return f"load {self._get_type(node)}, ptr %m{node}"

    def _emit_branch(self, branch: Node) -> None:
        graph = self.graph
        guard, *external_args = graph.args[branch]
        self._branch_if_any(self._get_name(guard), f"taken{branch}", f"joined{branch}")
        self.emit(f"taken{branch}:")
        spilled_args = self.spilled.intersection(external_args)
        for node in self.program.branches[branch]:
            for arg in graph.args[node]:
                if arg in spilled_args and arg not in self.reloaded:
                    self.reloaded[arg] = self.assign(self._render_reload(arg))
            if graph.op[node] == "accumulate":
                self._emit_accumulate(guard, *graph.args[node])
                continue
            self.emit(f"%v{node} = {self._render_expression(node)}")
            if node in self.spilled:
                self._emit_spill(node, self._get_name(node))
        self.reloaded.clear()
        self.begin_block(f"joined{branch}")

    def _emit_accumulate(self, guard: Node, accumulator: Node, *terms: Node) -> None:
        total = previous = self.assign(self._render_reload(accumulator))
        for term in terms:
            total = self.assign(f"fadd {_FAST_MATH_FLAGS} {self._format_operand(term)}, {total}")
        if self.lanes > 1:  # A lane's result must not depend on whether other lanes take the branch.
            total = self.select(self._get_name(guard), total, previous, self._get_type(accumulator))
        self.emit(f"store {self._get_type(accumulator)} {total}, ptr %m{accumulator}")

    def _branch_if_any(self, mask: str, true_label: str, false_label: str) -> None:
        if self.lanes > 1:
            bits = self.bitcast(mask, self.mask, f"i{self.lanes}")
            mask = self.assign(f"icmp ne i{self.lanes} {bits}, 0")
        self.branch(mask, true_label, false_label)

    def _emit_loop(self, node: Node, outer_mask: str) -> None:
        loop, results, mask_type = self.graph.loops[node], self.program.loop_results, self.mask
        block, variables = self.program.blocks[loop.scope], self.program.loop_variables[node]
        exit_index = next(k for k, statement in enumerate(block) if self.graph.op[statement] == "exit")
        labels = "preheader", "header", "exiting", "tail", "latch", "done"
        preheader, header, exiting, tail, latch, done = (f"{label}{node}" for label in labels)
        active, continuing = f"%running{node}", f"%continuing{node}"
        # Only variables that are read after the loop have to keep their values in finished lanes.
        is_uniform = self.lanes == 1 or self.uniform_nodes >= {loop.entry_condition, loop.repeat_condition}
        masked = [] if is_uniform else [v for v in variables if v in results]
        updates = {v: self._get_name(loop.update[v]) for v in variables} | {v: f"%kept{v}" for v in masked}

        def render_phi(target: Node, variable: Node, predecessor: str) -> str:
            initial = f"[{self._get_name(loop.initial[variable])}, %{preheader}]"
            updated = f"[{updates[variable]}, %{predecessor}]"
            return f"%v{target} = phi {self._get_type(variable)} {initial}, {updated}"

        self.begin_block(preheader)
        entering = self.assign(f"and {mask_type} {outer_mask}, {self._get_name(loop.entry_condition)}")
        self._branch_if_any(entering, header, done)

        self.emit(f"{header}:")
        self.emit(f"{active} = phi {mask_type} [{entering}, %{preheader}], [{continuing}, %{latch}]")
        self.emit(*(render_phi(v, v, latch) for v in variables))
        self._emit_block(block[:exit_index], active)

        self.begin_block(exiting)
        for v in masked:
            new, old = self._format_operand(loop.update[v]), self._format_operand(v)
            self.emit(f"%kept{v} = select {mask_type} {active}, {new}, {old}")
        self.emit(f"{continuing} = and {mask_type} {active}, {self._get_name(loop.repeat_condition)}")
        self._branch_if_any(continuing, tail, done)

        self.emit(f"{tail}:")
        self._emit_block(block[exit_index + 1 :], continuing)
        self.begin_block(latch)
        self.emit(f"br label %{header}", f"{done}:")
        self.emit(*(render_phi(results[v], v, exiting) for v in variables if v in results))

    def _is_constant_memory(self, memory: Node) -> bool:
        is_read_only = self.graph.op[memory] in ("array", "table")
        return is_read_only and all(self.graph.value[arg] is not None for arg in self.graph.args[memory])

    def _emit_array(self, node: Node) -> None:
        graph, scalar, length = self.graph, self._get_scalar_type(node), self.graph.lengths[node]
        if self._is_constant_memory(node):
            values = ", ".join(f"{scalar} {format_literal(graph.value[x], scalar)}" for x in graph.args[node])
            array_type = f"[{length} x {scalar}]"
            self.preamble.append(f"@m{node} = internal addrspace(1) constant {array_type} [{values}]")
            return
        self.allocate(f"%m{node}", f"[{length} x {self._get_type(node)}]")
        for index, value in enumerate(graph.args[node]):
            address = self.assign(f"getelementptr inbounds {self._get_type(node)}, ptr %m{node}, i32 {index}")
            self.emit(f"store {self._format_operand(value)}, ptr {address}")

    def _emit_element_pointer(self, memory: Node, index: Node) -> str:
        """Return a typed pointer to `memory[index]`, or a vector of pointers if `index` differs by lane."""
        is_constant, vector_type = self._is_constant_memory(memory), self.types["i32"]
        is_global = is_constant and memory not in self.graph.tables
        pointer, base = ("ptr addrspace(1)", f"@m{memory}") if is_global else ("ptr", f"%m{memory}")
        element_type, offset, result_type = "i32", self._format_operand(index), pointer
        if index in self.uniform_nodes:
            element_type = "i32" if is_constant else vector_type
            offset = "i32 " + self.assign(f"extractelement {offset}, i32 0")
        elif self.lanes > 1:
            result_type = self.widen(pointer)
            if not is_constant:
                rows = self.assign(f"mul {offset}, {self.format_constant(self.lanes, 'i32')}")
                lane_ids = ", ".join(f"i32 {k}" for k in range(self.lanes))
                offset = f"{vector_type} " + self.assign(f"add {vector_type} {rows}, <{lane_ids}>")
        return f"{result_type} " + self.assign(f"getelementptr {element_type}, {pointer} {base}, {offset}")

    def _render_load(self, memory: Node, index: Node) -> str:
        if self.graph.op[memory] == "filled":
            memory = self.graph.args[memory][0]
        pointer, vector_type = self._emit_element_pointer(memory, index), self._get_type(memory)
        if pointer.startswith("<"):
            mask = f"{self.mask} {self.all_lanes}"
            return format_intrinsic_call(vector_type, "masked.gather", pointer, mask, f"{vector_type} poison")
        if self.lanes == 1 or not self._is_constant_memory(memory):
            return f"load {vector_type}, {pointer}"
        scalar_type = self._get_scalar_type(memory)
        return self.splat(self.assign(f"load {scalar_type}, {pointer}"), scalar_type)

    def _emit_store(self, memory: Node, index: Node, value: Node) -> None:
        """Store in all lanes: a finished lane writes only past the end of its list."""
        pointer, operand = self._emit_element_pointer(memory, index), self._format_operand(value)
        if pointer.startswith("<"):
            self.call_void("masked.scatter", operand, pointer, f"{self.mask} {self.all_lanes}")
        else:
            self.emit(f"store {operand}, {pointer}")

    def _render_expression(self, node: Node) -> str:
        op, args, dtype = self.graph.op[node], self.graph.args[node], self.graph.dtype[node]
        if op == "input":
            return self._render_input(node)
        operands, result_type = list(map(self._format_operand, args)), self.types[dtype]
        if instruction := _BINARY_INSTRUCTIONS.get((op, self.graph.dtype[args[0]][0])):
            is_fast_math = dtype[0] == "f" and op != "div" and node not in self.graph.exact_nodes
            flags = _FAST_MATH_FLAGS if is_fast_math else ""
            return f"{instruction} {flags} {operands[0]}, {self._get_name(args[1])}"
        match op:
            case "load":
                return self._render_load(*args)
            case "read_accumulator":
                return self._render_reload(args[0])
            case "select":
                return "select " + ", ".join(operands)
            case "neg" if dtype[0] == "f":
                return f"fneg {operands[0]}"
            case "neg":
                return f"sub {result_type} {ZERO}, {self._get_name(args[0])}"
            case "not":
                return f"xor {operands[0]}, {self.format_constant(-1, self._get_scalar_type(node))}"
            case "rem" if dtype == "f32":
                return self._render_float_remainder(*args)
            case "div" | "rem":
                return self._render_integer_division(op, *args)
            case "bitcast":
                return f"bitcast {operands[0]} to {result_type}"
            case "convert":
                return self._render_conversion(operands[0], self.graph.dtype[args[0]], dtype)
        return format_intrinsic_call(result_type, op, *operands)

    def _render_conversion(self, operand: str, source: DType, target: DType) -> str:
        if target == "bool":
            return f"{'fcmp une' if source[0] == 'f' else 'icmp ne'} {operand}, {ZERO}"
        if source[0] == "f" and target[0] != "f":
            name = "fptosi.sat" if target[0] == "i" else "fptoui.sat"
            return format_intrinsic_call(self.types[target], name, operand)
        added_bits = get_bit_width(target) - get_bit_width(source)
        if source[0] == "f":
            instruction = "fpext" if added_bits > 0 else "fptrunc"
        elif target[0] == "f":
            instruction = "sitofp" if source[0] == "i" else "uitofp"
        elif added_bits > 0:
            instruction = "sext" if source[0] == "i" else "zext"
        else:
            instruction = "trunc" if added_bits < 0 else "bitcast"
        return f"{instruction} {operand} to {self.types[target]}"

    def _render_input(self, node: Node) -> str:
        address = self._emit_word_address("%in", self.input_indices[node])
        if self.graph.dtype[node] != "bool":
            return f"load {self._get_type(node)}, ptr {address}, align 4"
        return f"icmp ne {self.types['i32']} {self.read(address, self.types['i32'])}, {ZERO}"

    def _render_float_remainder(self, dividend: Node, divisor: Node) -> str:
        """Reduce 28 quotient bits at a time in doubles, where the GPU's `x - trunc(x / y) * y` is exact."""
        if self.lanes > 1:
            return f"frem {self._format_operand(dividend)}, {self._get_name(divisor)}"
        remainder = self.assign(f"fpext {self._format_operand(dividend)} to double")
        modulus = self.assign(f"fpext {self._format_operand(divisor)} to double")
        for exponent in range(252, -1, -28):
            multiple = self.assign(f"fmul double {modulus}, {self.format_constant(2.0**exponent, 'double')}")
            remainder = self.assign(f"frem double {remainder}, {multiple}")
        return f"fptrunc double {remainder} to float"

    def _render_integer_division(self, op: str, dividend: Node, divisor: Node) -> str:
        """Divide in doubles, which is exact up to 32 bits, because CPUs have no SIMD integer division."""
        dtype, left, right = self.graph.dtype[dividend], *map(self._format_operand, (dividend, divisor))
        double_type, int_type, sign = self.types["f64"], self.types[dtype], "s" if dtype[0] == "i" else "u"
        if get_bit_width(dtype) == 64:
            return f"{sign}{op} {left}, {self._get_name(divisor)}"
        a, b = (self.assign(f"{sign}itofp {operand} to {double_type}") for operand in (left, right))
        ratio = self.assign(f"fdiv {double_type} {a}, {b}")
        quotient = f"freeze {int_type} " + self.assign(f"fpto{sign}i {double_type} {ratio} to {int_type}")
        if op == "div":
            return quotient
        return f"sub {left}, " + self.assign(f"mul {right}, {self.assign(quotient)}")
