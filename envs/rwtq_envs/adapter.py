"""Adapts a Brax or MuJoCo Playground environment to the `Task` interface."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.task import Data, Memory, Named, Parameters, Snapshot, Task

# Domain randomization as in both libraries: (model, batch of keys) -> (batch of models, its `vmap` axes).
Randomizer = Callable[[Any, jax.Array], tuple[Any, Any]]


def is_external_env(env: Any) -> bool:
    return all(hasattr(type(env), name) for name in ("reset", "step", "action_size"))


def _strip_training_wrappers(env: Any) -> tuple[Any, Randomizer | None]:
    """Remove the wrappers for batching, time limits and autoreset, which the trainer provides itself."""
    randomizer = None
    while type(env).__name__.endswith(("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")):
        if models := vars(env).get("_mjx_model_v") or vars(env).get("_sys_v"):
            randomizer = functools.partial(_sample_wrapper_model, models, env._in_axes)
        elif "Randomization" in type(env).__name__:  # The attributes above are private, so they may change.
            raise TypeError(f"this version of {type(env).__name__} does not expose its randomized models")
        env = env.env
    return env, randomizer


def _sample_wrapper_model(models: Any, axes: Any, model: Any, keys: jax.Array) -> tuple[Any, Any]:
    """Act as a `Randomizer` that samples one of a wrapper's pregenerated `models`."""
    return _map_batched(lambda x: x[jax.random.randint(keys[0], (1,), 0, len(x))], models, axes), axes


def _map_batched(function: Callable[[jax.Array], jax.Array], models: Any, axes: Any) -> Any:
    """Apply `function` to the fields of `models` that have a batch axis."""
    return jax.tree.map(
        lambda axis, x: x if axis is None else function(x), axes, models, is_leaf=lambda axis: axis is None
    )


class ExternalEnvAdapter(Task):
    """Wraps an environment that runs its own physics. Its entire state is both the `data` and the memory.

    Each episode calls the environment's `reset` with a new key, and has its own model if there is a
    randomizer. The only parameter is the randomizer's key, so fields that it does not change stay constant.
    """

    def __init__(
        self, env: Any, randomizer: Randomizer | None = None, use_action_repeat: bool = True
    ) -> None:
        def get_setting(name: str, default: int) -> int:
            """Read an attribute of a Brax wrapper, or of Playground's configuration."""
            return getattr(env, name, getattr(getattr(env, "_config", None), name, default))

        self.action_repeat = get_setting("action_repeat", 1) if use_action_repeat else 1
        self.episode_steps = -(-get_setting("episode_length", 1000) // self.action_repeat)
        self.env, wrapper_randomizer = _strip_training_wrappers(env)
        self._randomizer = randomizer or wrapper_randomizer
        # With `jit`, all callers share one trace.
        self.reset_env = jax.jit(self._reset_env)
        self.step_env = jax.jit(self._step_env)

    def _reset_env(self, key: jax.Array, parameters: Parameters) -> Any:
        with self._use_randomized_model(parameters):
            state = self._call_env("reset", key)
        # A weakly typed Python scalar would cause the step to be traced twice.
        return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), state)

    def _step_env(self, state: Any, action: jax.Array, parameters: Parameters) -> Any:
        def step(previous: Any, _: None) -> tuple[Any, jax.Array]:
            copy = jax.tree.map(lambda x: x, previous)  # `step` modifies the state's dictionaries in place.
            result = self._call_env("step", copy, action)
            result = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, previous)
            return result, result.reward

        with self._use_randomized_model(parameters):
            if self.action_repeat == 1:
                return step(state, None)[0]
            state, rewards = jax.lax.scan(step, state, length=self.action_repeat)
        return state.replace(reward=rewards.sum())

    def _call_env(self, method: str, *args: Any) -> Any:
        return getattr(self.env, method)(*args)

    @contextlib.contextmanager
    def _use_randomized_model(self, parameters: Parameters) -> Iterator[None]:
        """Temporarily replace the environment's model, as both libraries' wrappers do."""
        if self._randomizer is None:
            yield
            return
        env = self.env.unwrapped
        attribute = "sys" if hasattr(env, "sys") else "_mjx_model"
        original = getattr(env, attribute)
        models, axes = self._randomizer(original, parameters["model"][None])
        setattr(env, attribute, _map_batched(lambda x: x[0], models, axes))
        try:
            yield
        finally:
            setattr(env, attribute, original)

    def reset(self, key: jax.Array) -> Snapshot:
        if self._randomizer is None:
            return Snapshot(jnp.zeros(0), jnp.zeros(0), key)
        key, model_key = jax.random.split(key)
        return Snapshot(jnp.zeros(0), jnp.zeros(0), key, {"model": model_key})

    def first_memory(self, memory: Memory, data: Data) -> Memory:
        return data

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return data

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        return data.obs["state"] if isinstance(data.obs, Mapping) else data.obs

    def observe_for_critic(self, data: Data, memory: Memory) -> jax.Array:
        return (data.obs if isinstance(data.obs, Mapping) else {}).get("privileged_state", jnp.zeros(0))

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return data.reward

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return data.done > 0

    def get_logged_terms(self, data: Data) -> Named:
        """Return the scalar metrics. An invalid one becomes 0, unless it may explain a non-finite reward."""
        terms = {}
        for name, value in getattr(data, "metrics", {}).items():
            if isinstance(value, jax.Array) and not value.shape:
                suffix = re.sub(r"^reward[/_]", "", name)
                is_kept = (abs(value.astype(float)) < mujoco.mjMAXVAL) | ~jnp.isfinite(data.reward)
                terms[name if suffix in data.metrics else suffix] = jnp.where(is_kept, value, 0).astype(float)
        return terms

    @property
    def reward_weights(self) -> dict[str, float]:
        """The `reward_config.scales` of a Playground-style configuration."""
        reward_config = getattr(getattr(self.env, "_config", None), "reward_config", None)
        scales = getattr(reward_config, "scales", None)
        items = scales.items() if scales is not None and hasattr(scales, "items") else ()
        return {name: weight for name, weight in items if isinstance(weight, int | float)}

    def get_reward_summands(self, terms: Named) -> Named:
        """Select the terms that have a reward weight, and convert them from Playground's rates per second."""
        return {name: terms[name] * self.dt for name in self.reward_weights if name in terms}

    def get_coordinates(self, state: Any) -> tuple[jax.Array, jax.Array]:
        """Return `qpos` and `qvel`, which are empty for an environment without physics."""
        if hasattr(getattr(state, "data", None), "qpos"):
            return state.data.qpos, state.data.qvel
        if hasattr(getattr(state, "pipeline_state", None), "q"):
            return state.pipeline_state.q, state.pipeline_state.qd
        return jnp.zeros(0), jnp.zeros(0)

    def get_mocap(self, state: Any) -> Named:
        data = getattr(state, "data", getattr(state, "pipeline_state", None))
        return {name: getattr(data, name) for name in ("mocap_pos", "mocap_quat") if hasattr(data, name)}

    @functools.cached_property
    def model(self) -> mujoco.MjModel | None:
        return getattr(getattr(self.env, "sys", self.env), "mj_model", None)

    @property
    def dt(self) -> float:
        return float(self.env.dt) * self.action_repeat

    @property
    def can_terminate(self) -> bool:
        """False for Playground's DeepMind Control Suite, whose `done` only reports NaN."""
        return ".dm_control_suite." not in type(getattr(self.env, "unwrapped", self.env)).__module__

    @property
    def action_range(self) -> tuple[np.ndarray, np.ndarray]:
        """[-1, 1], as in both libraries' trainers."""
        high = np.ones(self.env.action_size, np.float32)
        return -high, high
