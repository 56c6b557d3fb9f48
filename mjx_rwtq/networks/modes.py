"""Applies any single-input Flax module in training or inference mode, and updates its running statistics.

Running statistics, such as BatchNorm's, are stored in the parameter tree under `STATISTICS_KEY`. Their
decrement is reported as their gradient, as Flax does for FP8 scales, so loss functions need not return them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Params = Any

STATISTICS_KEY = "_statistics"
# A leaf of the statistics. Its gradient is the number of calls that were summed into their gradient.
_CALL_COUNT_KEY = "_calls"
_TRAINING_FLAGS = {"train": True, "training": True, "deterministic": False, "use_running_average": False}
_INFERENCE_FLAG_BY_LAYER = {nn.BatchNorm: "use_running_average", nn.Dropout: "deterministic"}
_FIXED_RNG_KEY = np.zeros(2, np.uint32)


def init_variables(module: nn.Module, key: jax.Array, input_size: int) -> dict[str, Any]:
    """Return the module's Flax variables, with each collection in creation order."""
    with nn.intercept_methods(functools.partial(_call_in_mode, True, True)):
        return dict(module.init(key, jnp.zeros((2, input_size)), **_get_mode_kwargs(module, True)))


def variables_to_params(variables: Mapping[str, Any]) -> Params:
    """Merge all collections into one tree. Statistics become float32, since only floats have gradients."""
    params = dict(variables.get("params", {}))
    if statistics := {name: tree for name, tree in variables.items() if name != "params"}:
        statistics = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), statistics)
        params[STATISTICS_KEY] = statistics | {_CALL_COUNT_KEY: jnp.zeros(())}
    return params


def apply_module(
    module: nn.Module, shapes: Any, params: Params, x: jax.Array, key: jax.Array | None, train: bool
) -> jax.Array:
    """Apply `module` to `x`. `shapes` is the abstract result of `init_variables`, for the original dtypes."""
    statistics = params.get(STATISTICS_KEY, {})
    variables = {
        name: jax.tree.map(lambda leaf, shape: leaf.astype(shape.dtype), tree, shapes[name])
        for name, tree in jax.lax.stop_gradient(statistics).items()
        if name != _CALL_COUNT_KEY
    }
    mutable = list(variables) if train else []
    variables["params"] = {name: tree for name, tree in params.items() if name != STATISTICS_KEY}
    # Flax falls back to the "params" RNG for any stream that is missing.
    rngs: Any = {} if key is None and train else {"params": _FIXED_RNG_KEY if key is None else key}
    mode_kwargs = _get_mode_kwargs(module, train)
    with nn.intercept_methods(functools.partial(_call_in_mode, train, train or key is not None)):
        output, updated = module.apply(variables, x, rngs=rngs, mutable=mutable, **mode_kwargs)
    if not updated:
        return output
    decrements = jax.tree.map(jnp.subtract, statistics, variables_to_params(updated)[STATISTICS_KEY])
    decrements[_CALL_COUNT_KEY] = jnp.ones(())
    zero = 0 * output.ravel()[0].astype(jnp.float32)  # Batches every leaf under `vmap`, so each call counts.
    return _inject_gradient(output, statistics, jax.tree.map(lambda leaf: leaf + zero, decrements))


def average_statistics_gradient(gradient: Params) -> Params:
    """Divide the statistics' gradient by the number of calls, since the summed decrement could overshoot."""

    def average(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        count = jnp.maximum(node[_CALL_COUNT_KEY], 1)
        return jax.tree.map(lambda leaf: (leaf.T / count).T, node) | {_CALL_COUNT_KEY: jnp.zeros_like(count)}

    return jax.tree.map(average, gradient, is_leaf=lambda x: isinstance(x, dict) and _CALL_COUNT_KEY in x)


def _get_mode_kwargs(module: nn.Module, train: bool) -> dict[str, Any]:
    accepted = inspect.signature(type(module).__call__).parameters
    return {name: train == value for name, value in _TRAINING_FLAGS.items() if name in accepted}


def _call_in_mode(
    train: bool, allow_dropout: bool, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Intercept BatchNorm and Dropout to set their inference flag, if it is unset.

    An explicit flag is overridden too, where it would make an action random or dependent on its batch.
    """
    layer = context.module
    flag = _INFERENCE_FLAG_BY_LAYER.get(type(layer)) if context.method_name == "__call__" else None
    if flag is None:
        return method(*args, **kwargs)
    bound = inspect.signature(type(layer).__call__).bind(layer, *args, **kwargs)
    attribute, argument = getattr(layer, flag), bound.arguments.pop(flag, None)
    requested = attribute if argument is None else argument
    allow_training = allow_dropout if type(layer) is nn.Dropout else train
    is_inference = (not train if requested is None else requested) or not allow_training
    object.__setattr__(layer, flag, is_inference)  # Flax rejects a flag set on both the layer and the call.
    try:
        return method(*bound.args[1:], **bound.kwargs)
    finally:
        object.__setattr__(layer, flag, attribute)


@jax.custom_vjp
def _inject_gradient(output: jax.Array, statistics: Params, gradient: Params) -> jax.Array:
    """Return `output`, and report `gradient` as the gradient of `statistics` in the backward pass."""
    return output


_inject_gradient.defvjp(
    lambda output, _, gradient: (output, gradient), lambda gradient, cotangent: (cotangent, gradient, None)
)
