"""Gradient steps with Optax, and Polyak averaging of target networks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mjx_rwtq.networks.kernels import dispatch
from mjx_rwtq.networks.modes import STATISTICS_KEY, Params, average_statistics_gradient


class Trainable(NamedTuple):
    """A network's parameters and its optimizer state."""

    params: Params
    optimizer: optax.OptState


class Optimizer:
    """Applies an Optax `transform`. `use_kernel` makes a step one GPU launch, and needs it elementwise."""

    def __init__(
        self, transform: optax.GradientTransformation, tau: float, l2: float | None, use_kernel: bool
    ) -> None:
        self._transform, self._tau, self._l2, self._use_kernel = transform, tau, l2, use_kernel

    def init(self, params: Params) -> Trainable:
        return Trainable(params, self._transform.init(select_trainable(params)))

    def step(self, trainable: Trainable, gradient: Params) -> Trainable:
        return self._dispatch(self._apply_gradient, trainable, average_statistics_gradient(gradient))

    def update_target(self, target: Params, params: Params) -> Params:
        """Move `target` toward `params` by the fraction `tau`."""
        return self._dispatch(self._apply_polyak, target, params)

    def step_with_target(
        self, trainable: Trainable, target: Params, gradient: Params
    ) -> tuple[Trainable, Params]:
        """Run `step` and then `update_target`, as one kernel."""

        def apply_both(state: tuple[Trainable, Params], gradient: Params) -> tuple[Trainable, Params]:
            trainable = self._apply_gradient(state[0], gradient)
            return trainable, self._apply_polyak(state[1], trainable.params)

        return self._dispatch(apply_both, (trainable, target), average_statistics_gradient(gradient))

    def _dispatch(self, step_fn: Callable[[Any, Params], Any], state: Any, operand: Params) -> Any:
        if self._use_kernel and all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(operand)):
            return dispatch.apply_elementwise_step(step_fn, state, operand)
        return step_fn(state, operand)

    def _apply_gradient(self, trainable: Trainable, gradient: Params) -> Trainable:
        params, params_gradient = select_trainable(trainable.params), select_trainable(gradient)
        if self._l2 is not None:
            params_gradient = optax.tree.add_scale(params_gradient, self._l2, params)
        updates, state = self._transform.update(params_gradient, trainable.optimizer, params)
        # The "gradient" of a running statistic is its negated update.
        updates = merge_trainable(optax.tree.scale(-1, gradient), updates)
        return Trainable(optax.apply_updates(trainable.params, updates), state)

    def _apply_polyak(self, target: Params, params: Params) -> Params:
        return optax.incremental_update(params, target, self._tau)


def vmap_transform(transform: optax.GradientTransformation) -> optax.GradientTransformation:
    """Apply `transform` separately to each network of an ensemble, which is stacked on axis 0."""
    return optax.GradientTransformation(jax.vmap(transform.init), jax.vmap(transform.update))


def partition_by_key(
    default: optax.GradientTransformation, by_key: dict[str, Any]
) -> optax.GradientTransformation:
    """Apply `by_key[key]`, or else `default`, separately to each entry of a dictionary of parameters."""

    def init(params: Any) -> Any:
        return {key: by_key.get(key, default).init(value) for key, value in params.items()}

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        results = {key: by_key.get(key, default).update(grads[key], state[key], params[key]) for key in grads}
        return tuple({key: result[index] for key, result in results.items()} for index in (0, 1))

    return optax.GradientTransformation(init, update)


def select_trainable(params: Params) -> Params:
    """Replace the running statistics in `params` by None."""
    statistics_key = jax.tree_util.DictKey(STATISTICS_KEY)
    return jax.tree.map_with_path(lambda path, leaf: None if statistics_key in path else leaf, params)


def merge_trainable(params: Params, trainable: Params) -> Params:
    """Invert `select_trainable`: fill each None in `trainable` from `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trainable)


def make_decay_mask(params: Params) -> Params:
    """Restrict weight decay to the layers. For `log_alpha` and `log_std`, zero is not a neutral value."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "bias"), params)
