"""User-facing errors. The command line prints their message without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, setting, file or user class is invalid. The message gives the cause and the fix."""


class RunError(RuntimeError):
    """A run with valid input cannot continue. Its saved checkpoints are kept."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return an error that suggests the closest of `valid_names`, or lists them all if none is close."""
    by_lowercase = {option.lower(): option for option in valid_names}
    if matches := difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5):
        return InputError(f"unknown {category} {name!r}; did you mean {by_lowercase[matches[0]]!r}?")
    return InputError(f"unknown {category} {name!r}; choose from {', '.join(by_lowercase.values())}")


def check_format_version(source: object, version: object, max_version: int) -> None:
    """Raise `InputError` unless `version`, read from `source`, is an integer in [1, max_version]."""
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has no valid format version; it is damaged or not from mjx-rwtq")
    if version > max_version:
        raise InputError(
            f"{source} has format {version}, but this mjx-rwtq reads up to {max_version}; upgrade mjx-rwtq"
        )
