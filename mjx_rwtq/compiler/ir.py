"""The intermediate representation (IR): a graph of scalar operations, simplified as it is built.

A node is an integer, and an array of values is a NumPy array of nodes. Common subexpressions share a node and
constants are folded, so the structural zeros of a sparse computation generate no code.

Unless `graph.is_exact` is set, fast-math rules apply: `x * 0`, `0 / x` and `x - x` may be 0 for any `x`,
the sign of zero is ignored, and products and sums may be reassociated.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mjx_rwtq.compiler.dtypes import NUMPY_TYPES, DType, get_bit_width, replace_kind
from mjx_rwtq.compiler.errors import UnsupportedError

Node = int
Nodes = NDArray[np.int64]

TOP_SCOPE = 0

_COMPARISONS = {"lt", "le", "eq"}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_EXTREMUM_INTRINSICS = {"max": "maximum", "min": "minimum"}  # These also distinguish -0 from 0.
_MAX_FACTORS = 8  # Without a limit, repeated squaring grows the list of factors exponentially.
_FOLDING_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "xor")},
    **{name: getattr(np, name) for name in ("fabs", "sqrt", "floor", "rint")},
    "div": lambda a, b: a / b if isinstance(a, np.floating) else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: np.longdouble(a) * b + c,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "maximum": lambda a, b: b if a == b and np.signbit(a) else np.maximum(b, a) if a != b else a,
    "minimum": lambda a, b: a if a == b and np.signbit(a) else np.minimum(b, a) if a != b else b,
}


@dataclass
class WhileLoop:
    """A rotated loop: its condition is evaluated once before the body and then after each iteration."""

    scope: int  # The scope of the body.
    entry_condition: Node  # Evaluated on the initial values.
    repeat_condition: Node  # Evaluated on the updated values.
    initial: dict[Node, Node] = field(default_factory=dict)  # By loop variable.
    update: dict[Node, Node] = field(default_factory=dict)


class ScalarGraph:
    """The nodes' attributes, as parallel lists that are indexed by node.

    A node's scope is the innermost loop whose variables it depends on, so loop invariants are hoisted by
    construction. Scopes are numbered in order of creation, so the innermost of several is the largest.
    """

    def __init__(self, max_nodes: int) -> None:
        self.op: list[str] = []
        self.args: list[tuple[Node, ...]] = []
        self.dtype: list[DType] = []
        self.scope: list[int] = []
        self.value: list[Any] = []  # None unless the node is a constant.
        self.loops: dict[Node, WhileLoop] = {}
        self.lengths: dict[Node, int] = {}  # The element count of each "array" and "buffer" node.
        self.tables: dict[Node, tuple[np.ndarray, DType]] = {}  # The contents of each "table" node.
        self.is_exact = False  # Whether fast-math is disabled for new nodes.
        self.exact_nodes: set[Node] = set()  # Later passes must not apply fast-math to these either.
        self._max_nodes = max_nodes
        self._last_scope = TOP_SCOPE
        self._nodes_by_key: dict[tuple[Any, ...], Node] = {}
        self._factors: dict[Node, tuple[Node, ...]] = {}
        self.true, self.false = self.constant(True, "bool"), self.constant(False, "bool")

    def add_node(self, op: str, args: tuple[Node, ...], dtype: DType, scope: int | None = None) -> Node:
        """Append a node without deduplication. `scope` defaults to the innermost scope of `args`."""
        if len(self.op) > self._max_nodes:
            raise UnsupportedError(f"the function needs more than {self._max_nodes:,} scalar operations")
        if self.is_exact:
            self.exact_nodes.add(len(self.op))
        self.op.append(op)
        self.args.append(args)
        self.dtype.append(dtype)
        self.scope.append(
            max(map(self.scope.__getitem__, args), default=TOP_SCOPE) if scope is None else scope
        )
        self.value.append(None)
        return len(self.op) - 1

    def intern_node(self, op: str, args: tuple[Node, ...], dtype: DType, identity: Hashable = None) -> Node:
        """Return the one node for `op` and `identity`, which defaults to `args`, without simplification."""
        key = op, dtype, identity or args
        if key not in self._nodes_by_key:
            self._nodes_by_key[key] = self.add_node(op, args, dtype)
        return self._nodes_by_key[key]

    def create_scope(self) -> int:
        self._last_scope += 1
        return self._last_scope

    def constant(self, value: Any, dtype: DType) -> Node:
        value = NUMPY_TYPES[dtype](0 if value == 0 and not self.is_exact else value)
        key = (dtype, value.tobytes())
        if key not in self._nodes_by_key:
            self._nodes_by_key[key] = node = self.add_node("constant", (), dtype)
            self.value[node] = value
        return self._nodes_by_key[key]

    def constants(self, values: ArrayLike, dtype: DType) -> Nodes:
        values = np.asarray(values).astype(NUMPY_TYPES[dtype])
        if values.size == 1:
            return np.full(values.shape, self.constant(values.flat[0], dtype))
        bits, indices = np.unique(values.view(f"u{values.itemsize}"), return_inverse=True)
        nodes = np.array([self.constant(value, dtype) for value in bits.view(values.dtype)], np.int64)
        return nodes[indices].reshape(values.shape)

    def int32(self, value: int) -> Node:
        return self.constant(value, "i32")

    def is_constant(self, arrays: Iterable[Nodes]) -> bool:
        return all(self.value[node] is not None for array in arrays for node in array.flat)

    def is_converted_bool(self, node: Node) -> bool:
        return self.op[node] == "convert" and self.dtype[self.args[node][0]] == "bool"

    def apply(self, op: str, *args: Node, dtype: DType | None = None) -> Node:
        """Return the simplified node for `op(*args)`."""
        dtype = dtype or ("bool" if op in _COMPARISONS else self.dtype[args[-1]])
        if op in _COMMUTATIVE and args[0] > args[1]:
            args = args[::-1]
        key = (op, dtype, self.is_exact, *args)
        node = self._nodes_by_key.get(key)
        if node is None:
            node = self._nodes_by_key[key] = self._build_node(op, args, dtype)
        return node

    def map(self, op: str, *arrays: Nodes | Node, dtype: DType | None = None) -> Nodes:
        """Apply `op` elementwise, with broadcasting."""
        return map_nodes(lambda *args: self.apply(op, *args, dtype=dtype), *arrays)

    def reduce(self, op: str, nodes: Iterable[Node], *initial: Node) -> Node:
        """Fold `nodes` from the left, starting from the optional `initial` value."""
        return functools.reduce(functools.partial(self.apply, op), nodes, *initial)

    def convert(self, x: Nodes | Node, dtype: DType) -> Nodes:
        return self.map("convert", x, dtype=dtype)

    def where(self, condition: Nodes | Node, if_true: Nodes | Node, if_false: Nodes | Node) -> Nodes:
        return self.map("select", condition, if_true, if_false)

    def is_nan(self, x: Node) -> Node:
        return self.apply("not", self.apply("eq", x, x)) if self.dtype[x][0] == "f" else self.false

    def dot(self, left: Sequence[Node], right: Sequence[Node], dtype: DType) -> Node:
        total = zero = self.constant(0, dtype)
        for a, b in zip(left, right, strict=True):
            if self.is_exact or (a != zero and b != zero):
                total = self.apply("add", total, self.apply("mul", a, b))
        return total

    def bitcast(self, x: Nodes, source: DType, target: DType) -> Nodes:
        """Reinterpret the bits of `x`. A narrower dtype has an extra last axis, in little-endian order."""
        source_width, target_width = get_bit_width(source), get_bit_width(target)
        if source_width == target_width:
            return self.map("bitcast", x, dtype=target)
        narrow_width, wide_width = sorted((source_width, target_width))
        shifts = self.constants(np.arange(0, wide_width, narrow_width), f"u{wide_width}")
        x = self.map("bitcast", x, dtype=f"u{source_width}")
        if source_width > target_width:
            x = self.convert(self.map("shr", x[..., None], shifts), f"u{target_width}")
        else:
            parts = self.map("shl", self.convert(x, f"u{target_width}"), shifts)
            x = functools.reduce(functools.partial(self.map, "or"), np.moveaxis(parts, -1, 0))
        return self.map("bitcast", x, dtype=target)

    def to_total_order(self, x: Nodes, dtype: DType) -> Nodes:
        """Map floats to integers that are ordered as -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
        if dtype[0] != "f":
            return x
        int_dtype = replace_kind(dtype, "i")
        bits = self.map("bitcast", x, dtype=int_dtype)
        flipped = self.map("xor", bits, self.constant(np.iinfo(NUMPY_TYPES[int_dtype]).max, int_dtype))
        return self.where(self.map("lt", bits, self.constant(0, int_dtype)), flipped, bits)

    def _build_extremum(self, op: str, a: Node, b: Node) -> Node:
        """Build a maximum or minimum that propagates NaN, so that a diverged state stays detectable."""
        if self.is_exact and self.dtype[a][0] == "f":
            return self.apply(_EXTREMUM_INTRINSICS[op], a, b)
        if self.value[a] is not None:
            a, b = b, a  # The NaN test below is then constant-folded.
        selects_b = self.apply("lt", a, b) if op == "max" else self.apply("lt", b, a)
        return self.apply("select", self.apply("or", selects_b, self.is_nan(b)), b, a)

    def _build_node(self, op: str, args: tuple[Node, ...], dtype: DType) -> Node:
        if op in _EXTREMUM_INTRINSICS:
            return self._build_extremum(op, *args)
        values = [self.value[arg] for arg in args]
        if op != "select" and all(value is not None for value in values):
            return self.constant(_fold_constants(op, values, dtype), dtype)
        if self.is_exact and dtype[0] == "f" and op in _ARITHMETIC:
            return self.add_node(op, args, dtype)
        if (simplified := self._simplify(op, args, values, dtype)) is not None:
            return simplified
        return self._build_product(args, dtype) if op == "mul" else self.add_node(op, args, dtype)

    def _build_product(self, args: tuple[Node, ...], dtype: DType) -> Node:
        """Share one node among products of the same factors, so `J.T * d @ J` computes only one triangle."""
        factors = tuple(sorted(factor for arg in args for factor in self._factors.get(arg, (arg,))))
        node = self.intern_node("mul", args, dtype, factors)
        if len(factors) < _MAX_FACTORS:
            self._factors[node] = factors
        return node

    def _simplify(self, op: str, args: tuple[Node, ...], values: list[Any], dtype: DType) -> Node | None:
        a, b = args[0], args[-1]
        if op in _COMMUTATIVE:
            for operand, other in (a, b), (b, a):
                if (simplified := self._simplify_commutative(op, operand, other, dtype)) is not None:
                    return simplified
        match op:
            case "select" if values[0] is not None:
                return args[1] if values[0] else b
            case "select" if args[1] == b:
                return b
            case "select" if self.op[a] == "not":
                return self.apply("select", self.args[a][0], b, args[1])
            case "sub" if a == b:
                return self.constant(0, dtype)
            case "sub" if values[1] == 0:
                return a
            case "sub" if values[0] == 0:
                return self.apply("neg", b)
            case "sub" if self.op[b] == "neg":
                return self.apply("add", a, self.args[b][0])
            case "div" if values[0] == 0 or values[1] == 1:
                return a
            case "and" | "or" if a == b:
                return a
            case "neg" | "not" if self.op[a] == op:
                return self.args[a][0]
            case "convert" | "bitcast" if self.dtype[a] == dtype:
                return a
        return None

    def _simplify_commutative(self, op: str, operand: Node, other: Node, dtype: DType) -> Node | None:
        """Apply the identities that hold if `operand` is a negation or a constant."""
        if self.op[operand] == "neg":
            if op == "mul":
                return self.apply("neg", self.apply("mul", self.args[operand][0], other))
            if op == "add" and self.op[other] != "neg":
                return self.apply("sub", other, self.args[operand][0])
        if (value := self.value[operand]) is None:
            return None
        if value == 0:
            return {"add": other, "or": other, "xor": other, "mul": operand, "and": operand}.get(op)
        if dtype == "bool":
            return {"and": other, "or": operand}.get(op)
        if op == "mul" and abs(value) == 1:
            return other if value == 1 else self.apply("neg", other)
        return None


def map_nodes(function: Callable[..., Node], *arrays: Nodes | Node) -> Nodes:
    """Apply `function` elementwise, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), np.int64)


def flatten_nodes(arrays: Iterable[Nodes]) -> list[Node]:
    return [node for array in arrays for node in array.ravel().tolist()]


def _fold_constants(op: str, values: Sequence[Any], dtype: DType) -> Any:
    """Evaluate `op` on constants, with the result that the generated code would compute."""
    first, result_type = values[0], NUMPY_TYPES[dtype]
    if op == "bitcast":
        return first.view(result_type)
    if op != "convert":
        return _FOLDING_FUNCTIONS[op](*values)
    if isinstance(first, np.floating) and dtype[0] in "iu":  # The conversion saturates, and NaN becomes 0.
        limits = np.iinfo(result_type)
        return 0 if np.isnan(first) else int(min(max(first.item(), limits.min), limits.max))
    return first.astype(result_type)
