"""Declares settings. Flags, TOML keys, limits and the settings page are generated from the declarations.

A new setting needs a default that preserves older runs, and a `since` above all the others.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, dataclass_transform

from mjx_rwtq.config.parsers import Field, Parser

FIELDS: dict[str, Field] = {}  # The built-in settings of all algorithms.


def define(default: Any, parser: Parser, help: str, details: str = "", since: int = 1) -> Any:
    return Field("", default, parser, help, details, since)


def define_rate(default: Any, parser: Parser, help: str, details: str = "", since: int = 1) -> Any:
    """Define a rate or a weight. It is a leaf of the training state, so changing it compiles nothing."""
    return Field("", default, parser, help, details, since, is_traced=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def define_group[T](title: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that makes a frozen dataclass, and adds its settings to `FIELDS`."""

    def register_class(cls: type[T]) -> type[T]:
        for name, field in list(vars(cls).items()):
            if isinstance(field, Field):
                FIELDS[name] = dataclasses.replace(field, group=title)
                is_mutable = isinstance(field.default, dict)
                setattr(cls, name, dataclasses.field(default_factory=dict) if is_mutable else field.default)
        return dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    return register_class


def get_group_names(*groups: str) -> set[str]:
    return {name for name, field in FIELDS.items() if field.group in groups}
