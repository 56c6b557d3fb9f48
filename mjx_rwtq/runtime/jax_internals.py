"""Every import of JAX's private modules, the versions they are tested with, and JAX's compilation cache.

PTX launches depend on private parts of XLA, so their callers check the version here too.
"""

import contextlib
import functools
import importlib
from pathlib import Path
from typing import Any

import jax

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import files

TESTED_JAX_VERSIONS = "0.10", "0.11", "0.12"  # Must match pyproject.toml.


def get_untested_reason() -> str:
    """Return a message if the installed JAX version is untested, and "" otherwise."""
    if jax.__version__.startswith(tuple(f"{series}." for series in TESTED_JAX_VERSIONS)):
        return ""
    return f"JAX {jax.__version__} is untested (pip install 'jax=={TESTED_JAX_VERSIONS[-1]}.*')"


def import_private_module(name: str) -> Any:
    """Return the module `jax._src.<name>`, or None on an untested version."""
    return None if get_untested_reason() else importlib.import_module(f"jax._src.{name}")


def get_cpu_lowering(primitive: Any) -> Any:
    """Return JAX's CPU lowering rule for `primitive`, or None on an untested version."""
    mlir = import_private_module("interpreters.mlir")
    return mlir and mlir._platform_specific_lowerings["cpu"][primitive].rule


def get_distributed_state() -> Any:
    """Return the object that holds the process index, the process count and the key-value store's client."""
    if reason := get_untested_reason():
        raise InputError(f"{reason}, so it can train only in one process")
    return import_private_module("distributed").global_state


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured it already."""
    _install_corrupt_entry_handler()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = files.get_cache_directory() / "xla"
        with contextlib.suppress(OSError):  # The kernel cache already warns of an unwritable directory.
            directory.mkdir(parents=True, exist_ok=True)
            _create_missing_atime_files(directory)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_compilation_cache_max_size", 2 * 10**9)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@functools.cache
def _install_corrupt_entry_handler() -> None:
    """Delete unreadable entries. JAX writes in place and never rewrites, so a partial write is permanent."""
    if not (cache_module := import_private_module("compilation_cache")):
        return  # JAX then warns of a corrupt entry, and recompiles its program in every process.
    read_entry = cache_module.get_executable_and_time

    def read_or_delete_entry(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_entry(key, *args, **kwargs)
        except Exception:  # XLA and each decompressor raise different types.
            entry = Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache")
            if not entry.is_file():
                raise
            entry.unlink(missing_ok=True)
            return None, None  # A cache miss, so JAX compiles the program and stores it.

    cache_module.get_executable_and_time = read_or_delete_entry


def _create_missing_atime_files(directory: Path) -> None:
    """Repair interrupted writes: JAX 0.10 stores no new entry while one lacks its access-time file."""
    names = {path.name for path in directory.iterdir()}
    atime_names = {name.removesuffix("-cache") + "-atime" for name in names if name.endswith("-cache")}
    for name in atime_names - names:
        (directory / name).touch()
