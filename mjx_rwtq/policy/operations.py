"""The operation list that represents a policy, its size inference, and its NumPy interpreter.

Every value is a flat float vector per observation, so no operation can mix the rows of a batch.
Constants are shared by all rows. The output of a list is the result of its last operation.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

INPUT = "input"
Reference = int | str  # The index of an earlier operation, `INPUT`, or the name of a constant.
Arrays = Mapping[str, np.ndarray]

# The inputs of an elementwise operation have equal sizes or size 1. True is 1 and false is 0.
ELEMENTWISE_ARITY = {
    **dict.fromkeys(("abs", "floor", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "max", "min", "less", "equal"), 2),
    "where": 3,
}
# With shape (groups, length), a reduction returns one value for each `length` consecutive values.
REDUCTIONS = ("sum", "largest", "argmax")
# The remaining operations:
#   matmul, with shape (groups, m, k, n), multiplies [groups, m, k] by [groups, k, n].
#   take gathers from its first input at the constant indices in its second.
#   concat concatenates any number of non-constant inputs.

_MAX_RESULT_VALUES = 2**24  # Summed over all results for one observation: 64 MB.
_MAX_CONSTANT_VALUES = 2**27  # Counted per use, because the ONNX model stores one copy per use.


class Operation(NamedTuple):
    name: str
    inputs: tuple[Reference, ...]
    shape: tuple[int, ...] = ()


class OperationList(list[Operation]):
    def add(self, name: str, *inputs: Reference, shape: tuple[int, ...] = ()) -> int:
        """Append an operation and return its index."""
        self.append(Operation(name, inputs, shape))
        return len(self) - 1

    def inline(self, operations: Iterable[Operation], x: Reference) -> Reference:
        """Append `operations` with `x` as their input, and return a reference to their output."""
        remapped: dict[Reference, Reference] = {INPUT: x}
        for index, (name, inputs, shape) in enumerate(operations):
            x = remapped[index] = self.add(name, *(remapped.get(ref, ref) for ref in inputs), shape=shape)
        return x

    def to_json(self) -> str:
        return json.dumps([operation._asdict() for operation in self])

    @staticmethod
    def from_json(text: str) -> "OperationList":
        return OperationList(
            Operation(entry["name"], tuple(entry["inputs"]), tuple(entry["shape"]))
            for entry in json.loads(text)
        )


def is_constant(ref: Reference) -> bool:
    return isinstance(ref, str) and ref != INPUT


def list_constant_reads(operations: Iterable[Operation]) -> list[str]:
    """Return the names of the constants that `operations` read, in order and once per use."""
    return [str(ref) for operation in operations for ref in operation.inputs if is_constant(ref)]


def infer_result_sizes(operations: Sequence[Operation], constants: Arrays, input_size: int) -> list[int]:
    """Return each result's size without running the list. Raise `ValueError` for an invalid operation."""
    sizes: dict[Reference, int] = {name: array.size for name, array in constants.items() if array.size}
    sizes[INPUT] = input_size
    for index, operation in enumerate(operations):
        try:
            sizes[index] = _infer_result_size(operation, sizes, constants)
        except ValueError as error:
            raise ValueError(f"operation {index}, {operation.name!r:.40}, {error}") from None
    result_sizes = [sizes[index] for index in range(len(operations))]
    if (count := sum(result_sizes)) > _MAX_RESULT_VALUES:
        raise ValueError(f"it computes {count:,} values per action; the limit is {_MAX_RESULT_VALUES:,}")
    if (count := sum(sizes[name] for name in list_constant_reads(operations))) > _MAX_CONSTANT_VALUES:
        raise ValueError(f"it reads {count:,} constants per action; the limit is {_MAX_CONSTANT_VALUES:,}")
    return result_sizes


def _infer_result_size(operation: Operation, known_sizes: Mapping[Reference, int], constants: Arrays) -> int:
    name, inputs, shape = operation
    for ref in inputs:
        if type(ref) not in (int, str) or ref not in known_sizes:
            raise ValueError(f"reads {ref!r:.40}, which is neither a constant nor an earlier result")
    if all(map(is_constant, inputs)):
        raise ValueError("does not depend on the observation")
    if not all(type(length) is int and length > 0 for length in shape):
        raise ValueError(f"has the invalid shape {shape!r:.40}")
    sizes = [known_sizes[ref] for ref in inputs]
    arrays = [constants[str(ref)] for ref in inputs if is_constant(ref)]

    if name == "take":
        if len(inputs) != 2 or not is_constant(inputs[1]) or arrays[0].dtype.kind != "i":
            raise ValueError("requires constant integer indices")
        is_valid, size = not shape and 0 <= arrays[0].min() <= arrays[0].max() < sizes[0], sizes[1]
    elif any(array.dtype != np.float32 for array in arrays):
        raise ValueError("reads a constant that is not float32")
    elif name in ELEMENTWISE_ARITY:
        size = max(sizes)
        is_valid = not shape and len(sizes) == ELEMENTWISE_ARITY[name] and set(sizes) <= {1, size}
    elif name in REDUCTIONS:
        is_valid, size = len(shape) == 2 and sizes == [math.prod(shape)], math.prod(shape[:1])
    elif name == "matmul":
        groups, m, k, n = shape if len(shape) == 4 else (0, 0, 0, 0)
        is_valid, size = sizes == [groups * m * k, groups * k * n], groups * m * n
    elif name == "concat":
        is_valid, size = not shape and not arrays, sum(sizes)
    else:
        raise ValueError("is unknown")
    if not is_valid:
        raise ValueError(f"is incompatible with its inputs, which have sizes {sizes!r:.40}")
    return size


def _matmul(shape: tuple[int, ...], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    groups, m, k, n = shape
    product = a.reshape(*a.shape[:-1], groups, m, k) @ b.reshape(*b.shape[:-1], groups, k, n)
    return product.reshape(*product.shape[:-3], groups * m * n)


_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "sqrt", "exp", "log", "tanh", "sin", "cos")},
    "erf": lambda x: np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "less": lambda a, b: np.less(a, b).astype(np.float32),
    "equal": lambda a, b: np.equal(a, b).astype(np.float32),
    "where": np.where,
    "sum": np.add.reduce,
    "largest": np.maximum.reduce,
    "argmax": lambda x, **options: x.argmax(**options).astype(np.float32),
    "take": partial(np.ndarray.take, axis=-1),
    "concat": lambda *parts: np.concatenate(parts, axis=-1),
}


class NumpyInterpreter:
    """Runs an operation list. Dispatch is resolved once, because evaluation calls it at every step."""

    def __init__(self, operations: Sequence[Operation], constants: Arrays) -> None:
        self._slots: list[Any] = [None] * (len(operations) + 1)  # The results, the input, then the constants.
        self._input_slot = len(operations)
        self._steps = [(k, *self._compile_step(step, constants)) for k, step in enumerate(operations)]

    @np.errstate(all="ignore")  # `where` evaluates both branches, and a sigmoid's `exp` may overflow.
    def compute_results(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the result of every operation for `x` of shape [..., input_size]."""
        values = self._slots.copy()
        values[self._input_slot] = x
        for slot, function, get_operands in self._steps:
            values[slot] = function(*get_operands(values))
        return values[: self._input_slot]

    def _compile_step(self, operation: Operation, constants: Arrays) -> tuple[Callable[..., Any], Any]:
        """Return the operation's NumPy function, and a getter of its operands from the slots."""
        name, inputs, shape = operation
        is_dense = name == "matmul" and shape[:2] == (1, 1) and is_constant(inputs[1])
        slots = []
        for ref in inputs:
            if is_constant(ref):
                array = constants[str(ref)]
                is_scalar = array.size == 1 and name != "take"  # NumPy broadcasts scalars fastest.
                self._slots.append(array.reshape(shape[2:] if is_dense else () if is_scalar else -1))
                slots.append(len(self._slots) - 1)
            else:
                slots.append(self._input_slot if ref == INPUT else int(ref))
        get_operands = itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))

        if name == "matmul":
            return np.matmul if is_dense else partial(_matmul, shape), get_operands
        function = _NUMPY_FUNCTIONS[name]
        if name in REDUCTIONS and shape[0] == 1:
            return partial(function, axis=-1, keepdims=True), get_operands
        if name in REDUCTIONS:
            return lambda x: function(x.reshape(x.shape[:-1] + shape), axis=-1), get_operands
        return function, get_operands
