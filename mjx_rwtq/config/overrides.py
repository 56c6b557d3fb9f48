"""Parses a user's overrides, and merges them with a config file, a resumed run or a fine-tuned run."""

import logging
from collections.abc import Mapping
from typing import Any

from mjx_rwtq.config.defaults import Values, fill_defaults
from mjx_rwtq.config.identifiers import get_base_algorithm, is_same_task
from mjx_rwtq.config.parsers import Field
from mjx_rwtq.config.renamed import RENAMES, make_rename_error
from mjx_rwtq.config.settings import (
    BUDGET,
    FIELDS,
    IDENTITY,
    LOGGING,
    NETWORKS,
    Settings,
    create_settings,
    get_group_names,
    is_used,
)
from mjx_rwtq.errors import InputError, make_unknown_name_error

_log = logging.getLogger(__name__)
# These never change what is learned up to a given step. Backends differ only in rounding.
_ADJUSTABLE_ON_RESUME = get_group_names(BUDGET, LOGGING) | {"physics"}
# Trained weights are valid only under the same values of these.
_BOUND_TO_WEIGHTS = (get_group_names(NETWORKS) - {"precision"}) | {
    *("critics", "bins", "action_gain", "value_network", "model_layers"),
    *("observed_values", "normalize_observations", "reward_shift", "normalize_rewards"),
}
_OBSERVATION_GROUPS = {"actor_groups", "critic_groups"}
_TUNED_FOR_TASK = {"observed_values", "reward_shift"}
# These are in terms of one task's observation, reward or time.
_TASK_SPECIFIC = _OBSERVATION_GROUPS | _TUNED_FOR_TASK | {"target_return", "episode_steps", "options"}


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse_settings(overrides: Values, custom_fields: Mapping[str, Field] = {}) -> dict[str, Any]:
    """Validate names and values. None is skipped, and "none" or "" clears an optional setting."""
    fields, values = FIELDS | dict(custom_fields), dict[str, Any]()
    for key, value in overrides.items():
        name = normalize_key(key)
        if name not in fields:
            raise (
                make_rename_error(name)
                if name in RENAMES
                else make_unknown_name_error("setting", str(key), fields)
            )
        if name in values:
            raise InputError(f"{name} is set twice; keep one")
        if fields[name].default is None and isinstance(value, str) and value.strip().lower() in ("", "none"):
            values[name] = None
        elif value is not None:
            values[name] = fields[name].parser(name, value)
    if "rho" in values:
        values.setdefault("reducer", "fixed")
    return values


def encode_none(values: Values) -> dict[str, Any]:
    """Replace None with "none", because `parse_settings` skips None and TOML cannot store it."""
    return {name: "none" if value is None else value for name, value in values.items()}


def check_rho_is_used(values: Values) -> None:
    if "rho" in values and values["reducer"] != "fixed":
        raise InputError(
            f"rho is the weight of the fixed reducer, but the reducer is {values['reducer']}; remove one"
        )


def merge_overrides(base: Values, overrides: Values) -> dict[str, Any]:
    """Merge `overrides` into `base`. A different algorithm resets the settings that define either one."""
    algos = {values["algo"] for values in (base, overrides) if "algo" in values}
    reset = {name for algo in algos for name in (*algo.defaults, *algo.fields)} if len(algos) > 1 else set()
    if "reducer" in reset or overrides.get("reducer", "fixed") != "fixed":
        reset.add("rho")
    values = {name: value for name, value in base.items() if name not in reset} | dict(overrides)
    if "options" in overrides:
        values["options"] = dict(sorted({**base.get("options", {}), **overrides["options"]}.items()))
    return values


def resolve_resume_settings(saved: Settings, overrides: Values) -> Settings:
    fixed_names = set(overrides) - _ADJUSTABLE_ON_RESUME
    _check_unchanged(saved, overrides, fixed_names, "the run", "remove them, or choose another --run")
    # A new budget replaces the old time limit and target return, which may have ended the run.
    cleared = dict.fromkeys(("max_seconds", "target_return") if _sets_budget(overrides) else ())
    adjusted = {name: overrides[name] for name in _ADJUSTABLE_ON_RESUME & set(overrides)}
    return create_settings(saved.values | cleared | adjusted, saved.task_defaults, saved.resolved_on)


def resolve_finetune_settings(source: Settings, overrides: Values) -> dict[str, Any]:
    """Merge `overrides` into the settings that a run initialized from `source` must share with it."""
    bound_names, reset_values = set(_BOUND_TO_WEIGHTS), {}
    # A changed task may have other names for the same inputs, so the inherited groups can be overridden.
    if not is_same_task(overrides.get("task", source.task), source.task):
        # Another task has another reward, and the weights are padded to its whole observation.
        bound_names -= _OBSERVATION_GROUPS | _TUNED_FOR_TASK
        reset_values = {"observed_values": 0, "options": {}}
    elif _changes_options(source.values, overrides):
        tuned_names = _TUNED_FOR_TASK & _find_unchanged(source.values, source.task_defaults)
        bound_names -= _OBSERVATION_GROUPS | tuned_names
    _check_unchanged(source, overrides, bound_names & set(overrides), "init_from", "remove them")
    # The defaults of a user's class count as overrides. Only a built-in algorithm may change the critics.
    algo = overrides.get("algo", source.algo)
    algo_overrides = {
        name: value for name, value in algo.defaults.items() if name in bound_names and algo != source.algo
    }
    if not algo.is_built_in:
        algo_overrides = dict(algo_overrides.items() - get_base_algorithm(algo.family).defaults.items())
        names = algo_overrides.keys() - overrides.keys()
        _check_unchanged(source, algo_overrides, names, "init_from", f"change them in {algo}")
    names = {"task", "options", "algo", "preset", *bound_names, *_OBSERVATION_GROUPS, *source.custom_values}
    inherited = {name: source.values[name] for name in sorted(names) if is_used(name, source.algo)}
    # These survive a change of algorithm, which otherwise resets its defining settings.
    bound = {name: inherited[name] for name in bound_names & inherited.keys() - algo_overrides.keys()}
    return bound | merge_overrides(inherited | reset_values, overrides)


def merge_run_config(
    config: Values, flags: Values, written_for: Values, device: str, task_defaults: Values
) -> dict[str, Any]:
    """Merge `flags` into `config`, a run's `config.toml` that was passed as `--config`.

    The file lists every value, including defaults, so unchanged it repeats the run. `written_for` holds the
    run's task, algo, preset and steps from before any edit to the file. With `device` and `task_defaults`,
    it determines the run's defaults, and a value that differs from its default is explicit.
    """
    if {**written_for, **config, **flags}["preset"] != written_for["preset"]:
        raise InputError(
            f"the config file holds the values of the {written_for['preset']} preset; "
            "remove --config or the other preset"
        )
    identity = {name: written_for[name] for name in ("task", "algo", "preset")}
    defaults = fill_defaults(identity, device, task_defaults)
    # A cleared setting has no line in the file, though the task may have a default for it.
    cleared = {name: None for name, field in FIELDS.items() if field.default is None}
    values = {**cleared, **config, "algo": written_for["algo"]}
    if _has_edited_rho(values) and "reducer" not in flags:
        flags = {"rho": values["rho"], "reducer": "fixed", **flags}
    stale = _find_stale_names(
        values | {"algo": config.get("algo", written_for["algo"])},
        flags,
        written_for,
        defaults,
        task_defaults,
    )
    kept = {name: value for name, value in values.items() if name not in stale}
    # An algorithm edited into the file resets its defining settings, except for those that were edited too.
    explicit = {name: value for name, value in kept.items() if value != defaults.get(name)}
    explicit["algo"] = config.get("algo", written_for["algo"])
    return merge_overrides(merge_overrides(kept, explicit), flags)


def _find_stale_names(
    values: Values, flags: Values, written_for: Values, defaults: Values, task_defaults: Values
) -> set[str]:
    """Return the settings of a run's config that were derived from a task or a budget that has changed."""
    requested, stale = {**written_for, **values, **flags}, set()
    is_other_task = not is_same_task(requested["task"], written_for["task"])
    if is_other_task:
        stale |= _find_unchanged(values, defaults) - get_group_names(IDENTITY)
        if not is_same_task(requested["task"], values.get("task", requested["task"])):
            stale |= _TASK_SPECIFIC  # If the file names the new task, these may have been edited for it.
        _log.info("The settings specific to %s are replaced by this task's defaults.", written_for["task"])
    elif _changes_options(values, flags):
        stale |= _find_unchanged(values, task_defaults)
    if requested["algo"].is_model_based != written_for["algo"].is_model_based:
        stale |= _find_unchanged(values, defaults) - get_group_names(IDENTITY)
    if _sets_budget(flags):
        stale |= {"max_seconds", "target_return"}
    if flags.get("max_seconds"):
        stale.add("steps")
    decay_follows_steps = values.get("decay_steps") in (defaults["decay_steps"], written_for["steps"])
    if decay_follows_steps and (is_other_task or requested["steps"] != written_for["steps"]):
        stale.add("decay_steps")
    return stale


def _sets_budget(overrides: Values) -> bool:
    return any(overrides.get(name) is not None for name in get_group_names(BUDGET))


def _changes_options(base: Values, overrides: Values) -> bool:
    return base.get("options", {}) | overrides.get("options", {}) != base.get("options", {})


def _find_unchanged(values: Values, defaults: Values) -> set[str]:
    """Return the names in `defaults` that have the same value in `values`."""
    return {name for name, default in defaults.items() if values.get(name) == default}


def _has_edited_rho(values: Values) -> bool:
    """Return whether `rho` was edited in the file, which implies the fixed reducer as `--rho` does."""
    if values.get("rho") in (None, FIELDS["rho"].default):
        return False
    if values["reducer"] == values["algo"].defaults.get("reducer"):
        return True
    check_rho_is_used(values)
    return False


def _check_unchanged(saved: Settings, overrides: Values, names: set[str], owner: str, hint: str) -> None:
    requested = {**overrides, "options": {**saved.options, **overrides.get("options", {})}}
    changes = [
        f"{name} is {saved.values[name]!r}, not {overrides[name]!r}"
        for name in sorted(names)
        if is_used(name, saved.algo) and requested[name] != saved.values[name]
    ]
    if changes:
        raise InputError(f"{owner} has other settings ({'; '.join(changes)}); {hint}")
