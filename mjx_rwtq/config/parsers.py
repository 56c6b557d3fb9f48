"""Parsers for one value, which may come from a flag, a TOML file or a Python argument."""

import contextlib
import math
import numbers
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, Protocol

from mjx_rwtq.errors import InputError, make_unknown_name_error

_COUNT = re.compile(r"([-+]?(?=\.?\d)[\d_]*(?:\.\d[\d_]*)?(?:e[-+]?\d{1,2})?) ?([kmb]?)", re.IGNORECASE)
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class Parser(Protocol):
    def __call__(self, name: str, value: Any) -> Any:
        """Return the validated `value`, or raise an `InputError` that mentions `name`."""


@dataclass(frozen=True)
class Field:
    """The schema of a setting, from which its flag, TOML key, help and manual entry are generated."""

    group: str
    default: Any
    parser: Parser
    help: str
    details: str = ""  # Shown only in the manual.
    since: int = 1  # The settings version that added it. Older runs get `default`.
    is_traced: bool = False  # Whether it is an argument of the compiled program instead of a constant.


@dataclass(frozen=True)
class IntegerParser:
    minimum: int = 1
    maximum: int = 10**12

    def __call__(self, name: str, value: Any) -> int:
        text = str(value).strip()
        match = _COUNT.fullmatch(text)
        # "10.000" is ambiguous: ten or ten thousand, depending on the locale.
        if match and not re.fullmatch(r"\d+\.\d{3}", text):
            count = Decimal(match[1]) * _MULTIPLIERS[match[2].lower()]
            if count == int(count):
                if not self.minimum <= count <= self.maximum:
                    raise InputError(f"{name} must be from {self.minimum:,} to {self.maximum:,}, not {text}")
                return int(count)
        raise InputError(f"{name} must be an integer such as 64, 1_000, 1e6 or 1M, not {value!r}")


@dataclass(frozen=True)
class FloatParser:
    minimum: float = -math.inf
    maximum: float = math.inf
    excludes_minimum: bool = False

    def __call__(self, name: str, value: Any) -> float:
        try:
            if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
                raise ValueError
            number = float(Fraction(value) if isinstance(value, str) and "/" in value else value)
        except (ValueError, ZeroDivisionError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{name} must be a finite number such as 0.5 or 3e-4, not {value!r}")
        if not self.minimum <= number <= self.maximum or (self.excludes_minimum and number == self.minimum):
            lower = f"{'above' if self.excludes_minimum else 'at least'} {self.minimum:g}"
            raise InputError(f"{name} must be {lower} and at most {self.maximum:g}, not {value}")
        return number


def make_positive_parser(maximum: float) -> FloatParser:
    return FloatParser(0, maximum, excludes_minimum=True)


@dataclass(frozen=True)
class LiteralParser:
    """Matches options of any type by their string form."""

    options: tuple[Any, ...]

    def __call__(self, name: str, value: Any) -> Any:
        by_text = {str(option): option for option in self.options}
        if (text := self._normalize_text(str(value).strip())) not in by_text:
            raise make_unknown_name_error(name, str(value), by_text)
        return by_text[text]

    def _normalize_text(self, text: str) -> str:
        return text


class ChoiceParser(LiteralParser):
    """Ignores letter case, and treats "_" as "-"."""

    def _normalize_text(self, text: str) -> str:
        return text.lower().replace("_", "-")


@dataclass(frozen=True)
class ListParser:
    parser: Parser
    separator: str = r"[,\s]"  # A regular expression.

    def __call__(self, name: str, value: Any) -> tuple[Any, ...]:
        items = value
        if isinstance(value, str):
            parts = re.split(self.separator, _strip_brackets(value.strip()))
            items = [part.strip() for part in parts if part.strip()]
        if not isinstance(items, Sequence):
            raise InputError(f"{name} must be a list, such as 1,2, not {value!r}")
        return tuple(self.parser(f"each of {name}", item) for item in items)


def _strip_brackets(text: str) -> str:
    return text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text


@dataclass(frozen=True)
class OptionalParser:
    parser: Parser

    def __call__(self, name: str, value: Any) -> Any:
        return None if str(value).strip().lower() == "none" else self.parser(name, value)


def parse_bool(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return text == "true"


def parse_string(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be a non-empty string, not {value!r}")
    return value.strip()


def parse_widths(name: str, value: Any) -> tuple[int, ...]:
    widths = ListParser(IntegerParser(2, 16_384), r"[,\sx]")(name, value)
    if not 1 <= len(widths) <= 16:
        raise InputError(f"{name} must list 1 to 16 layer widths, such as 256,256, not {value!r}")
    return widths


def parse_address(name: str, value: Any) -> str:
    match = re.fullmatch(r"\S+:(\d{1,5})", parse_string(name, value))
    if not match or not 0 < int(match[1]) < 2**16:
        raise InputError(f"{name} must be a host and a port, such as node1:29500, not {value!r}")
    return match[0]


def format_value(value: Any) -> str:
    """Return the string that the value's parser reads back exactly."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value:_}" if value >= 10_000 else str(value)
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "none" if value in (None, "", {}) else str(value)


def parse_options(name: str, value: Any) -> dict[str, Any]:
    """Parse task options, from `NAME=VALUE` strings or a mapping. Nested keys are joined with dots."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        pairs = list(map(_parse_assignment, value))
    elif isinstance(value, Mapping):
        pairs = list(_flatten_table(value))
    else:
        raise InputError(f"{name} must be a table of names and values, not {value!r}")
    options: dict[str, Any] = {}
    for key, option in pairs:
        if key in options:
            raise InputError(f"the option {key} is set twice; keep one")
        options[key] = _to_toml_value(key, option)
    return dict(sorted(options.items()))


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, _, text = (part.strip() for part in assignment.partition("="))
    if not key or not text:
        raise InputError(f"an option is written NAME=VALUE, as in ctrl_cost_weight=0.2, not {assignment!r}")
    return key.replace("-", "_"), _parse_literal(key, text)


def _parse_literal(name: str, value: str) -> Any:
    """Parse a TOML or Python literal, or a comma-separated list. Anything else stays a string."""
    for parse in partial(parse_bool, name), int, float, lambda text: tomllib.loads(f"x = {text}")["x"]:
        with contextlib.suppress(ValueError):
            return parse(value)
    is_list = "," in value or _strip_brackets(value) != value
    return ListParser(_parse_literal, ",")(name, value) if is_list else value


def _flatten_table(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _to_toml_value(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_to_toml_value(key, item) for item in value]
    if isinstance(value, str) or (isinstance(value, numbers.Real) and not math.isnan(value)):
        return value
    raise InputError(
        f"the option {key} must be a number, a boolean, a string or a list of them, not {value!r}"
    )
