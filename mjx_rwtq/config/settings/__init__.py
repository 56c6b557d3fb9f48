"""The built-in settings: those of every algorithm, and a subclass for each algorithm family."""

from collections.abc import Mapping
from typing import Any

from mjx_rwtq.config.identifiers import Algorithm
from mjx_rwtq.config.settings import families
from mjx_rwtq.config.settings.common import (
    BUDGET,
    EPISODES,
    IDENTITY,
    LEARNER,
    LOGGING,
    NETWORKS,
    NUM_ENVS,
    PHYSICS,
    SEED,
    SIMULATORS,
    WHICH,
    Settings,
)
from mjx_rwtq.config.settings.schema import FIELDS, get_group_names

__all__ = ["FIELDS", "Settings", "create_settings", "get_group_names", "is_used"]
__all__ += ["BUDGET", "IDENTITY", "LEARNER", "LOGGING", "NETWORKS"]  # Groups of settings.
__all__ += ["EPISODES", "NUM_ENVS", "PHYSICS", "SEED", "SIMULATORS", "WHICH"]  # Parsers of API arguments.

_CLASS_BY_FAMILY: dict[str, type[Settings]] = {
    "sac": families.SacSettings,
    "td3": families.Td3Settings,
    "ppo": families.PpoSettings,
    "model-based": families.ModelBasedSettings,
    "dqn": families.DqnSettings,
}


def create_settings(
    values: Mapping[str, Any], task_defaults: Mapping[str, Any] = {}, resolved_on: str = "cpu"
) -> Settings:
    """Invert `Settings.values`. The settings of other algorithm families are ignored."""
    algo = values.get("algo", Settings.algo)
    cls = _CLASS_BY_FAMILY[algo.family]
    built_in = {name: values[name] for name in FIELDS if name in values and name in cls.__dataclass_fields__}
    custom = {name: values.get(name, field.default) for name, field in algo.fields.items()}
    return cls(**built_in, custom_values=custom, task_defaults=task_defaults, resolved_on=resolved_on)


def is_used(name: str, algo: Algorithm) -> bool:
    return name in algo.fields or (
        name in FIELDS and name in _CLASS_BY_FAMILY[algo.family].__dataclass_fields__
    )
