"""The registry of rules, which lower JAX primitives to scalar nodes.

A rule takes the parameters that it handles as keyword arguments, and lists those that cannot affect its
result. Any other parameter raises `UnsupportedError`, so one that a later JAX adds is never silently dropped.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from mjx_rwtq.compiler.dtypes import DType, get_ir_dtype
from mjx_rwtq.compiler.errors import describe_primitive, make_feature_error
from mjx_rwtq.compiler.ir import Node, Nodes

if TYPE_CHECKING:
    from mjx_rwtq.compiler.tracing import GraphTracer

RuleFunction = Callable[..., Nodes | Sequence[Nodes]]

_SHARDING_PARAMETERS = frozenset({"sharding", "out_sharding"})  # Every rule ignores these.


class Call:
    """The context of a rule: one equation. `shape` and `dtype` describe the equation's first output."""

    def __init__(self, tracer: GraphTracer, equation: Any) -> None:
        self.tracer, self.graph, self.equation = tracer, tracer.graph, equation
        self.name: str = equation.primitive.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape

    @property
    def dtype(self) -> DType:
        return get_ir_dtype(self.equation.outvars[0].aval.dtype)

    def get_operand_dtype(self, index: int = 0) -> DType:
        return get_ir_dtype(self.equation.invars[index].aval.dtype)

    def run_scalar_jaxpr(self, jaxpr: Any, constants: Sequence[Any], nodes: Sequence[Node]) -> list[Node]:
        """Apply a jaxpr with scalar inputs and outputs, such as the combiner of a reduction."""
        closed = core.ClosedJaxpr(jaxpr, constants) if constants else jaxpr
        return [int(result) for result in self.tracer.run_jaxpr(closed, [np.array(node) for node in nodes])]


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    handled_parameters: frozenset[str]
    ignored_parameters: frozenset[str] = frozenset()
    is_structural: bool = False  # It only rearranges values or calls jaxprs, and does no arithmetic itself.
    accepts_tables: bool = False  # If false, table operands are scalarized first.


RULES: dict[str, Rule] = {}


def rule(
    *primitives: str, ignores: str = "", is_structural: bool = False, accepts_tables: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    """Register the decorated `function(call, *operands, **parameters)` for the named `primitives`.

    `ignores` is a space-separated list of parameters that cannot affect the result: hints, those that only
    differentiation needs, and those that the output's shape and dtype imply. See `Rule` for the flags.
    """

    def register_rule(function: RuleFunction) -> RuleFunction:
        handled = frozenset(inspect.getfullargspec(function).kwonlyargs)
        ignored = _SHARDING_PARAMETERS | {*ignores.split()}
        for name in primitives:
            RULES[name] = Rule(function, handled, ignored, is_structural, accepts_tables)
        return function

    return register_rule


def get_rule(equation: Any) -> Rule:
    """Return the equation's rule. An unsupported primitive, parameter or dtype raises `UnsupportedError`."""
    name = equation.primitive.name
    result = RULES.get(name) or _derive_rule_from_lowering(equation)
    for parameter in equation.params:
        if parameter not in result.handled_parameters and parameter not in result.ignored_parameters:
            raise make_feature_error(f"{describe_primitive(name)} with the parameter '{parameter}'")
    for output in equation.outvars:
        get_ir_dtype(output.aval.dtype)
    return result


def _derive_rule_from_lowering(equation: Any) -> Rule:
    """Trace the function of simpler primitives that JAX passes to `mlir.lower_fun`, if there is one."""
    lowering = getattr(vars(mlir)["_lowerings"].get(equation.primitive), "rule", None)
    closure = inspect.getclosurevars(lowering).nonlocals if inspect.isfunction(lowering) else {}
    if not closure.keys() >= {"fun", "multiple_results"}:
        raise make_feature_error(describe_primitive(equation.primitive.name))

    def expand_equation(call: Call, *operands: Nodes, **_: Any) -> list[Nodes]:
        return call.tracer.expand_equation(closure["fun"], call.equation, operands)

    return Rule(expand_equation, frozenset(equation.params), accepts_tables=True)
