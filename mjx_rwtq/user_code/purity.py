"""Rejects methods with side effects, which would run only once, at trace time.

Mutations are found by comparing the reachable Python state before and after a call. Reading a clock or
system entropy leaves no state behind, so a profiling hook detects those calls.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import operator
import os
import random
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.source_location import find_definition_location, find_user_location, is_user_file

_CLOCK_FUNCTIONS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_DATE_FUNCTIONS = ("datetime.now", "datetime.utcnow", "datetime.today", "date.today")
_ENTROPY_PACKAGES = ("random", "secrets", "uuid", "numpy")  # They call `os.urandom` for their caller.

# What to do instead, by the category of a side effect.
TASK_HINTS = {
    "random": "use jax.random with the key of reset, and store a key in the memory for later samples",
    "clock": "use data.time",
    "mutation": "store mutable state in the memory, and constants in __init__ or a functools.cached_property",
}
_STATE_HINTS = {  # For an algorithm, a replay buffer or an external environment.
    "random": "use jax.random with a key from the method's arguments",
    "clock": "count steps in the returned state",
    "mutation": "return the new state, and compute constants in __init__ or a functools.cached_property",
}

_TRACER = object()  # The summary of any JAX tracer.
_RNG_PREFIX = "the random generator "
_MAX_CONTAINER_ITEMS, _MAX_ARRAY_SAMPLES = 256, 4096
_SCALAR_TYPES = (int, float, complex, str, bytes, np.generic)
_MODEL_ARRAYS = [x for x in dir(mujoco.MjModel) if x.startswith(("body_", "geom_", "dof_", "actuator_"))]
_MUJOCO_FIELDS = {
    mujoco.MjModel: ["opt", "qpos0", *_MODEL_ARRAYS],
    mujoco.MjOption: ["timestep", "gravity", "wind"],
    mujoco.MjData: ["qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat"],
}

_NamedValues = Iterable[tuple[str, Any]]


class _SideEffect(NamedTuple):
    description: str
    category: str
    may_be_cache_fill: bool = True
    location: str = ""


def call_with_purity_check(
    instance: Any, method: str, *args: Any, hints: Mapping[str, str] = _STATE_HINTS
) -> Any:
    """Call a method of `instance`. On its first call, raise `InputError` if it has a side effect.

    Filling a cache is allowed, so an effect that could be one is an error only if a second call repeats it.
    """
    function, verified = getattr(instance, method), vars(instance).setdefault("__pure_methods__", set())
    if method in verified:
        return function(*args)
    subject, location = f"{type(instance).__name__}.{method}", find_definition_location(function)
    args_copy = jax.tree.map(lambda x: x, args)  # The method may modify a dictionary in place.
    for is_first_call in True, False:
        state_before = _capture_state(instance)
        with _record_clock_and_entropy_reads() as effects:
            result = function(*(args if is_first_call else args_copy))
        if is_first_call and method == "reward" and _get_leaf_ids(args_copy) != _get_leaf_ids(args):
            raise InputError(
                f"{subject}{location} changes before.memory, which belongs to the previous step; "
                "return the new memory from next_memory"
            )
        _concretize_cached_properties(instance)
        effects += _find_mutations(state_before, _capture_state(instance))
        for effect in effects:
            if not (is_first_call and effect.may_be_cache_fill):
                raise InputError(
                    f"{subject}{effect.location or location} {effect.description}, which would happen "
                    f"only once, when JAX traces it; {hints[effect.category]}"
                )
        if not effects:
            break
    verified.add(method)
    return result


def _get_leaf_ids(tree: Any) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(tree)]


def _concretize_cached_properties(instance: Any) -> None:
    """Recompute the cached properties that hold tracers, which would be invalid in the next trace."""
    traced_names = [
        name
        for name, value in vars(instance).items()
        if isinstance(getattr(type(instance), name, None), functools.cached_property)
        and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    ]
    for name in traced_names:
        del vars(instance)[name]
    with jax.ensure_compile_time_eval():
        for name in traced_names:
            getattr(instance, name)


@contextlib.contextmanager
def _record_clock_and_entropy_reads() -> Iterator[list[_SideEffect]]:
    effects: list[_SideEffect] = []

    def record_call(frame: types.FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        if function is os.urandom:
            while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _ENTROPY_PACKAGES:
                frame = frame.f_back
            effect = _SideEffect("samples an unseeded random number", "random")
        elif is_user_file(frame.f_code.co_filename) and _is_clock(function):
            effect = _SideEffect("reads the clock", "clock")
        else:
            return
        if location := find_user_location([(frame.f_code.co_filename, frame.f_lineno)]):
            effects.append(effect._replace(location=location))

    with contextlib.ExitStack() as stack:
        if sys.getprofile() is None:  # An active profiler that is written in C could not be restored.
            stack.callback(sys.setprofile, None)
            sys.setprofile(record_call)
        yield effects


def _is_clock(function: Any) -> bool:
    is_timer = function.__module__ == "time" and function.__name__.removesuffix("_ns") in _CLOCK_FUNCTIONS
    return is_timer or function.__qualname__ in _DATE_FUNCTIONS


def _find_mutations(before: dict[str, Any], after: dict[str, Any]) -> Iterator[_SideEffect]:
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        if name.startswith(_RNG_PREFIX):
            yield _SideEffect(f"samples from {name}", "random")
        else:
            may_be_cache_fill = (name not in before or name not in after) and after.get(name) is not _TRACER
            yield _SideEffect(f"changes {name.partition('[')[0]}", "mutation", may_be_cache_fill)


def _capture_state(instance: Any) -> dict[str, Any]:
    """Map names such as "self.history[3]" to summaries of the values reachable from `instance`."""
    state: dict[str, Any] = {}
    visited: dict[int, Any] = {}  # The references keep these ids from being reused.

    def visit_values(values: _NamedValues) -> None:
        for name, value in values:
            if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
                state[_RNG_PREFIX + name] = _hash_rng_state(value)
            elif (summary := _summarize_leaf(value)) is not None:
                state[name] = summary
            elif id(value) not in visited:
                visited[id(value)] = value
                visit_values(_list_attributes(value) if value is instance else _list_children(name, value))

    # The traversal does not enter library classes, so a wrapped environment is a separate root.
    unwrapped, numpy_rng = getattr(instance, "unwrapped", None), np.random.mtrand._rand
    visit_values([("self", instance), ("", type(instance)), ("self", unwrapped), ("np.random", numpy_rng)])
    return state | {_RNG_PREFIX + "random": hash(random.getstate())}


def _hash_rng_state(rng: Any) -> int:
    if isinstance(rng, random.Random):
        return 0 if isinstance(rng, random.SystemRandom) else hash(rng.getstate())
    state = rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.bit_generator.state
    return hash(tuple(map(_summarize_leaf, jax.tree.leaves(state))))


def _summarize_leaf(value: Any) -> Any:
    """Return a comparable summary, or None if `value` must be traversed."""
    if isinstance(value, jax.core.Tracer):
        return _TRACER
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.flat[:: value.size // _MAX_ARRAY_SAMPLES + 1].tobytes())
    return None


def _list_attributes(instance: Any) -> _NamedValues:
    """Include scalar class attributes, so that shadowing one counts as a mutation, not as a cache fill."""
    inherited = (item for cls in reversed(type(instance).__mro__) for item in vars(cls).items())
    defaults = {name: value for name, value in inherited if isinstance(value, _SCALAR_TYPES)}
    return _list_members("self", defaults | vars(instance))


def _list_children(name: str, value: Any) -> _NamedValues:
    if isinstance(value, dict) and "__builtins__" in value:  # A module's globals.
        yield from _list_members(name, value)
    elif isinstance(value, dict | list | tuple | set | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in itertools.islice(items, _MAX_CONTAINER_ITEMS))
        yield f"{name}[:{len(value)}]", True  # The length is in the name, so growth may be a cache fill.
    elif type(value) in _MUJOCO_FIELDS:
        yield from ((f"{name}.{field}", getattr(value, field)) for field in _MUJOCO_FIELDS[type(value)])
    elif inspect.isfunction(value):
        if is_user_file(value.__code__.co_filename):
            yield from _list_function_variables(value)
    elif inspect.ismodule(value):
        if is_user_file(vars(value).get("__file__") or ""):
            yield name, vars(value)
    elif inspect.isclass(value):
        if _is_user_class(value):
            yield from _list_members(value.__name__, vars(value))
            yield from (("", base) for base in value.__bases__)
    elif isinstance(value, types.SimpleNamespace) or _is_user_class(type(value)):
        yield from _list_members(name, getattr(value, "__dict__", {}))
        yield "", type(value)
    elif inspect.isgenerator(value):
        yield from _list_members(name, inspect.getgeneratorlocals(value))
    elif isinstance(value, Iterator):
        yield name, f"{value!r} {operator.length_hint(value)}"


def _list_function_variables(function: types.FunctionType) -> _NamedValues:
    yield Path(function.__code__.co_filename).stem, function.__globals__
    yield from _list_members(function.__name__, vars(function))
    yield f"the defaults of {function.__qualname__}", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield f"{name} in {function.__qualname__}", cell.cell_contents


def _list_members(prefix: str, members: Mapping[str, Any]) -> _NamedValues:
    return [(f"{prefix}.{name}", value) for name, value in members.items() if not name.endswith("__")]


def _is_user_class(cls: type) -> bool:
    return is_user_file(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
