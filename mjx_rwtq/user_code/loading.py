"""Validates a task's options and instantiates it: a built-in task, a user's, or an external environment."""

import contextlib
import importlib.metadata
import inspect
import io
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from packaging.version import Version

import rwtq_envs
from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.user_code.definition import Definition
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.task_trace import UserEnvAdapter
from rwtq_envs.adapter import ExternalEnvAdapter, Randomizer, is_external_env
from rwtq_envs.gymnasium_task import GymnasiumTask
from rwtq_envs.mujoco_warnings import filter_model_warnings
from rwtq_envs.task import Task

_INSTALL_PLAYGROUND = "`pip install 'playground>=0.2,<1'`"
_ANY_NUMBER = object()  # As an option's default, it accepts both integers and floats without conversion.


def load_built_in_task(task_id: str, options: Mapping[str, Any]) -> Task:
    if issubclass(cls := rwtq_envs.get_task_class(task_id), GymnasiumTask):
        for name in options.keys() & rwtq_envs.CAMERA_KEYWORDS:
            raise InputError(f"the option {name} affects only rendering; remove it, or pass it to make_vec")
        kwargs = _validate_options(task_id, options, cls.default_options())
    else:
        kwargs = _validate_factory_options(task_id, options, cls)
    try:
        return rwtq_envs.load(task_id, **kwargs)
    except (ValueError, rwtq_envs.MissingModelError) as error:
        raise InputError(str(error)) from error


def load_user_task(definition: Definition, options: Mapping[str, Any]) -> Task:
    """Load a task or an external environment. `definition` names its class, a factory, or an instance."""
    member, (file, _, name) = definition.member, definition.id.rpartition(":")
    if callable(member):
        kwargs = _validate_factory_options(name, options, member)
        hint = "check it and its options" if options else "pass any required arguments with --option"
        with wrap_user_errors(f"{name}()", hint):
            member = member(**kwargs)
    else:
        _validate_options(name, options, {})
    if isinstance(member, Task):
        return member
    if is_external_env(member):
        return UserEnvAdapter(member)
    raise InputError(
        f"{name} in {file} is not a task; derive it from rwtq_envs.task.Task, "
        "or pass a Brax or MuJoCo Playground environment"
    )


def load_suite_task(task_id: str, options: Mapping[str, Any], is_legacy: bool) -> Task:
    """Load `brax:NAME` or `playground:NAME`. A legacy task has no action repeat or domain randomization."""
    suite, _, name = task_id.rpartition(":")
    if suite == "brax":
        return ExternalEnvAdapter(_load_brax_env(name, options))
    env, randomizer = _load_playground_env(name, options)
    return ExternalEnvAdapter(env, None if is_legacy else randomizer, use_action_repeat=not is_legacy)


def _load_brax_env(name: str, options: Mapping[str, Any]) -> Any:
    from brax import envs

    if classes := getattr(envs, "_envs", None):  # This registry is private, so only validation relies on it.
        name = _match_name("Brax environment", name, classes)
        options = _validate_factory_options(f"brax:{name}", options, classes[name])
    hint = "check that brax.envs.get_environment works"
    with wrap_user_errors(f"loading {name}", hint), filter_model_warnings():
        warnings.filterwarnings("ignore", message="Brax System")  # Its deprecation notice.
        return envs.get_environment(name, **{"backend": "mjx", **options})  # The others fail on MuJoCo 4.


def _load_playground_env(name: str, options: Mapping[str, Any]) -> tuple[Any, Randomizer | None]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if Version(version := importlib.metadata.version("playground")).major >= 1:
            raise InputError(
                f"playground {version} is for PyTorch and has no JAX environments; run {_INSTALL_PLAYGROUND}"
            )
    try:
        from mujoco_playground import registry
    except ImportError as error:
        raise InputError(f"MuJoCo Playground is missing; install it with {_INSTALL_PLAYGROUND}") from error
    name = _match_name("Playground environment", name, registry.ALL_ENVS)
    hint = "check that mujoco_playground.registry.load works"
    with wrap_user_errors(f"loading {name}", hint), filter_model_warnings():
        defaults = dict(_flatten_config(registry.get_default_config(name)))
        overrides = {"impl": "jax"} if defaults.pop("impl", None) else {}
        overrides |= _validate_options(f"playground:{name}", options, defaults)
        env = registry.load(name, config_overrides=overrides or None)
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a message if there is no randomizer.
        return env, registry.get_domain_randomizer(name)


def _flatten_config(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if hasattr(value, "items"):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _match_name(description: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the valid name that equals `name`, ignoring case."""
    if match := {valid.lower(): valid for valid in valid_names}.get(name.lower()):
        return match
    raise make_unknown_name_error(description, name, valid_names)


def _validate_options(task: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Reject unknown options, and convert each of the others to the type of its default."""
    for name in options:
        if not defaults:
            raise InputError(f"{task} takes no options; remove {name}")
        if name not in defaults:
            raise make_unknown_name_error(f"option of {task}", name, defaults)
    return {key: _convert_value(f"the option {key}", value, defaults[key]) for key, value in options.items()}


def _validate_factory_options(task: str, options: Mapping[str, Any], factory: Callable) -> dict[str, Any]:
    """Validate `options` against a signature. A class is assumed to forward `**kwargs` to its base class."""
    if not options:
        return {}
    defaults: dict[str, Any] = {}
    has_kwargs = False
    for candidate in factory.__mro__[:-1] if isinstance(factory, type) else [factory]:
        if isinstance(candidate, type) and "__init__" not in vars(candidate):
            continue
        parameters = inspect.signature(candidate).parameters.values()
        keywords = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        defaults = {parameter.name: _get_typed_default(parameter) for parameter in keywords} | defaults
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            return _validate_options(task, options, defaults)
        has_kwargs = True
    if hasattr(factory, "default_options"):  # The `**kwargs` reach `GymnasiumTask.__init__`.
        return _validate_options(task, options, factory.default_options() | defaults)
    return _validate_options(task, options, dict.fromkeys(options) | defaults if has_kwargs else {})


def _get_typed_default(parameter: inspect.Parameter) -> Any:
    """Return the default. An integer also admits floats, unless the parameter is annotated as `int`."""
    if type(parameter.default) is int and parameter.annotation not in (int, "int"):
        return _ANY_NUMBER
    return parameter.default


def _convert_value(label: str, value: Any, default: Any) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if isinstance(default, bool):
        is_valid, expected = isinstance(value, bool), "true or false"
    elif isinstance(default, int):
        is_valid, expected = is_number and float(value).is_integer(), "an integer"
    elif isinstance(default, float) or default is _ANY_NUMBER:
        is_valid, expected = is_number, "a number"
    elif isinstance(default, str):
        is_valid, expected = isinstance(value, str), "a string"
    elif isinstance(default, list | tuple):
        is_valid, expected = isinstance(value, list | tuple), f"a list such as {list(default)}"
    else:
        return value
    if not is_valid:
        raise InputError(f"{label} must be {expected}, not {value!r}")
    if isinstance(default, list | tuple) and default and all(type(item) in (int, float) for item in default):
        value = [_convert_value(f"each value of {label}", item, _ANY_NUMBER) for item in value]
    return type(default)(value) if type(default) in (int, float, list, tuple) else value
