"""Finds which fields of `data` a task reads, and which of its results change when those fields shift.

The analysis is static. Each value of the task's jaxpr gets a slope, an array such that a shift of the inputs
by `s` adds `s * slope` to the value. NaN marks an element that may change in any other way. Unlike a
numerical probe, this cannot miss a threshold or a distant region.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.jaxprs import bind_equation, interpret_jaxpr
from mjx_rwtq.sim.backends.engine import DataView, get_data_field
from mjx_rwtq.sim.checked_task import CheckedTask
from rwtq_envs.task import Memory, Named, Snapshot, Task

_LINEAR_PRIMITIVES = {
    *("neg", "reduce_sum", "convert_element_type", "copy", "stage"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"),
    *("slice", "split", "unstack", "concatenate", "stack"),
}
# Primitives that are linear in one operand if the others are constants, with that operand's valid indices.
_LINEAR_IN_ONE_OPERAND = {
    "mul": (0, 1),
    "dot_general": (0, 1),
    "div": (0,),
    "gather": (0,),
    "dynamic_slice": (0,),
}
_CANCELLATION_TOLERANCE = 1e-6  # Mass fractions, for example, sum to 1 only within float32 rounding.


class TaskAnalysis:
    """A trace of all the methods that receive `data`, without a simulator."""

    def __init__(self, task: Task, checked_task: CheckedTask) -> None:
        self._home, self._task = task.home, checked_task
        self.fields = {"qpos": get_data_field(task.home, "qpos")}
        snapshot = jax.eval_shape(checked_task.reset, jax.random.key(0))
        self.parameter_names = set(snapshot.parameters)
        data = DataView(self._record_field)
        initial = jax.eval_shape(lambda x: checked_task.compute_initial_readout(x, data), snapshot.memory)
        self._arguments = snapshot, initial.memory, task.action_bounds[0]
        results = jax.eval_shape(self._call_methods, {}, *self._arguments)
        self._result_names = np.array([path[0].key for path, _ in jax.tree.leaves_with_path(results)])

    def find_changed_results(self, slopes: Mapping[str, np.ndarray]) -> str:
        """Name the task's results that can change when each field shifts by its entry in `slopes`."""
        if not self.fields.keys() & slopes.keys():
            return ""
        input_slopes = [
            np.asarray(slopes[name], np.float32).reshape(value.shape) if name in slopes else None
            for name, value in sorted(self.fields.items())
        ]
        input_slopes += [None] * len(jax.tree.leaves(self._arguments))
        return " and ".join(dict.fromkeys(self._result_names[np.asarray(self._analyze_jaxpr(input_slopes))]))

    @functools.cached_property
    def _analyze_jaxpr(self) -> Callable[..., jax.Array]:
        jaxpr = jax.make_jaxpr(self._call_methods)(dict(self.fields), *self._arguments)
        return hardware.jit_unoptimized(functools.partial(_find_changed_outputs, jaxpr))

    def _record_field(self, name: str) -> jax.Array:
        return jnp.asarray(self.fields.setdefault(name, get_data_field(self._home, name)))

    def _call_methods(self, fields: Named, snapshot: Snapshot, memory: Memory, control: jax.Array) -> Any:
        data = DataView(lambda name: fields[name] if name in fields else self._record_field(name))
        initial = self._task.compute_initial_readout(snapshot.memory, data)
        step = self._task.compute_step_output(snapshot._replace(qpos=data.qpos, memory=memory), data, control)
        return {
            "inputs": self._task.inputs(memory, control, data),
            "memory": (initial.memory, step.readout.memory),
            "observation": (initial.observation, step.readout.observation),
            "reward": (step.reward, step.terms),
            "termination": step.terminated,
            "measures": step.measures,
        }


class _AbstractValue(NamedTuple):
    constant: Any = None  # None if the value depends on the inputs.
    slope: Any = None  # None for zeros.


def _find_changed_outputs(jaxpr: core.ClosedJaxpr, input_slopes: Sequence[Any]) -> jax.Array:
    """Return a boolean for each output. An input whose slope is None does not shift."""
    outputs = _interpret(jaxpr, [_AbstractValue(slope=slope) for slope in input_slopes])
    return jnp.array([_may_change([output]) for output in outputs])


def _interpret(closed_jaxpr: core.ClosedJaxpr, inputs: Sequence[_AbstractValue]) -> list[_AbstractValue]:
    return interpret_jaxpr(closed_jaxpr, inputs, _apply_equation, lambda value, _: _AbstractValue(value))


def _apply_equation(equation: Any, operands: list[_AbstractValue]) -> list[_AbstractValue]:
    name, output_types = equation.primitive.name, [variable.aval for variable in equation.outvars]
    bind_primitive = functools.partial(bind_equation, equation)
    if name == "jit":
        return _interpret(equation.params["jaxpr"], operands)
    variable_indices = [index for index, operand in enumerate(operands) if operand.constant is None]
    if not (variable_indices or equation.effects or "call" in name):
        return list(map(_AbstractValue, bind_primitive([operand.constant for operand in operands])))
    if all(operand.slope is None for operand in operands):
        return [_AbstractValue()] * len(output_types)
    types = [atom.aval for atom in equation.invars]
    if all(aval.dtype == jnp.float32 for aval in (*output_types, *(types[k] for k in variable_indices))):
        slopes = [
            jnp.zeros(aval.shape, aval.dtype) if operand.slope is None else operand.slope
            for operand, aval in zip(operands, types, strict=True)
        ]
        if name in ("add", "sub"):
            (slope,) = bind_primitive(slopes)
            cancels = abs(slope) < _CANCELLATION_TOLERANCE * abs(slopes[0])
            return [_AbstractValue(slope=jnp.where(cancels, 0, slope))]
        if name in _LINEAR_PRIMITIVES:
            return [_AbstractValue(slope=slope) for slope in bind_primitive(slopes)]
        if len(variable_indices) == 1 and variable_indices[0] in _LINEAR_IN_ONE_OPERAND.get(name, ()):
            arguments = [value.slope if value.constant is None else value.constant for value in operands]
            return [_AbstractValue(slope=slope) for slope in bind_primitive(arguments)]
    slope = jnp.where(_may_change(operands), jnp.float32(jnp.nan), 0)
    return [_AbstractValue(slope=jnp.full(aval.shape, slope)) for aval in output_types]


def _may_change(values: Sequence[_AbstractValue]) -> jax.Array:
    has_slope = [(value.slope != 0).any() for value in values if value.slope is not None]
    return jnp.array([False, *has_slope]).any()
