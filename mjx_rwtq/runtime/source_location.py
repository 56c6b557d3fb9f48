"""Finds the line of user code that an error message should point to.

Each `find_*` function returns a message suffix such as " at cart.py line 12", or "" outside user code.
"""

import functools
import inspect
import site
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rwtq_envs

_LIBRARY_DIRECTORIES: tuple[Path | str, ...] = (
    Path(__file__).parents[1],
    Path(rwtq_envs.__file__).parent,
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


@functools.cache
def is_user_file(file: Path | str) -> bool:
    """Return whether `file` is Python source outside this project, the standard library and site-packages."""
    path = Path(file)
    return path.suffix == ".py" and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


def find_user_location(frames: Iterable[tuple[str, int | None]]) -> str:
    """Format the first of the (file, line number) pairs that is in user code."""
    return next((f" at {Path(file).name} line {line}" for file, line in frames if is_user_file(file)), "")


def find_exception_location(error: BaseException) -> str:
    """Locate the innermost user frame in the traceback of `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    return find_user_location((frame.filename, frame.lineno) for frame in reversed(frames))


def find_equation_location(equations: Iterable[Any]) -> str:
    """Locate a jaxpr equation. Pass its callers after it, because a traceback ends at the enclosing `jit`."""
    tracebacks = filter(None, (equation.source_info.traceback for equation in equations))
    return find_user_location((frame.file_name, frame.line_num) for tb in tracebacks for frame in tb.frames)


def find_definition_location(function: Any) -> str:
    """Locate the first line of `function`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return find_user_location([(code.co_filename, code.co_firstlineno)]) if code else ""


def find_return_location(function: Any) -> str:
    """Locate the last line of `function`, which normally belongs to its `return` statement."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    lines = [(code.co_filename, line) for _, _, line in code.co_lines() if line] if code else []
    return find_user_location(sorted(lines, reverse=True))
