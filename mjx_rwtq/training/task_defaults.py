"""The default hyperparameters of a task: derived from its properties, then overridden by `Task.settings`."""

import logging
from collections.abc import Mapping
from typing import Any

from mjx_rwtq.config import defaults, settings
from mjx_rwtq.config.identifiers import Algorithm
from mjx_rwtq.config.overrides import encode_none, parse_settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.sim.models import load_original_model
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from rwtq_envs.adapter import ExternalEnvAdapter
from rwtq_envs.task import (
    Task,
    find_defining_class,
    is_built_in_class,
    is_inherited_from_built_in,
    overrides_method,
)

_log = logging.getLogger(__name__)
# These select the task and define the algorithm, so a task cannot set them.
_FORBIDDEN_SETTINGS = (settings.get_group_names(settings.IDENTITY) - {"algo"}) | {
    "critics",
    "reducer",
    "rho",
    "double_q",
}
_MIN_PENALTIES_FOR_CURRICULUM = 5


def compute_task_defaults(task: Task, platform: str, algo: Algorithm | None = None) -> dict[str, Any]:
    """Return the defaults for `algo`, or else for the algorithm that the task names, or else for SAC-RWTQ."""
    if not isinstance(task, ExternalEnvAdapter):
        load_original_model(task)  # Raises for an invalid model, step duration or episode length.
    declared = _parse_declared_settings(task)
    if declared and not is_built_in_class(type(task)) and is_inherited_from_built_in(task, "settings"):
        values = ", ".join(f"{name}={value}" for name, value in declared.items())
        parent = find_defining_class(task, "settings").__name__
        _log.info(
            "%s inherits these default hyperparameters from %s: %s.", type(task).__name__, parent, values
        )
    has_dt = not isinstance(task, ExternalEnvAdapter) or hasattr(task.env, "dt")
    with wrap_user_errors("reading the task's dt, episode length and actions"):
        weights = task.reward_weights.values() if isinstance(task, ExternalEnvAdapter) else ()
        traits = defaults.TaskTraits(
            (has_dt and float(task.dt)) or defaults.TaskTraits().dt,
            declared.get("episode_steps") or int(task.episode_steps),
            len(task.action_bounds[0]),
            task.can_terminate,
            overrides_method(task, "guide"),
            declared.get("guidance", defaults.TaskTraits().guidance),
            sum(weight < 0 for weight in weights) >= _MIN_PENALTIES_FOR_CURRICULUM,
        )
    return (
        defaults.derive_defaults(traits, platform, algo or declared.get("algo", settings.Settings.algo))
        | declared
    )


def _parse_declared_settings(task: Task) -> dict[str, Any]:
    label = f"{type(task).__name__}.settings"
    with wrap_user_errors(label):
        raw_values = task.settings
    if not isinstance(raw_values, Mapping):
        raise InputError(
            f'{label} must be a dictionary, such as {{"steps": "2M"}}; rename any other use of it'
        )
    try:
        declared = parse_settings(encode_none(raw_values))
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    for name in declared:
        if name in _FORBIDDEN_SETTINGS:
            raise InputError(f"{label}: {name} cannot be set by a task; pass it to train")
    if not declared.get("algo", settings.Settings.algo).is_built_in:
        raise InputError(f"{label}: algo must be a built-in algorithm; pass your own to train")
    return declared
