"""Locates and loads a class in user code, by name or for a stored run.

A run or a policy must not be able to choose which code executes, so it stores a token instead of a path.
The user's cache maps a token to a path only if the user has passed that path before.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
import types
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mjx_rwtq.config.identifiers import get_stored_id
from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.runtime import files
from mjx_rwtq.runtime.jax_settings import preserve_jax_settings
from mjx_rwtq.runtime.source_location import is_user_file
from mjx_rwtq.user_code.error_reporting import wrap_user_errors

# What a run stores about code that is not built in: hashes, library versions, and the path token as "place".
Fingerprint = dict[str, str]

_sibling_modules: list[str] = []  # The modules that the last executed file imported from its own directory.


@dataclass(frozen=True)
class Definition:
    """A reference to a class, or to a factory function, in a user's file."""

    id: str  # "file.py:Name", without the directory.
    file: Path | None  # None if the class cannot be recovered by executing a file.
    cls: type | None = None  # The class itself, if it was passed from Python.

    @staticmethod
    def from_name(name: str, usage_hint: str) -> "Definition":
        """Parse the `DIRECTORY/file.py:Name` that the user passed."""
        file = files.expand_user_path(name.rpartition(":")[0]).absolute()
        if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises if the name is too long.
            raise InputError(f"there is no file {file}; pass {usage_hint}")
        return Definition(get_stored_id(name), file)

    @staticmethod
    def from_class(cls: type) -> "Definition":
        """Refer to `cls`. The main script's path is dropped, as executing it again might start training."""
        module = sys.modules.get(cls.__module__)
        file = Path(getattr(module, "__file__", None) or "main.py").absolute()
        is_importable = cls.__module__ != "__main__" and getattr(module, cls.__name__, None) is cls
        return Definition(f"{file.stem}.py:{cls.__name__}", file if is_importable else None, cls)

    @staticmethod
    def from_path_token(name: str, path_token: str) -> "Definition | None":
        """Look up a stored token. Return None if it is unknown or its file no longer exists."""
        with contextlib.suppress(OSError):
            file = Path(os.fsdecode(_get_token_file(path_token).read_bytes()))
            if file.is_file():
                return Definition(name, file)
        return None

    @property
    def name(self) -> str:
        return self.id.rpartition(":")[2]

    def register_path(self) -> str:
        """Record the file's path in the user's cache, and return the token to store."""
        if self.file is None:
            return ""
        path = os.fsencode(self.file)
        path_token = hashlib.sha256(path).hexdigest()[:16]
        with contextlib.suppress(OSError):  # Without a writable cache, the user passes the path each time.
            _get_token_file(path_token).parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(_get_token_file(path_token), path)
        return path_token

    @functools.cached_property
    def member(self) -> Any:
        """The module member that `name` refers to. The first access executes the file."""
        member: Any = self.cls or self._load_member()
        if inspect.isabstract(member):
            missing = " and ".join(sorted(member.__abstractmethods__))
            raise InputError(f"{self.name} in {self.id.rpartition(':')[0]} does not implement {missing}")
        return member

    def _load_member(self) -> Any:
        assert self.file is not None
        module = _execute_file(self.file)
        members = vars(module)
        if self.name in members:
            return members[self.name]
        if defined := [key for key in members if getattr(members[key], "__module__", "") == module.__name__]:
            raise make_unknown_name_error(f"class in {self.file.name}", self.name, defined)
        raise InputError(f"{self.file} does not define {self.name}")


def _get_token_file(path_token: str) -> Path:
    # The token may come from an untrusted file, so it is hashed before it becomes a file name.
    return files.get_cache_directory() / "tasks" / hashlib.sha256(str(path_token).encode()).hexdigest()[:16]


def _execute_file(path: Path) -> types.ModuleType:
    """Execute `path` as a new module, so that edits take effect and `__main__` blocks do not run."""
    module = types.ModuleType(f"{path.stem}_{uuid.uuid4().hex[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with wrap_user_errors(f"loading {path.name}"), _allow_imports_from(path.parent), preserve_jax_settings():
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextlib.contextmanager
def _allow_imports_from(directory: Path) -> Iterator[None]:
    """Put `directory` on `sys.path`. Unload the last file's siblings, which may be stale or share a name."""
    while _sibling_modules:
        sys.modules.pop(_sibling_modules.pop(), None)
    already_imported = set(sys.modules)
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sibling_names = {entry.name.removesuffix(".py") for entry in directory.iterdir()}
        for name in set(sys.modules) - already_imported:
            file = getattr(sys.modules[name], "__file__", None)  # None for a namespace package.
            if name.partition(".")[0] in sibling_names and (file is None or is_user_file(file)):
                _sibling_modules.append(name)
