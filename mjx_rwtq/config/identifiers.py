"""Identifiers of tasks and algorithms: a built-in name, `file.py:Name`, or `suite:NAME` for a task."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import rwtq_envs
from mjx_rwtq.config.parsers import ChoiceParser, Field, parse_string
from mjx_rwtq.errors import InputError, make_unknown_name_error

SUITES = ("brax", "playground")


class Algorithm(str):
    """The name of an algorithm, with its agent family and its settings as attributes."""

    family: str
    defaults: Mapping[str, Any]  # Its defaults for built-in settings.
    fields: Mapping[str, Field]  # The custom settings that a user's class adds.
    definition: Any = None  # The user's class. It is not loaded for a run that is only read.
    source_name: str = ""  # `file.py:Name` as the user passed it, including any directory.

    @staticmethod
    def create(name: str, family: str, defaults: Any, **attributes: Any) -> "Algorithm":
        algorithm = Algorithm(name)
        vars(algorithm).update({"family": family, "defaults": defaults, "fields": {}, **attributes})
        return algorithm

    @property
    def is_built_in(self) -> bool:
        return self in ALGORITHMS

    @property
    def is_model_based(self) -> bool:
        return self.family == "model-based"

    @property
    def declared_names(self) -> list[str]:
        """The settings that a user's class declares."""
        return [] if self.is_built_in else [*self.defaults, *self.fields]


ALGORITHMS: dict[str, Algorithm] = {
    name: Algorithm.create(name, family, defaults)
    for name, family, defaults in [
        ("sac-rwtq", "sac", {"critics": 3, "reducer": "random-weighted"}),
        ("sac", "sac", {"critics": 2, "reducer": "min"}),
        ("sac-rw2q", "sac", {"critics": 2, "reducer": "random-weighted"}),
        ("sac-rw4q", "sac", {"critics": 4, "reducer": "random-weighted"}),
        ("mb-rwtq", "model-based", {"critics": 3, "reducer": "random-weighted"}),
        ("td3", "td3", {"critics": 2, "reducer": "min", "policy_delay": 2}),
        ("ddpg", "td3", {"critics": 1, "reducer": "min", "policy_delay": 1, "target_noise": 0.0}),
        ("ppo", "ppo", {}),
        ("dqn", "dqn", {"critics": 1, "double_q": False}),
        ("double-dqn", "dqn", {"critics": 1, "double_q": True}),
    ]
}


def get_base_algorithm(family: str) -> Algorithm:
    """Return the built-in algorithm whose defaults a subclass of the family's agent inherits."""
    return next(algorithm for algorithm in ALGORITHMS.values() if algorithm.family == family)


def parse_algorithm(name: str, value: Any) -> Algorithm:
    """Parse an algorithm's name. `file.py:Name` gives a placeholder, because parsing must run no code."""
    if isinstance(value, Algorithm):
        return value
    text = str(value).strip()
    if get_source_file(text) and text.rpartition(":")[2].isidentifier():
        return Algorithm.create(get_stored_id(text), "sac", {}, source_name=text)
    if not isinstance(value, str) or ":" in text or text.endswith(".py"):
        raise InputError(
            f"{text!r} does not name an algorithm; pass a Python file and its class, as in redq.py:Redq"
        )
    return ALGORITHMS[ChoiceParser(tuple(ALGORITHMS))(name, text)]


def parse_task(name: str, value: Any) -> str:
    """Parse a task's name. A built-in id is case-insensitive, and its version defaults to the newest."""
    if hasattr(value, "reset") and not isinstance(value, type):
        raise InputError(
            f"{name} must be a string or a class, not an instance; pass its arguments as options"
        )
    text = parse_string(name, str(value) if isinstance(value, PurePath) else value)
    source, _, member = text.rpartition(":")
    if source.lower() in SUITES and member:
        return f"{source.lower()}:{member}"
    if get_source_file(text) and member.isidentifier():
        return text
    if source or text.lower().endswith((".py", ".xml")):
        raise InputError(
            f"{text!r} does not name a task; pass a Python file and its class, as in robot.py:Robot"
        )
    matches = [
        task for task in rwtq_envs.CATALOG if text.lower() in (task.lower(), strip_version(task).lower())
    ]
    if not matches:
        raise make_unknown_name_error("task", text, rwtq_envs.CATALOG)
    return max(matches)


def get_source_file(name: str) -> str | None:
    source = name.rpartition(":")[0]
    return source if source.endswith(".py") else None


def get_stored_id(name: str) -> str:
    """Return `name` without its file's directory, as runs and policies store it."""
    file = get_source_file(name)
    return PurePath(file).name + name.removeprefix(file) if file else name


def strip_version(task: str) -> str:
    """Return a built-in id without its `-vN` suffix, and any other name unchanged."""
    return task.rpartition("-v")[0] if task in rwtq_envs.CATALOG else task


def is_same_task(name: str, other: str) -> bool:
    """Compare two task names, ignoring versions and directories."""
    return strip_version(get_stored_id(name)) == strip_version(get_stored_id(other))
