"""Inspects a user's `Agent` subclass before compiling: its settings, its validity and its fingerprint."""

import dataclasses
import functools
import importlib.metadata
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from mjx_rwtq.agents import Sac, SacV, make_agent
from mjx_rwtq.agents.base import Agent, unstack_tree
from mjx_rwtq.config import parsers
from mjx_rwtq.config.identifiers import Algorithm, get_base_algorithm
from mjx_rwtq.config.overrides import encode_none, parse_settings
from mjx_rwtq.config.parsers import Field, Parser
from mjx_rwtq.config.renamed import RENAMES, make_rename_error
from mjx_rwtq.config.settings import FIELDS, IDENTITY, Settings, get_group_names, is_used
from mjx_rwtq.errors import InputError
from mjx_rwtq.replay import Batch, ReplayBuffer, ReplayState, Spaces, Transition
from mjx_rwtq.runtime import hardware
from mjx_rwtq.user_code import fingerprint, purity
from mjx_rwtq.user_code.definition import Definition, Fingerprint
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.jaxpr_hash import JaxprHasher, hash_values

_PARSERS: dict[Any, Parser] = {
    bool: parsers.parse_bool,
    int: parsers.IntegerParser(-(2**63), 2**63 - 1),
    float: parsers.FloatParser(),
    str: lambda name, value: str(value),
}
_CLASS_ATTRIBUTES = {"family", "output", "outputs_per_action", "unused_methods"}
_INSTANCE_ATTRIBUTES = {
    *("settings", "spaces", "networks", "actor", "critic", "head", "v"),
    *("actor_optimizer", "critic_optimizer"),
}
# An override under an old name would be ignored silently, so it is an error.
_RENAMED_METHODS = {
    "action": "compute_action",
    "blank_batches": "make_dummy_batches",
    "centred": "center_log_prob",
    "draws": "make_draws",
    "estimates": "estimate_values",
    "follow": "sample_target_policy",
    "log_probability": "compute_log_prob",
    "log_std": "compute_log_std",
    "losses": "compute_losses",
    "mlp": "make_mlp",
    "network": "add_network",
    "optimizer_for": "build_optimizer",
    "overrides": "is_overridden",
    "plain_actor": "default_actor",
    "policy": "get_policy",
    "prepare": "prepare_rollout",
    "shares": "compute_weights",
    "target_critic": "get_target_critic",
    "uncalled": "unused_methods",
    "value": "compute_value",
    "weighted_value": "reduce_ensemble",
}
_LIBRARIES = "jax", "flax", "optax", "mjx-rwtq"
_SCHEDULE_HINT = "fix it. In a schedule use settings.decay_steps; steps is None here, because it may change"
_RESERVED_METRICS = re.compile(r"steps|updates|train_seconds|(diverged_)?episodes|(episode|eval)_.*")


def make_algorithm(definition: Definition, reserved: Collection[str]) -> Algorithm:
    """Read the new settings and the defaults that a class declares. No setting may have a `reserved` name."""
    cls = definition.member
    if not (isinstance(cls, type) and issubclass(cls, Agent)):
        raise InputError(f"{definition.id} is not an algorithm; derive it from mjx_rwtq.agents.Sac")
    if dataclasses.is_dataclass(cls):
        raise InputError(f"{definition.id} must not be a dataclass; its annotations declare settings")
    base = next(base for base in cls.__mro__ if base.__module__.startswith("mjx_rwtq."))
    with wrap_user_errors(f"reading the annotations of {definition.id}"):
        hints = typing.get_type_hints(cls, include_extras=True)
    attributes = {name: x for name, x in inspect.getmembers_static(cls) if not hasattr(x, "__get__")}
    parent = get_base_algorithm(cls.family)
    overrides = {name: attributes[name] for name in FIELDS if name in attributes and is_used(name, parent)}
    # An attribute named like another family's setting is a new setting, even without an annotation.
    hints = {name: type(attributes[name]) for name in (*FIELDS, *RENAMES) if name in attributes} | hints
    try:
        for name, rename in RENAMES.items():
            if name in hints and is_used(rename.new_name, parent):
                raise make_rename_error(name)
        for name, new_name in _RENAMED_METHODS.items():
            if name not in hints and hasattr(cls, name) and hasattr(SacV if base is Sac else base, new_name):
                raise InputError(f"the method {name} was renamed; override {new_name} instead")
        defaults = parse_settings(encode_none(overrides))
        if forbidden := get_group_names(IDENTITY) & set(defaults):
            raise InputError(f"an algorithm cannot set {forbidden.pop()}; use another name")
        fields = {}
        for name, hint in hints.items():
            field = _make_field(definition.name, hint)
            if field is None or name in {*overrides, *_CLASS_ATTRIBUTES} or name.startswith("_"):
                continue
            if name in {*reserved, *_INSTANCE_ATTRIBUTES} or hasattr(base, name) or name != name.lower():
                raise InputError(f"a setting cannot be named {name}; use another lowercase name")
            if name not in attributes:
                raise InputError(f"the setting {name} has no default; add one, as in {name}: int = 2")
            default = None if attributes[name] is None else field.parser(name, attributes[name])
            fields[name] = dataclasses.replace(field, default=default)
    except InputError as error:
        raise InputError(f"{definition.id}: {error}") from error
    defaults = {**parent.defaults, **defaults}
    return Algorithm.create(definition.id, cls.family, defaults, fields=fields, definition=definition)


def _make_field(group: str, hint: Any) -> Field | None:
    """Return the setting for the type annotation `hint`, or None if a flag cannot express that type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        field = _make_field(group, arguments[0])
        return field and dataclasses.replace(field, help=" ".join(map(str, arguments[1:])))
    if origin in (typing.Union, types.UnionType):
        field = _make_field(group, next(option for option in arguments if option is not types.NoneType))
        return field and dataclasses.replace(field, parser=parsers.OptionalParser(field.parser))
    if origin is Literal:
        parser: Parser | None = parsers.LiteralParser(arguments)
    elif origin in (tuple, list) and arguments and arguments[0] in _PARSERS:
        parser = parsers.ListParser(_PARSERS[arguments[0]])
    else:
        parser = _PARSERS.get(hint)
    return None if parser is None else Field(group, None, parser, "")


def compute_algorithm_fingerprint(settings: Settings, spaces: Spaces) -> Fingerprint | None:
    """Validate and hash a user's algorithm. The result depends on neither the device nor `steps`."""
    if settings.algo.is_built_in:
        return None
    definition, computation = settings.algo.definition, JaxprHasher()
    with hardware.compile_only_device(jax.local_devices(backend="cpu")[0]):
        with wrap_user_errors(f"constructing {definition.name}", _SCHEDULE_HINT):
            agent = make_agent(dataclasses.replace(settings, steps=None), spaces)
        key, buffer = jax.random.PRNGKey(0), _call_checked(agent, "make_replay_buffer")
        has_custom_buffer = agent.is_overridden("make_replay_buffer")
        hashes = _hash_buffer(computation, agent, buffer, key) if has_custom_buffer else []
        call_methods = functools.partial(_call_agent_methods, agent, buffer.uses_td_errors)
        hashes += _hash_results(computation, call_methods, key, agent.make_dummy_batches())
    packages = (package for name in _LIBRARIES for package in importlib.metadata.distributions(name=name))
    return {
        "place": definition.register_path(),
        "code": hash_values(hashes),
        "text": fingerprint.hash_source(definition),
        "numbers": hash_values(sorted(computation.user_constant_hashes)),
        "libraries": " ".join(package.version for package in packages),
    }


def _hash_results(computation: JaxprHasher, function: Callable[..., Any], *arguments: Any) -> list[str]:
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return computation.hash_outputs(jaxpr, [str(index) for index in range(len(jaxpr.in_avals))])


def _hash_buffer(computation: JaxprHasher, agent: Agent, buffer: Any, key: jax.Array) -> list[str]:
    """Validate a custom replay buffer, and hash what its methods compute."""
    source, name = f"{type(agent).__name__}.make_replay_buffer", type(buffer).__name__
    if not agent.settings.is_off_policy:
        raise InputError(f"{source} is never called, because PPO is on-policy; remove it")
    if not isinstance(buffer, ReplayBuffer):
        raise InputError(f"{source} must return an instance of mjx_rwtq.replay.ReplayBuffer, not {name}")
    shape = agent.settings.updates_per_round, agent.settings.batch_size

    def call_methods(
        key: jax.Array, state: ReplayState, td_errors: jax.Array, transition: Transition
    ) -> list[Any]:
        _require_no_typed_keys(state, name)
        added = _call_checked(buffer, "add", state, transition)
        batch = _call_checked(buffer, "sample", state, key, shape)
        if not isinstance(batch, Batch) or any(jnp.shape(x)[:2] != shape for x in jax.tree.leaves(batch)):
            raise InputError(f"{name}.sample must return a Batch whose arrays start with the shape {shape}")
        if any(jnp.ndim(x) > 2 for x in jax.tree.leaves((batch.reward, batch.discount, batch.weights))):
            raise InputError(f"reward, discount and weights from {name}.sample must have the shape {shape}")
        if buffer.uses_td_errors and batch.indices is None:
            raise InputError(f"{name}.sample must set Batch.indices, which update_extra receives")
        updated = state._replace(extra=_call_checked(buffer, "update_extra", state, batch.indices, td_errors))
        for method, result in ("add", added), ("update_extra", updated):
            if _get_tree_spec(result) != _get_tree_spec(state):
                raise InputError(f"{name}.{method} must preserve the state's structure, shapes and dtypes")
        return [buffer.init_extra(), added, batch, updated.extra]

    with wrap_user_errors(f"{name}.init_extra"):
        state = jax.eval_shape(lambda: purity.call_with_purity_check(buffer, "init"))
    return _hash_results(computation, call_methods, key, state, jnp.zeros(shape), buffer.make_dummy_row())


def _call_agent_methods(agent: Agent, uses_td_errors: bool, key: jax.Array, batches: Any) -> list[Any]:
    """Validate each method that training calls, and return the results that enter the fingerprint."""
    name = type(agent).__name__
    learner, keys = _call_checked(agent, "init", key), jax.random.split(key, 2)
    _require_no_typed_keys(learner, name)
    observation = batches.observation.reshape(-1, agent.spaces.observation_size)[jnp.arange(2)]
    action = _call_checked(agent, "act", learner, observation, keys)
    updated, metrics = _call_checked(
        agent, "update", learner, batches, _call_checked(agent, "make_draws", key)
    )
    if _get_tree_spec(updated) != _get_tree_spec(learner):
        raise InputError(f"{name}.update must return a state with the structure, shapes and dtypes of init's")
    for metric, value in metrics.items():
        if jnp.shape(value):
            raise InputError(f"the metric {metric} of {name} must be a scalar; take its mean")
        if _RESERVED_METRICS.fullmatch(metric):
            raise InputError(f"the metric name {metric} is reserved; rename it in {name}")
    # These two are only diagnostics, so they do not enter the fingerprint.
    _call_checked(agent, "estimate_values", learner, observation, action)
    _call_checked(agent, "sample_target_policy", learner, observation, keys)
    policy = _call_checked(agent, "get_policy", learner)
    results = [updated, action, _call_checked(agent, "policy_outputs", policy, observation)]
    if hasattr(agent, "prepare_rollout"):
        reward = observation[:, 0]
        step = Transition(observation, action, reward, observation, reward > 0, reward > 1)
        rollout = jax.tree.map(lambda x: jnp.stack([x, x]), step)
        results.append(_call_checked(agent, "prepare_rollout", learner, rollout))
    if uses_td_errors:
        results.append(_call_checked(agent, "compute_td_errors", learner, unstack_tree(batches)[0], key))
    return results


def _require_no_typed_keys(state: Any, name: str) -> None:
    if any(jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state)):
        raise InputError(f"{name}'s state holds a typed key, which cannot be saved; use jax.random.PRNGKey")


def _call_checked(owner: Any, method: str, *arguments: Any) -> Any:
    """Call a user's method, check that it is pure, and report an error with its source line."""
    with wrap_user_errors(f"{type(owner).__name__}.{method}"):
        return purity.call_with_purity_check(owner, method, *arguments)


def _get_tree_spec(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
