"""The graph of operations that tracing builds, and the three kinds of value that flow through a trace.

A constant is an ordinary array. A `WeightDependent` value is computed each time a policy is extracted.
An `InputDependent` value depends on the observation, and is the only kind that emits operations.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.policy.operations import INPUT, OperationList, Reference

_FLOAT_MAX = np.finfo(np.float32).max  # Replaces infinity, as in a mask: a file must contain finite values.


@dataclasses.dataclass(frozen=True, eq=False)
class WeightDependent:
    function: Callable[..., Any] | None = None  # None for a leaf of the actor's parameters.
    operands: tuple[Any, ...] = ()


class InputDependent(NamedTuple):
    """Every element of every graph node has a unique ID. Rearranging IDs emits no operation."""

    element_ids: np.ndarray


def fold_constants(function: Callable[..., Any], *operands: Any) -> Any:
    """Call `function` now, or defer the call if an operand is `WeightDependent`."""
    is_deferred = any(isinstance(operand, WeightDependent) for operand in operands)
    return WeightDependent(function, operands) if is_deferred else function(*operands)


class PrimitiveLocation(NamedTuple):
    primitive: str
    source_location: str

    def __str__(self) -> str:
        return f"'{self.primitive}'{self.source_location}"


class UnexportablePrimitiveError(Exception):
    """The output depends on a primitive that has no operation. The argument is its `PrimitiveLocation`."""


@dataclasses.dataclass(frozen=True)
class TracedActor:
    operations: OperationList
    locations: list[PrimitiveLocation]  # One per operation.
    static_constants: dict[str, np.ndarray]  # The constants that do not depend on the weights.
    _deferred: dict[str, WeightDependent]
    _weights: Sequence[WeightDependent]

    def compute_weight_constants(self, params: Any) -> dict[str, jax.Array]:
        """Compute the constants that depend on the actor's `params`. This can be jitted."""
        values = dict(zip(self._weights, jax.tree.leaves(params), strict=True))

        def compute_value(x: Any) -> Any:
            if not isinstance(x, WeightDependent):
                return x
            if x.function and x not in values:
                values[x] = x.function(*map(compute_value, x.operands))
            return values[x]

        return {
            name: jnp.clip(compute_value(x).astype(np.float32), -_FLOAT_MAX, _FLOAT_MAX)
            for name, x in self._deferred.items()
        }


class _OperationNode(NamedTuple):
    name: str  # An operation name, INPUT, "constant", "indices" or "unsupported".
    location: PrimitiveLocation
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    value: Any


class OperationGraph:
    """Each node is a flat vector, identified by its index. Node 0 is the input."""

    def __init__(self, input_size: int) -> None:
        self.location = PrimitiveLocation(INPUT, "")  # Recorded in the nodes that are added next.
        self._nodes: list[_OperationNode] = []
        self._first_ids = [0]  # The ID of each node's first element.
        self._node_by_ids: dict[bytes, int] = {}
        self.add(INPUT, input_size)

    def add(self, name: str, size: int, *inputs: int, shape: tuple[int, ...] = (), value: Any = None) -> int:
        self._nodes.append(_OperationNode(name, self.location, inputs, shape, value))
        self._first_ids.append(self._first_ids[-1] + size)
        return len(self._nodes) - 1

    def get_size(self, node: int) -> int:
        return self._first_ids[node + 1] - self._first_ids[node]

    def get_element_ids(self, node: int) -> np.ndarray:
        return np.arange(self._first_ids[node], self._first_ids[node + 1], dtype=np.int32)

    def materialize(self, x: Any, size: int, arrange: Callable[[Any], Any] = lambda x: x) -> int:
        """Return a node that holds the flattened `arrange(x)`, for a value `x` of any kind."""
        if not isinstance(x, InputDependent):
            return self.add("constant", size, value=fold_constants(lambda array: arrange(array).ravel(), x))
        element_ids = np.asarray(arrange(x.element_ids)).ravel()
        key = element_ids.tobytes()
        if key not in self._node_by_ids:
            self._node_by_ids[key] = self._gather_elements(element_ids)
        return self._node_by_ids[key]

    def extract_actor(self, output: int, weights: Sequence[WeightDependent]) -> TracedActor:
        """Return the operations that node `output` depends on. Dead code may use any primitive."""
        output = output or self.add("concat", self.get_size(0), 0)  # The identity also needs an operation.
        live_nodes = {output}
        for node in reversed(range(output + 1)):
            live_nodes.update(self._nodes[node].inputs if node in live_nodes else ())
        actor = TracedActor(OperationList(), [], {}, {}, weights)
        refs: dict[int, Reference] = {0: INPUT}
        for node in sorted(live_nodes - {0}):
            name, location, inputs, shape, value = self._nodes[node]
            if name == "unsupported":
                raise UnexportablePrimitiveError(location)
            if value is None:
                refs[node] = actor.operations.add(name, *(refs[source] for source in inputs), shape=shape)
                actor.locations.append(location)
                continue
            refs[node] = key = f"{name}_{len(actor.static_constants) + len(actor._deferred)}"
            if isinstance(value, WeightDependent):
                actor._deferred[key] = value
            elif name == "indices":
                actor.static_constants[key] = value
            else:
                actor.static_constants[key] = np.asarray(value, np.float32).clip(-_FLOAT_MAX, _FLOAT_MAX)
                if np.isnan(actor.static_constants[key]).any():
                    primitive = f"{location.primitive} with NaN"
                    raise UnexportablePrimitiveError(location._replace(primitive=primitive))
        return actor

    def _gather_elements(self, element_ids: np.ndarray) -> int:
        """Return a node with these elements, adding a `concat` and a `take` where necessary."""
        owners = np.searchsorted(self._first_ids, element_ids, side="right") - 1
        sources = list(dict.fromkeys(owners.tolist()))
        indices, size = element_ids.copy(), 0
        for source in sources:
            indices[owners == source] += size - self._first_ids[source]
            size += self.get_size(source)
        parts = [self._broadcast_to_batch(source) for source in sources]
        joined = self.add("concat", size, *parts) if len(parts) > 1 else parts[0]
        if np.array_equal(indices, np.arange(size)):
            return joined
        return self.add("take", indices.size, joined, self.add("indices", indices.size, value=indices))

    def _broadcast_to_batch(self, node: int) -> int:
        """Give a constant a batch axis, as `where(input[0], constant, constant)`."""
        if self._nodes[node].name != "constant":
            return node
        first_input = self.materialize(InputDependent(self.get_element_ids(0)[:1]), 1)
        return self.add("where", self.get_size(node), first_input, node, node)
